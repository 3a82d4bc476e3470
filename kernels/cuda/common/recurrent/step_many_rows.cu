// The recurrence for more decode rows than have room on the GPU at once. It gives the bits of step_tokens.cu.
// kernels/recurrent_run.h defines a run (one sequence's rows), the lag of a stored matrix, and replaying.
// Reading a matrix takes about as long as replaying and stepping its tokens, so the two overlap. A block takes one
// value head through many runs, and copies a run's matrix and inputs to shared memory while it steps the run before.
// So that no step waits for global memory, all else that the block needs goes to shared memory when it starts.
#include "kernels/cuda/common/cache_hints.cuh"
#include "kernels/cuda/common/recurrent/head_stepper.cuh"
#include "kernels/cuda/sm90/hopper.cuh"

namespace moiety::cuda::MOIETY_TIER {
namespace {

constexpr int kBlockRows = kWarpSize;  // The most that a block takes.
constexpr int kLag = 5;                // Replaying more tokens costs more than the stores that it saves.
static_assert(kLag <= kStateLag);
constexpr int kEarlier = kMostTaps - 1;  // The tokens before its own that a token's convolution reads.
constexpr int kTokenLanes = 16;          // The threads that copy one token's inputs, a chunk of each.
static_assert((kEarlier + kTileTokens) * kTokenLanes <= kStepThreads);

struct FoundRun {
  RecurrentRun run;
  float* source;
};

// One head's part of a token, before the convolution.
template <typename Size>
struct alignas(16) RawToken {
  static_assert(Size::kWidest == kTokenLanes * kChunk);

  Bf16 inputs[kInputs][Size::kWidest];
  Bf16 gate[Size::kWidest];
  Bf16 rates[2][2];  // The aligned pairs that hold b and a, since a copy takes at least four bytes.
};

// The room for the next run's matrix. Hopper copies it in bulk. The whole block must call, and call Start only after a
// barrier.
template <typename Size>
class NextMatrix {
 public:
  __device__ __forceinline__ void Init() {
    if constexpr (kHopper) {
      if (!copies()) return;
      landed_.Init(1);
      FenceAsyncProxy();
    }
  }

  // A null matrix is not copied.
  __device__ __forceinline__ void Start(const float* from) {
    if constexpr (kHopper) {
      if (!copies()) return;
      landed_.ArriveExpecting(from != nullptr ? sizeof(values_) : 0);
      if (from != nullptr) CopyBytes(SharedAddress(values_), from, sizeof(values_), landed_, EvictFirst());
    } else if (from != nullptr) {
#pragma unroll
      for (int i = 0; i < kValues; i += 4 * kStepThreads)
        CopyAsync16(SharedAddress(values_ + i + 4 * threadIdx.x), from + i + 4 * threadIdx.x);
    }
  }

  // Waits for the matrix of the block's run number `index`. The portable tier must first WaitForCopies.
  __device__ __forceinline__ const float* Wait(int index) {
    if constexpr (kHopper) {
      landed_.Wait(index % 2);
    } else {
      __syncthreads();
    }
    return values_;
  }

 private:
  static constexpr int kValues = Size::kKeys * Size::kValues;

  // One thread, in the warp that has the least else to do.
  __device__ static bool copies() { return threadIdx.x == kStepThreads - 2 * kWarpSize; }

  alignas(128) float values_[kValues];
  Barrier landed_;
};

template <typename Size>
struct Shared {
  NextMatrix<Size> next_matrix;
  RawToken<Size> raw[kEarlier + kTileTokens];  // A tile's tokens, and those before them that its convolutions cover.
  TokenTile<Size> tile;
  Convolution<Size> convolutions[kInputs][kWarpSize];
  float norm[kWarpSize][4];
  float a_log;
  float step_bias;
  int run_count;
  FoundRun runs[kBlockRows];
};

// The run that starts at a decode row of a sequence. It has no rows if the row is a draft.
__device__ __forceinline__ FoundRun FindRun(const AttentionRows& rows, const RecurrenceArgs& args, int row,
                                            int sequence, int head) {
  const auto continues = [&](int r) {
    return r >= 0 && r < rows.decode_rows && ReadIndex(rows.sequences + r) == sequence;
  };
  PagedRun run({row, 1, ReadIndex(rows.positions + row), sequence, /*decodes=*/true}, args);
  if (continues(row - 1)) return {};
  run.ReadCount(head);
  while (continues(row + run.rows)) ++run.rows;
  // With drafts the lag is shorter, so that the next run still fits in one tile if all are accepted.
  run.lag = min(kLag, kTileTokens + 1 - 2 * run.rows);
  return {run, run.source};
}

// The first warp lists the block's runs. The rows are dealt out in rounds, each starting at the next block, so that
// drafts and padding are spread evenly. Returns the lane's row if that is padding, and otherwise -1.
template <typename Size>
__device__ __forceinline__ int ListRuns(const AttentionRows& rows, const RecurrenceArgs& args, int head,
                                        Shared<Size>& shared) {
  const int row = threadIdx.x * gridDim.z + (blockIdx.z + threadIdx.x) % gridDim.z;
  const int sequence = row < rows.decode_rows ? ReadIndex(rows.sequences + row) : -1;
  const FoundRun found = sequence >= 0 ? FindRun(rows, args, row, sequence, head) : FoundRun{};
  const unsigned lanes = __ballot_sync(kAllLanes, found.run.rows > 0);
  if (found.run.rows > 0) shared.runs[__popc(lanes & ((1U << threadIdx.x) - 1))] = found;
  if (threadIdx.x == 0) shared.run_count = __popc(lanes);
  return row < rows.decode_rows && sequence < 0 ? row : -1;
}

template <typename Size>
__device__ __forceinline__ void LoadWeights(const RecurrenceArgs& args, const HeadPlaces& places, const ValueHead& head,
                                            Shared<Size>& shared) {
  const int job = threadIdx.x / kWarpSize - 1;
  const int lane = threadIdx.x % kWarpSize;
  if (job < kInputs) shared.convolutions[job][lane].Load(args, places.Of(head, static_cast<Input>(job)));
  if (job == kInputs && args.shape.is_delta()) LoadNorm<Size>(args, shared.norm[lane]);
  if (job == kInputs + 1 && lane == 0) {
    shared.a_log = ValueOf(args.a_log, head.index);
    shared.step_bias = ValueOf(args.step_bias, head.index);
  }
}

// Moves the inputs of the tile of a run that starts at token `first`.
template <typename Size>
class TileInputs {
 public:
  __device__ __forceinline__ TileInputs(const PagedRun& run, const HeadPlaces& places, const ValueHead& head, int first,
                                        Shared<Size>& shared)
      : run_(run), places_(places), head_(head), first_(first), shared_(shared) {}

  __device__ int end() const { return min(first_ + kTileTokens, run_.end()); }

  __device__ __forceinline__ void StartCopy() const {
    const RecurrenceArgs& args = run_.args;
    const int token = own_token();
    if (token >= end()) return;
    const bool old = token < run_.position;
    const Bf16* row = old && token >= 0 ? run_.RingRow(run_.source, token) : run_.StepRow(max(token, run_.position));
    const auto copy = [&](Bf16* to, int column) {
      CopyAsync16(SharedAddress(to + own_column()), row + (column + own_column()), token >= 0);
    };
    ForOwnInputs([&](Input, const InputPlace& place, Bf16* raw) { copy(raw, old ? place.channel : place.column); });
    if (!old && args.shape.is_delta() && own_column() < Size::kValues) copy(own_raw().gate, places_.GateColumn(head_));
    if (token < first_ || own_lane() >= 2) return;
    const Bf16* rates = old ? row + args.shape.channels() : run_.RatesAt(token);
    CopyAsyncFew<4>(SharedAddress(own_raw().rates[own_lane()]), rates + (RateColumn(own_lane()) & ~1), 4);
  }

  // Saves the inputs in the state pages, for later steps. A thread writes only what it copied, so it needs no barrier.
  __device__ __forceinline__ void Keep() const {
    const RecurrentShape& shape = run_.args.shape;
    const int token = own_token();
    if (token < run_.position - kEarlier || token >= end()) return;
#pragma unroll 1
    for (int i = run_.first_page(); i <= run_.last_page(); ++i) {
      const Range kept = run_.InputsOf(shape, i);
      if (token < kept.begin || token >= kept.begin + kept.size) continue;
      Bf16* to = run_.RingRow(run_.WrittenPage(i), token);
      ForOwnInputs([&](Input input, const InputPlace& place, const Bf16* raw) {
        if (input != Input::kValue && head_.member != 0) return;
        *reinterpret_cast<uint4*>(to + place.channel + own_column()) =
            *reinterpret_cast<const uint4*>(raw + own_column());
      });
      if (token >= first_ && own_lane() < 2)
        to[shape.channels() + RateColumn(own_lane())] = RateOf(own_raw(), own_lane());
    }
  }

  // Fills shared.tile. Each warp takes one job at a time: the rates, or one input of one token. Replayed tokens
  // need no query.
  __device__ __forceinline__ void Convolve() const {
    const RecurrentShape& shape = run_.args.shape;
    const int lane = threadIdx.x % kWarpSize;
    const int tokens = end() - first_;
    const int queries = max(end() - max(first_, run_.position), 0);
    if (threadIdx.x >= kStepThreads - kWarpSize && lane < tokens) {
      const RawToken<Size>& raw = shared_.raw[kEarlier + lane];
      shared_.tile.factors[lane] =
          FactorsOf(RatesFrom(shape, RateOf(raw, 0), RateOf(raw, 1), shared_.step_bias, shared_.a_log));
    }
#pragma unroll 1
    for (int job = threadIdx.x / kWarpSize; job < 2 * tokens + queries; job += kStepWarps) {
      const bool query = job >= 2 * tokens;
      const Input input = query ? Input::kQuery : job % 2 == 0 ? Input::kKey : Input::kValue;
      const int t = query ? job - tokens - queries : job / 2;
      uint2 x[kMostTaps][1];
#pragma unroll
      for (int tap = 0; tap < kMostTaps; ++tap)
        x[tap][0] = reinterpret_cast<const uint2*>(shared_.raw[t + tap].inputs[static_cast<int>(input)])[lane];
      const Convolution<Size> convolution = shared_.convolutions[static_cast<int>(input)][lane];
      convolution.Apply(shape, input, x, shared_.tile.Convolved(t, input));
    }
  }

 private:
  __device__ static int own_lane() { return threadIdx.x % kTokenLanes; }
  __device__ static int own_column() { return own_lane() * kChunk; }
  __device__ int own_token() const { return first_ - kEarlier + static_cast<int>(threadIdx.x / kTokenLanes); }
  __device__ RawToken<Size>& own_raw() const { return shared_.raw[threadIdx.x / kTokenLanes]; }

  // Rate 0 is b, which gives the delta rule's strength. Rate 1 is a, which gives the time step.
  __device__ int RateColumn(int rate) const {
    return rate == 0 ? places_.StrengthColumn(head_) : places_.StepColumn(head_);
  }
  __device__ Bf16 RateOf(const RawToken<Size>& raw, int rate) const { return raw.rates[rate][RateColumn(rate) & 1]; }

  // Calls visit(input, its place, its room in shared memory) for those of which this thread takes a chunk.
  template <typename Visit>
  __device__ __forceinline__ void ForOwnInputs(const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      const auto input = static_cast<Input>(i);
      if (own_column() >= Size::Padded(input) || (input == Input::kQuery && own_token() < run_.position - kEarlier))
        continue;
      visit(input, places_.Of(head_, input), own_raw().inputs[i]);
    }
  }

  const PagedRun& run_;
  const HeadPlaces& places_;
  const ValueHead& head_;
  int first_;
  Shared<Size>& shared_;
};

template <typename Size>
__global__ void __launch_bounds__(kStepThreads, kResidentBlocks)
    StepManyRowsKernel(const __grid_constant__ AttentionRows rows, const __grid_constant__ RecurrenceArgs args,
                       const __grid_constant__ HeadPlaces places) {
  static_assert(sizeof(Shared<Size>) <= kMostSharedBytes);
  extern __shared__ __align__(128) float4 memory[];
  auto& shared = *reinterpret_cast<Shared<Size>*>(memory);
  const ValueHead head = places.Head(blockIdx.y, blockIdx.x);
  int padding_row = -1;
  if (threadIdx.x < kWarpSize) {
    padding_row = ListRuns(rows, args, head.index, shared);
  } else {
    LoadWeights(args, places, head, shared);
  }
  shared.next_matrix.Init();
  HeadStepper<Size> stepper(args, head, shared.tile);
  __syncthreads();

  const auto run_at = [&](int index) { return PagedRun(shared.runs[index].run, args, shared.runs[index].source); };
  const auto start_matrix = [&](int index) {
    if (index == shared.run_count) return;
    const float* source = shared.runs[index].source;
    shared.next_matrix.Start(source != nullptr ? source + head.index * (Size::kKeys * Size::kValues) : nullptr);
  };
  // `done` counts the run's tokens that earlier tiles took.
  const auto start_inputs = [&](int index, int done) {
    if (index == shared.run_count) return;
    const PagedRun run = run_at(index);
    TileInputs<Size>(run, places, head, run.first() + done, shared).StartCopy();
  };
  start_matrix(0);
  WaitForInputs();
  LaunchDependents();  // Only now, so that the next kernel need not wait for its inputs; see ChunkedSpans.
  start_inputs(0, 0);
  if (padding_row >= 0) {
    Bf16* out = static_cast<Bf16*>(args.out.data) + padding_row * args.out.stride + head.index * Size::kValues;
    for (int c = 0; c < Size::kValues / kChunk; ++c) reinterpret_cast<uint4*>(out)[c] = {};
  }

#pragma unroll 1
  for (int index = 0, done = 0; index < shared.run_count;) {
    const PagedRun run = run_at(index);
    const int first = run.first() + done;
    const TileInputs<Size> inputs(run, places, head, first, shared);
    CommitCopies();
    WaitForCopies<0>();
    if (done == 0) {
      stepper.matrix().LoadShared(args.shape, shared.next_matrix.Wait(index));
      if (run.source == nullptr) stepper.matrix().Load(args.shape, nullptr);
    }
    inputs.Keep();
    __syncthreads();
    if (done == 0) start_matrix(index + 1);
    inputs.Convolve();
    const int lane = threadIdx.x % kWarpSize;
    const uint2 z = reinterpret_cast<const uint2*>(shared.raw[kEarlier + OutputToken()].gate)[lane];
    __syncthreads();
    done = inputs.end() < run.end() ? done + kTileTokens : 0;
    index += done == 0 ? 1 : 0;
    start_inputs(index, done);
    stepper.Step(run, first, inputs.end(), z, shared.norm[lane]);
  }
}

template <typename Size>
bool LaunchIfFits(Context& context, const AttentionRows& rows, const RecurrenceArgs& args) {
  const bool paired_rates = reinterpret_cast<uintptr_t>(args.rates.data) % 4 == 0 && args.rates.stride % 2 == 0;
  if (!FitsExactly<Size>(args) || !HasWholeChunks(args.x) || !HasWholeChunks(args.out) || !paired_rates) return false;
  const RecurrentShape& shape = args.shape;
  const int at_once = RunsAtOnce(context, shape);
  const dim3 grid = {Blocks(shape.group()), Blocks(shape.key_heads),
                     Blocks(rows.decode_rows, at_once * kBlockRows) * at_once};
  Launch(context, "step_many_rows", StepManyRowsKernel<Size>, {grid, kStepThreads, sizeof(Shared<Size>)}, rows, args,
         HeadPlaces(shape));
  return true;
}

}  // namespace

bool StepManyRows(Context& context, const AttentionRows& rows, const RecurrenceArgs& args) {
  return rows.decode_rows > RunsAtOnce(context, args.shape) &&
         (LaunchIfFits<QwenHeads>(context, rows, args) || LaunchIfFits<NemotronHeads>(context, rows, args));
}

}  // namespace moiety::cuda::MOIETY_TIER
