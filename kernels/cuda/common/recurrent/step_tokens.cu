// The recurrence one token at a time, in F32. It serves a few decode rows, and spans under --deterministic or of a
// shape that the chunked kernels do not take. A block takes one value head of one run.
#include "kernels/cuda/common/cache_hints.cuh"
#include "kernels/cuda/common/recurrent/head_stepper.cuh"

namespace moiety::cuda::MOIETY_TIER {
namespace {

constexpr int kJobTokens = 3;    // That a warp convolves at once, beside its part of the matrix.
constexpr int kManyRunsLag = 3;  // Replaying more tokens costs this kernel more than the stores that it saves.
static_assert(kManyRunsLag <= kStateLag);

// The run that starts at a decode row. It has no rows if the row is a draft. The whole warp must call.
__device__ __forceinline__ RecurrentRun RunOfDecodeRow(const AttentionRows& rows, int row) {
  const int neighbour = row - 1 + threadIdx.x % kWarpSize;
  const int other = neighbour >= 0 && neighbour < rows.decode_rows ? ReadIndex(rows.sequences + neighbour) : -1;
  const int position = ReadIndex(rows.positions + row);
  const int sequence = __shfl_sync(kAllLanes, other, 1);
  const unsigned same = __ballot_sync(kAllLanes, other == sequence);
  return {row, same % 2 == 1 ? 0 : __ffs(~(same >> 1)) - 1, position, sequence, /*decodes=*/true};
}

// A warp convolves one input of a head for the tokens from `first` to before `end`, which are at most kJobTokens. Each
// token's result lies `stride` after the last. With `waits`, it calls WaitForInputs() as late as it can.
template <typename Size>
__device__ __forceinline__ void ConvolveTokens(const PagedRun& run, const InputPlace& place, Input input, int first,
                                               int end, bool waits, float* out, int stride) {
  constexpr int kEarlier = kMostTaps - 1;
  Convolution<Size> convolution;
  convolution.Load(run.args, place);

  // Lane i finds row i of the tokens that the convolution covers. All their loads are then in flight at once.
  const int own_token = first - kEarlier + threadIdx.x % kWarpSize;
  const auto own_row = reinterpret_cast<uintptr_t>(own_token < end ? run.InputAt(own_token, place) : nullptr);
  const Bf16* rows[kEarlier + kJobTokens];
#pragma unroll
  for (int i = 0; i < kEarlier + kJobTokens; ++i)
    rows[i] = reinterpret_cast<const Bf16*>(__shfl_sync(kAllLanes, own_row, i));
  if (waits) WaitForInputs();
  uint2 x[kEarlier + kJobTokens][Convolution<Size>::kFours];
#pragma unroll
  for (int i = 0; i < kEarlier + kJobTokens; ++i) {
#pragma unroll
    for (int j = 0; j < Convolution<Size>::kFours; ++j)
      x[i][j] = LoadFour<Size>(rows[i], convolution.ColumnOf(j), place.width);
  }
#pragma unroll
  for (int t = 0; t < kJobTokens; ++t) {
    if (first + t >= end) break;
    convolution.Apply(run.args.shape, input, x + t, out + t * stride);
  }
}

// A warp copies one of a head's inputs, for a run of decode rows, to the rings of its pages. The rates go with the
// value.
template <typename Size>
__device__ __forceinline__ void KeepInputs(const PagedRun& run, const HeadPlaces& places, const ValueHead& head,
                                           Input input) {
  if (input != Input::kValue && head.member != 0) return;
  const RecurrentShape& shape = run.args.shape;
  const InputPlace place = places.Of(head, input);
  const int lane = threadIdx.x % kWarpSize;
  const bool keeps_rate = input == Input::kValue && lane < 2;
  const int rate_column = lane == 0 ? places.StepColumn(head) : places.StrengthColumn(head);
#pragma unroll 1
  for (int i = run.first_page(); i <= run.last_page(); ++i) {
    float* page = run.WrittenPage(i);
    const Range kept = run.InputsOf(shape, i);
#pragma unroll 1
    for (int token = kept.begin; token < kept.begin + kept.size; ++token) {
      const Bf16* from = run.InputAt(token, place);
      Bf16* to = run.RingRow(page, token);
      const Bf16* rates = run.RatesAt(token);
      WaitForInputs();
      const Bf16 rate = keeps_rate ? __ldcg(rates + rate_column) : 0;
      using Piece = std::conditional_t<Size::kExact, uint2, Bf16>;
#pragma unroll 1
      for (int c = lane; c * static_cast<int>(sizeof(Piece) / sizeof(Bf16)) < place.width; c += kWarpSize) {
        reinterpret_cast<Piece*>(to + place.channel)[c] = __ldcg(reinterpret_cast<const Piece*>(from) + c);
      }
      if (keeps_rate) to[shape.channels() + rate_column] = rate;
    }
  }
}

// Each warp takes one job at a time: an input of a few tokens, or the rates. Old tokens need no query.
template <typename Size>
__device__ __forceinline__ void FillTile(const PagedRun& run, const HeadPlaces& places, const ValueHead& head,
                                         int first, int end, bool waits, TokenTile<Size>& tile) {
  const int first_new = min(max(first, run.position), end);
  const int groups = (end - first + kJobTokens - 1) / kJobTokens;
  const int jobs = 2 * groups + (end - first_new + kJobTokens - 1) / kJobTokens;
#pragma unroll 1
  for (int job = threadIdx.x / kWarpSize; job <= jobs; job += kStepWarps) {
    if (job == jobs) {
      if (waits) WaitForInputs();
      const int t = threadIdx.x % kWarpSize;
      if (first + t < end)
        tile.factors[t] =
            FactorsOf(run.RatesOf(first + t, head.index, places.StrengthColumn(head), places.StepColumn(head)));
      continue;
    }
    const bool query = job >= 2 * groups;
    const Input input = query ? Input::kQuery : job % 2 == 0 ? Input::kKey : Input::kValue;
    const int from = query ? first_new + (job - 2 * groups) * kJobTokens : first + job / 2 * kJobTokens;
    ConvolveTokens<Size>(run, places.Of(head, input), input, from, min(from + kJobTokens, end), waits,
                         tile.Convolved(from - first, input), tile.kStride);
  }
}

// The runs are the first `decode_rows` decode rows, and then the spans. With `few` runs the time is one block's, so it
// stores its matrix at once, and replays any old tokens while the kernel before is still running.
template <typename Size>
__global__ void __launch_bounds__(kStepThreads, kResidentBlocks)
    StepKernel(const __grid_constant__ AttentionRows rows, const __grid_constant__ RecurrenceArgs args,
               const __grid_constant__ HeadPlaces places, int decode_rows, bool few) {
  __shared__ TokenTile<Size> tile;
  LaunchDependents();
  const ValueHead head = places.Head(blockIdx.y, blockIdx.x);
  const int index = blockIdx.z;
  const RecurrentRun found = index < decode_rows ? RunOfDecodeRow(rows, index) : RunOfSpan(rows, index - decode_rows);
  if (found.sequence < 0 || found.rows == 0) {
    WaitForInputs();
    Bf16* out = static_cast<Bf16*>(args.out.data) + index * args.out.stride + head.index * args.shape.value_dim;
    if (found.sequence < 0 && threadIdx.x < args.shape.value_dim) out[threadIdx.x] = 0;
    return;
  }
  PagedRun run(found, args);
  const int count = run.source != nullptr ? ReadIndex(run.Count(run.source, head.index)) : 0;
  HeadStepper<Size> stepper(args, head, tile);
  stepper.matrix().Load(args.shape, run.source != nullptr ? run.Matrix(run.source, head.index) : nullptr);
  if (args.shape.is_delta() && OutputColumn() < Size::ValueDim(args.shape))
    PrefetchLine(static_cast<const float*>(args.norm.data) + OutputColumn());
  run.lag = few ? 0 : kManyRunsLag;
  run.StartFrom(args.shape, count);

#pragma unroll 1
  for (int first = run.first(), end = 0; first < run.end(); first = end) {
    end = min(first + kTileTokens, few && first < run.position ? run.position : run.end());
    const bool reaches_rows = first <= run.position && run.position < end;
    FillTile(run, places, head, first, end, reaches_rows, tile);
    if (reaches_rows) {
      const int input = threadIdx.x / kWarpSize - (kInputs + 1);  // A single new token leaves these warps idle.
      if (run.decodes && input >= 0 && input < kInputs) KeepInputs<Size>(run, places, head, static_cast<Input>(input));
      WaitForInputs();
    }
    uint2 z = {};
    float norm[4] = {};
    if (HasOutput(run, first, end) && args.shape.is_delta()) {
      z = LoadFour<Size>(run.StepRow(first + OutputToken()) + places.GateColumn(head), OutputColumn(),
                         Size::ValueDim(args.shape));
      LoadNorm<Size>(args, norm);
    }
    __syncthreads();
    stepper.Step(run, first, end, z, norm);
  }
}

template <typename Size>
void StepHeads(Context& context, const AttentionRows& rows, int decode_rows, int spans, const RecurrenceArgs& args) {
  const RecurrentShape& shape = args.shape;
  const int runs = decode_rows + spans;
  const dim3 grid = {Blocks(shape.group()), Blocks(shape.key_heads), Blocks(runs)};
  Launch(context, "step_tokens", StepKernel<Size>, {grid, kStepThreads}, rows, args, HeadPlaces(shape), decode_rows,
         runs <= RunsAtOnce(context, shape));
}

}  // namespace

void StepTokens(Context& context, const AttentionRows& rows, int decode_rows, int spans, const RecurrenceArgs& args) {
  const RecurrentShape& shape = args.shape;
  const bool wide_keys = shape.key_dim > 128;
  if (shape.key_dim > 256 || shape.value_dim > (wide_keys ? 64 : 128) || shape.taps > kMostTaps ||
      shape.drafts > kWarpSize - 2) {
    return context.Fail(
        "a GPU takes recurrent heads of up to 128 x 128 or 256 x 64 and convolutions of up to 4 taps, not " +
        std::to_string(shape.key_dim) + " x " + std::to_string(shape.value_dim) + " and " + std::to_string(shape.taps));
  }
  const auto step = FitsExactly<QwenHeads>(args)       ? StepHeads<QwenHeads>
                    : FitsExactly<NemotronHeads>(args) ? StepHeads<NemotronHeads>
                    : wide_keys                        ? StepHeads<HeadSize<256, 64, false>>
                                                       : StepHeads<HeadSize<128, 128, false>>;
  step(context, rows, decode_rows, spans, args);
}

}  // namespace moiety::cuda::MOIETY_TIER
