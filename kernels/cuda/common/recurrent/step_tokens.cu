// The recurrence one token at a time, in F32. It serves decode rows, and spans under --deterministic or of a shape that
// the chunked kernels do not take. A block takes one value head of one run.
//
// With few runs, StepKernel does everything. A matrix takes so many registers that only two blocks fit on a
// multiprocessor, which is too few to hide the loads that find and convolve the inputs. So with many decode rows
// PrepareRowsKernel does that first. StepPreparedKernel's blocks then each take one head through many rows, and copy a
// row's matrix while they step the one before. Both ways give the same bits.
#include <algorithm>

#include "kernels/cuda/common/recurrent/head_stepper.cuh"

namespace moiety::cuda::MOIETY_TIER {
namespace {

constexpr int kResidentBlocks = 2;  // On a multiprocessor.
constexpr int kJobTokens = 3;       // That a warp of StepKernel convolves at once, beside its part of the matrix.
constexpr int kMostPrepareWarps = 8;
constexpr int kManyRunsLag = 3;  // Replaying more tokens costs more than the stores that it saves.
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

__device__ __forceinline__ void ZeroPaddingRow(const RecurrenceArgs& args, int row, int head) {
  Bf16* out = static_cast<Bf16*>(args.out.data) + row * args.out.stride + head * args.shape.value_dim;
  if (threadIdx.x < args.shape.value_dim) out[threadIdx.x] = 0;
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
      if (first + t < end) tile.factors[t] = FactorsOfToken(run, places, head, first + t);
      continue;
    }
    const bool query = job >= 2 * groups;
    const Input input = query ? Input::kQuery : job % 2 == 0 ? Input::kKey : Input::kValue;
    const int from = query ? first_new + (job - 2 * groups) * kJobTokens : first + job / 2 * kJobTokens;
    ConvolveTokens<Size, kJobTokens>(run, places.Of(head, input), input, from, min(from + kJobTokens, end), waits,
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
    if (found.sequence < 0) ZeroPaddingRow(args, index, head.index);
    return;
  }
  PagedRun run(found, args);
  const int count = run.source != nullptr ? ReadIndex(run.Count(run.source, head.index)) : 0;
  Matrix<Size> matrix;
  matrix.Load(args.shape, run.source != nullptr ? run.Matrix(run.source, head.index) : nullptr);
  HeadStepper<Size> stepper(run, places, head, matrix, tile);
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
    stepper.Step(first, end);
  }
}

// A decode row's run, as PrepareRowsKernel found it.
struct alignas(16) PreparedRun {
  RecurrentRun run;
  float* source;
};

// What PrepareRowsKernel leaves in scratch memory. A sequence has room for the most tokens that a run can have, from
// its first replayed one on. A token has its keys, queries, values and factors, in that order.
template <typename Size>
struct PreparedRows {
  PreparedRows(Scratch& scratch, const RecurrenceArgs& args, int rows)
      : first_query(args.shape.key_heads * Size::kKeys),
        first_factor(2 * first_query + args.shape.value_heads * Size::kValues),
        token_width(static_cast<int>(RoundUp(first_factor + 2 * args.shape.value_heads, 32))),
        sequence_width(int64_t{token_width} * (kStateLag + 1 + 2 * args.shape.drafts)),
        runs(scratch.Take<PreparedRun>(rows)),
        tokens(scratch.Take<float>(args.page_table.rows * sequence_width)) {}

  __device__ float* Token(const RecurrentRun& run, int token) const {
    return tokens + run.sequence * sequence_width + (token - run.first()) * token_width;
  }
  __device__ int ConvolvedOffset(const ValueHead& head, Input input) const {
    if (input == Input::kValue) return 2 * first_query + head.index * Size::kValues;
    return (input == Input::kQuery ? first_query : 0) + head.key_head * Size::kKeys;
  }
  __device__ StepFactors& Factors(float* token, const ValueHead& head) const {
    return reinterpret_cast<StepFactors*>(token + first_factor)[head.index];
  }

  int first_query;
  int first_factor;
  int token_width;
  int64_t sequence_width;
  PreparedRun* runs;
  float* tokens;
};

// A block takes one key head of one decode row. Each warp takes one job at a time: the query and the rates, the key, or
// a value.
template <typename Size>
__global__ void __launch_bounds__(kMostPrepareWarps* kWarpSize, 3)
    PrepareRowsKernel(const __grid_constant__ AttentionRows rows, const __grid_constant__ RecurrenceArgs args,
                      const __grid_constant__ HeadPlaces places, const __grid_constant__ PreparedRows<Size> prepared) {
  LaunchDependents();
  const int key_head = blockIdx.x;
  const int row = blockIdx.y;
  const int lane = threadIdx.x % kWarpSize;
  const bool reports = key_head == 0 && threadIdx.x == 0;
  const RecurrentRun found = RunOfDecodeRow(rows, row);
  if (found.sequence < 0 || found.rows == 0) {
    WaitForInputs();
    if (reports) prepared.runs[row] = {found, nullptr};
    return;
  }
  PagedRun run(found, args);
  run.lag = kManyRunsLag;
  run.ReadCount(0);  // Between steps, all heads have the same.

#pragma unroll 1
  for (int job = threadIdx.x / kWarpSize; job < 2 + places.group(); job += blockDim.x / kWarpSize) {
    const Input input = job == 0 ? Input::kQuery : job == 1 ? Input::kKey : Input::kValue;
    const ValueHead head = places.Head(key_head, max(job - 2, 0));
#pragma unroll 1
    for (int first = input == Input::kQuery ? run.position : run.first(); first < run.end(); first += kTileTokens) {
      ConvolveTokens<Size, kTileTokens>(
          run, places.Of(head, input), input, first, min(first + kTileTokens, run.end()), /*waits=*/true,
          prepared.Token(run, first) + prepared.ConvolvedOffset(head, input), prepared.token_width);
    }
    KeepInputs<Size>(run, places, head, input);
  }
  if (threadIdx.x >= kWarpSize) return;
  if (reports) prepared.runs[row] = {run, run.source};
#pragma unroll 1
  for (int token = run.first() + lane % kTileTokens; token < run.end(); token += kTileTokens) {
#pragma unroll 1
    for (int member = lane / kTileTokens; member < places.group(); member += kWarpSize / kTileTokens) {
      const ValueHead head = places.Head(key_head, member);
      prepared.Factors(prepared.Token(run, token), head) = FactorsOfToken(run, places, head, token);
    }
  }
}

// Starts to copy a tile. Each warp takes one token.
template <typename Size>
__device__ __forceinline__ void StartTile(const PreparedRows<Size>& prepared, const RecurrentRun& run,
                                          const ValueHead& head, int first, TokenTile<Size>& tile) {
  static_assert(Size::kWidest <= 4 * kWarpSize);
  const int t = threadIdx.x / kWarpSize;
  const int c = 4 * (threadIdx.x % kWarpSize);
  if (first + t >= run.end()) return;
  float* token = prepared.Token(run, first + t);
  const auto copy = [&](Input input) {
    if (c < Size::Padded(input))
      CopyAsync16(SharedAddress(tile.Convolved(t, input) + c), token + prepared.ConvolvedOffset(head, input) + c);
  };
  copy(Input::kKey);
  copy(Input::kValue);
  if (first + t >= run.position) copy(Input::kQuery);
  constexpr int kBytes = sizeof(StepFactors);
  if (c == 0) CopyAsyncFew<kBytes>(SharedAddress(&tile.factors[t]), &prepared.Factors(token, head), kBytes);
}

template <typename Size>
struct RowStages {
  float matrix[Size::kKeys * Size::kValues];  // The next row's.
  TokenTile<Size> tiles[2];                   // Rows take them in turn.
};

template <typename Size>
__global__ void __launch_bounds__(kStepThreads, kResidentBlocks)
    StepPreparedKernel(const __grid_constant__ RecurrenceArgs args, const __grid_constant__ HeadPlaces places,
                       const __grid_constant__ PreparedRows<Size> prepared, int rows) {
  static_assert(sizeof(RowStages<Size>) <= kMostSharedBytes);
  extern __shared__ float4 shared[];
  auto& stages = *reinterpret_cast<RowStages<Size>*>(shared);
  LaunchDependents();
  const ValueHead head = places.Head(blockIdx.y, blockIdx.x);
  const int begin = blockIdx.z * rows / gridDim.z;
  const int end = (blockIdx.z + 1) * rows / gridDim.z;
  Matrix<Size> matrix;
  const auto start_row = [&](int row) {
    if (row == end) return;
    const auto [found, source] = prepared.runs[row];
    if (found.sequence < 0 || found.rows == 0) return;
    const float* page = source != nullptr ? source : static_cast<const float*>(args.states.data);
    matrix.StartCopy(args.shape, page + head.index * (Size::kKeys * Size::kValues), source == nullptr, stages.matrix);
    StartTile(prepared, found, head, found.first(), stages.tiles[row % 2]);
  };
  const auto finish_copies = [] {
    CommitCopies();
    WaitForCopies<0>();
  };
  WaitForInputs();
  start_row(begin);

#pragma unroll 1
  for (int row = begin; row < end; ++row) {
    const auto [found, source] = prepared.runs[row];
    finish_copies();
    matrix.LoadCopy(args.shape, stages.matrix);
    start_row(row + 1);
    if (found.sequence < 0) ZeroPaddingRow(args, row, head.index);
    if (found.sequence < 0 || found.rows == 0) continue;
    const PagedRun run(found, args, source);
    TokenTile<Size>& tile = stages.tiles[row % 2];
    HeadStepper<Size> stepper(run, places, head, matrix, tile);
#pragma unroll 1
    for (int first = run.first(); first < run.end(); first += kTileTokens) {
      if (first > run.first()) {
        StartTile(prepared, run, head, first, tile);
        finish_copies();
      }
      stepper.Step(first, min(first + kTileTokens, run.end()));
    }
  }
}

template <typename Size>
void StepManyRows(Context& context, const AttentionRows& rows, const RecurrenceArgs& args, const HeadPlaces& places,
                  int rows_at_once) {
  const RecurrentShape& shape = args.shape;
  Scratch scratch(context);
  const PreparedRows<Size> prepared(scratch, args, rows.decode_rows);
  const unsigned threads = std::min(2 + shape.group(), kMostPrepareWarps) * kWarpSize;
  Launch(context, "prepare_rows", PrepareRowsKernel<Size>,
         {{Blocks(shape.key_heads), Blocks(rows.decode_rows)}, threads}, rows, args, places, prepared);
  const dim3 grid = {Blocks(shape.group()), Blocks(shape.key_heads), Blocks(rows_at_once)};
  Launch(context, "step_prepared", StepPreparedKernel<Size>, {grid, kStepThreads, sizeof(RowStages<Size>)}, args,
         places, prepared, rows.decode_rows);
}

template <typename Size>
void StepHeads(Context& context, const AttentionRows& rows, int spans, const RecurrenceArgs& args) {
  const RecurrentShape& shape = args.shape;
  const HeadPlaces places(shape);
  const int at_once = std::max(kResidentBlocks * context.multiprocessors() / shape.value_heads, 1);
  int decode_rows = rows.decode_rows;
  if constexpr (Size::kExact) {
    if (decode_rows > at_once) {
      StepManyRows<Size>(context, rows, args, places, at_once);
      decode_rows = 0;
    }
  }
  const int runs = decode_rows + spans;
  const dim3 grid = {Blocks(shape.group()), Blocks(shape.key_heads), Blocks(runs)};
  Launch(context, "step_tokens", StepKernel<Size>, {grid, kStepThreads}, rows, args, places, decode_rows,
         runs <= at_once);
}

template <typename Size>
bool FitsExactly(const RecurrenceArgs& args) {
  const auto aligned = [](const View& view) { return reinterpret_cast<uintptr_t>(view.data) % 8 == 0; };
  const RecurrentShape& shape = args.shape;
  return shape.key_dim == Size::kKeys && shape.value_dim == Size::kValues && shape.taps == kMostTaps &&
         aligned(args.x) && args.x.stride % 4 == 0 && aligned(args.conv_weight) && aligned(args.conv_bias);
}

}  // namespace

void StepTokens(Context& context, const AttentionRows& rows, int spans, const RecurrenceArgs& args) {
  const RecurrentShape& shape = args.shape;
  const bool wide_keys = shape.key_dim > 128;
  if (shape.key_dim > 256 || shape.value_dim > (wide_keys ? 64 : 128) || shape.taps > kMostTaps ||
      shape.drafts > kWarpSize - 2) {
    return context.Fail(
        "a GPU takes recurrent heads of up to 128 x 128 or 256 x 64 and convolutions of up to 4 taps, not " +
        std::to_string(shape.key_dim) + " x " + std::to_string(shape.value_dim) + " and " + std::to_string(shape.taps));
  }
  using Qwen = HeadSize<128, 128, true>;
  using Nemotron = HeadSize<128, 64, true>;
  if (FitsExactly<Qwen>(args)) return StepHeads<Qwen>(context, rows, spans, args);
  if (FitsExactly<Nemotron>(args)) return StepHeads<Nemotron>(context, rows, spans, args);
  (wide_keys ? StepHeads<HeadSize<256, 64, false>> : StepHeads<HeadSize<128, 128, false>>)(context, rows, spans, args);
}

}  // namespace moiety::cuda::MOIETY_TIER
