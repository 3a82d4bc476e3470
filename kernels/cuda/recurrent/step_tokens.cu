// The recurrence one token at a time, in F32. It serves decode rows, and spans under --deterministic or of a shape that
// the chunked kernels do not take. A token goes through the same instructions whether it is new or replayed, so it gets
// the same bits in any step.
//
// A block takes one value head of one run, and holds its matrix in registers. The matrix's columns do not depend on
// each other, so eight lanes share a few of them and need no barrier between tokens. Tokens come in tiles: the warps
// first convolve a tile's inputs into shared memory, then all step through it, and then each finishes a token's output.
#include "kernels/cuda/recurrent/runs.cuh"

namespace moiety::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kResidentBlocks = 2;  // On a multiprocessor.
constexpr int kTileTokens = kWarps;
constexpr int kColumnLanes = 8;
constexpr int kPieceChannels = 2 * kWarpSize;  // What a warp convolves at once.

struct Schedule {
  // With few blocks, each replays its old tokens while the kernel before is still running.
  bool replays_early;
  // With many, each asks L2 for the matrix of the block this many rows later, which keeps memory busy while it
  // computes.
  int rows_ahead;
};

// Heads of up to kKeys by kValues are padded with zeros.
template <int kKeys, int kValues>
struct Shared {
  static constexpr int kKeyPieces = kKeys / kPieceChannels;
  static constexpr int kPieces = 2 * kKeyPieces + kValues / kPieceChannels;
  float convolved[kTileTokens][2 * kKeys + kValues];  // The key and the query before their norm, then the value.
  float squares[kTileTokens][kPieces];                // Of each piece of those.
  float y[kTileTokens][kValues];
  float decay[kTileTokens];
  float strength[kTileTokens];
  float skip;
  float* stores_to[kTileTokens];  // The page that takes the matrix after each token, or null.
};

// A thread's part of a matrix: of each of kColumns columns, four keys in every 32.
template <int kKeys, int kValues>
class Matrix {
 public:
  __device__ __forceinline__ void Load(const RecurrentShape& shape, const float* from) {
    ForEach(shape, [&](float4& four, int at, bool inside) {
      four = inside && from != nullptr ? __ldcg(reinterpret_cast<const float4*>(from + at)) : float4{};
    });
  }
  __device__ __forceinline__ void Store(const RecurrentShape& shape, float* to) {
    ForEach(shape, [&](const float4& four, int at, bool inside) {
      if (inside) *reinterpret_cast<float4*>(to + at) = four;
    });
  }

  // The key is k_scale * k.
  __device__ __forceinline__ void Update(bool delta, const float* k, float k_scale, const float* v, float decay,
                                         float strength) {
    float updates[kColumns] = {};
    if (delta) Multiply(k, updates);
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      updates[c] = __fmul_rn(strength * k_scale, fmaf(-decay * k_scale, updates[c], v[ColumnOf(c)]));
    }
#pragma unroll
    for (int j = 0; j < kFours; ++j) {
      const float4 key = *reinterpret_cast<const float4*>(k + KeyOf(j));
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        float4& s = values_[c][j];
        const auto step = [&](float old, float factor) { return fmaf(factor, updates[c], __fmul_rn(decay, old)); };
        s = {step(s.x, key.x), step(s.y, key.y), step(s.z, key.z), step(s.w, key.w)};
      }
    }
  }

  // y = q_scale * S^T q + skip * v
  __device__ __forceinline__ void Read(const float* q, float q_scale, float skip, const float* v, float* y) const {
    float sums[kColumns] = {};
    Multiply(q, sums);
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      if (threadIdx.x % kColumnLanes == 0) y[ColumnOf(c)] = fmaf(skip, v[ColumnOf(c)], __fmul_rn(q_scale, sums[c]));
    }
  }

 private:
  static constexpr int kColumns = kValues * kColumnLanes / kThreads;
  static constexpr int kFours = kKeys / (4 * kColumnLanes);

  __device__ static int ColumnOf(int c) { return c * (kThreads / kColumnLanes) + threadIdx.x / kColumnLanes; }
  __device__ static int KeyOf(int j) { return 4 * (j * kColumnLanes + threadIdx.x % kColumnLanes); }

  template <typename Visit>
  __device__ __forceinline__ void ForEach(const RecurrentShape& shape, const Visit& visit) {
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
#pragma unroll
      for (int j = 0; j < kFours; ++j) {
        visit(values_[c][j], ColumnOf(c) * shape.key_stride() + KeyOf(j),
              ColumnOf(c) < shape.value_dim && KeyOf(j) < shape.key_dim);
      }
    }
  }

  __device__ __forceinline__ void Multiply(const float* vector, float (&sums)[kColumns]) const {
#pragma unroll
    for (int j = 0; j < kFours; ++j) {
      const float4 x = *reinterpret_cast<const float4*>(vector + KeyOf(j));
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        const float4& s = values_[c][j];
        sums[c] = fmaf(s.w, x.w, fmaf(s.z, x.z, fmaf(s.y, x.y, fmaf(s.x, x.x, sums[c]))));
      }
    }
#pragma unroll
    for (float& sum : sums) sum = WarpSum<kColumnLanes>(sum);
  }

  float4 values_[kColumns][kFours];
};

// The run that starts at a decode row. It has no rows if the row is a draft. The whole warp must call.
__device__ __forceinline__ RecurrentRun RunOfDecodeRow(const AttentionRows& rows, int row) {
  const int neighbour = row - 1 + threadIdx.x % kWarpSize;
  const int other = neighbour >= 0 && neighbour < rows.decode_rows ? ReadIndex(rows.sequences + neighbour) : -1;
  const int position = ReadIndex(rows.positions + row);
  const int sequence = __shfl_sync(kAllLanes, other, 1);
  const unsigned same = __ballot_sync(kAllLanes, other == sequence);
  return {row, same % 2 == 1 ? 0 : __ffs(~(same >> 1)) - 1, position, sequence, /*decodes=*/true};
}

// A warp asks L2 for the matrix that a decode row starts from.
__device__ __forceinline__ void PrefetchMatrix(const AttentionRows& rows, const RecurrenceArgs& args, int row,
                                               int head) {
  const RecurrentRun later = RunOfDecodeRow(rows, row);
  if (later.sequence < 0 || later.rows == 0 || later.position == 0) return;
  const PagedRun run(later, args);
  if (threadIdx.x % kWarpSize > 0) return;
  PrefetchLine(run.Count(run.source, head));
  PrefetchToL2(run.Matrix(run.source, head), static_cast<int>(args.shape.matrix_size() * sizeof(float)));
}

// Takes the tile of tokens [first, end).
template <int kKeys, int kValues>
class TileStepper {
 public:
  __device__ TileStepper(const PagedRun& run, int first, int end, Shared<kKeys, kValues>& shared)
      : run_(run), args_(run.args), shape_(run.args.shape), first_(first), end_(end), shared_(shared) {}

  __device__ __forceinline__ void Run(Matrix<kKeys, kValues>& matrix) {
#pragma unroll 1
    for (int job = warp(); job <= kPieces; job += kWarps) job < kPieces ? Convolve(job) : PrepareRates();
    const int own = first_ + warp();  // The token whose output this warp writes.
    const bool writes = own >= run_.position && own < end_;
    Bf16 z[kValues / kWarpSize] = {};
#pragma unroll
    for (int i = 0; i < kValues / kWarpSize; ++i) {
      const int column = min(i * kWarpSize + lane(), shape_.value_dim - 1);
      if (writes && shape_.is_delta()) z[i] = __ldcg(run_.StepRow(own) + shape_.GateColumn(head()) + column);
    }
    __syncthreads();
    Step(matrix);
    __syncthreads();
    if (writes) WriteOutput(own, z);
  }

 private:
  static constexpr int kKeyPieces = Shared<kKeys, kValues>::kKeyPieces;
  static constexpr int kPieces = Shared<kKeys, kValues>::kPieces;
  static constexpr int kWindow = kTileTokens + kMostTaps - 1;

  __device__ static int head() { return blockIdx.x; }
  __device__ static int warp() { return threadIdx.x / kWarpSize; }
  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  template <typename T>
  __device__ static T* OfLane(T* pointer, int from) {
    return reinterpret_cast<T*>(__shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(pointer), from));
  }

  // A lane takes a token. It also leaves a decode row's rates in the ring.
  __device__ __forceinline__ void PrepareRates() {
    const int token = first_ + lane();
    if (token >= end_) return;
    const ushort2 inputs = run_.RateInputs(token, head());
    const bool keeps = run_.decodes && token >= run_.position;
    const int id = keeps || run_.StoresAfter(token) ? run_.PageId(token / kStatePageSize) : -1;
    const Rates rates = run_.RatesOf(inputs, head());
    shared_.decay[lane()] = __expf(rates.log_decay);
    shared_.strength[lane()] = rates.strength;
    if (lane() == 0) shared_.skip = shape_.is_delta() ? 0.0F : ValueOf(args_.skip, head());
    shared_.stores_to[lane()] = run_.StoresAfter(token) ? run_.PageOfId(id) : nullptr;
    if (!keeps) return;
    Bf16* kept = run_.RingRow(run_.PageOfId(id), token) + shape_.channels();
    kept[shape_.StrengthColumn(head())] = inputs.x;
    kept[shape_.StepColumn(head())] = inputs.y;
  }

  // A lane takes two channels of the piece through all the tile's tokens, with all its loads in flight together. Lane t
  // works out the addresses for row t of the window. A decode row's inputs then go to the ring.
  __device__ __forceinline__ void Convolve(int piece) {
    const Input input = piece < kKeyPieces ? Input::kKey : piece < 2 * kKeyPieces ? Input::kQuery : Input::kValue;
    const InputPlace place = PlaceOf(shape_, head(), input);
    const int c = (piece - min(piece / kKeyPieces, 2) * kKeyPieces) * kPieceChannels + lane();
    const bool inside[2] = {c < place.width, c + kWarpSize < place.width};
    const int needed = input == Input::kQuery ? max(first_, run_.position) : first_;  // Old tokens need no query.
    if (needed >= end_) return;
    const int token = first_ - (kMostTaps - 1) + lane();
    const Bf16* own_row = token > needed - kMostTaps && token < end_ ? run_.InputAt(token, place) : nullptr;
    const bool keeps = run_.decodes && end_ > run_.position && (input == Input::kValue || head() % shape_.group() == 0);
    int ids[2] = {};
    if (keeps) ids[0] = run_.PageId(run_.first_page()), ids[1] = run_.PageId(run_.last_page());

    Bf16 x[kWindow][2];
#pragma unroll
    for (int t = 0; t < kWindow; ++t) {
      const Bf16* row = OfLane(own_row, t);
#pragma unroll
      for (int i = 0; i < 2; ++i) x[t][i] = row != nullptr && inside[i] ? __ldcg(row + c + i * kWarpSize) : 0;
    }
    float taps[2][kMostTaps];  // A shorter convolution gets zeros as its first.
    float bias[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int channel = place.channel + c + i * kWarpSize;
      const Bf16* after = static_cast<const Bf16*>(args_.conv_weight.data) + (channel + 1) * shape_.taps;
      const auto* biases = static_cast<const Bf16*>(args_.conv_bias.data);
#pragma unroll
      for (int back = 1; back <= kMostTaps; ++back) {
        taps[i][kMostTaps - back] = ToFloat(inside[i] && back <= shape_.taps ? after[-back] : Bf16{0});
      }
      bias[i] = ToFloat(inside[i] && biases != nullptr ? biases[channel] : Bf16{0});
    }

    float squares[kTileTokens] = {};
#pragma unroll
    for (int t = 0; t < kTileTokens; ++t) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        float sum = bias[i];
#pragma unroll
        for (int tap = 0; tap < kMostTaps; ++tap) sum = fmaf(taps[i][tap], ToFloat(x[t + tap][i]), sum);
        const float value = Silu(sum);
        shared_.convolved[t][piece * kPieceChannels + i * kWarpSize + lane()] = value;
        squares[t] = fmaf(value, value, squares[t]);
      }
    }
    if (shape_.is_delta() && input != Input::kValue) shared_.squares[lane() / 4][piece] = SumEach(squares);

#pragma unroll 1
    for (int page = run_.first_page(); keeps && page <= run_.last_page(); ++page) {
      const Range kept = run_.InputsOf(shape_, page);
      const bool copies = own_row != nullptr && token >= kept.begin && token < kept.begin + kept.size;
      Bf16* own_copy =
          copies ? run_.RingRow(run_.PageOfId(page > run_.first_page() ? ids[1] : ids[0]), token) : nullptr;
      const unsigned rows = __ballot_sync(kAllLanes, copies);
#pragma unroll
      for (int t = 0; t < kWindow; ++t) {
        if ((rows >> t) % 2 == 0) continue;
        Bf16* row = OfLane(own_copy, t) + place.channel + c;
        if (inside[0]) row[0] = x[t][0];
        if (inside[1]) row[kWarpSize] = x[t][1];
      }
    }
  }

  // Sums each of eight values over the warp, in the same order. Lane l gets the sum of value l / 4.
  __device__ __forceinline__ static float SumEach(float (&values)[kTileTokens]) {
#pragma unroll
    for (int half = kTileTokens / 2; half > 0; half /= 2) {
      const bool upper = (lane() & 4 * half) != 0;
#pragma unroll
      for (int i = 0; i < half; ++i) {
        const float other = __shfl_xor_sync(kAllLanes, upper ? values[i] : values[half + i], 4 * half);
        values[i] = (upper ? values[half + i] : values[i]) + other;
      }
    }
    return WarpSum<4>(values[0]);
  }

  // What normalises token t's key (0) or query (1).
  __device__ __forceinline__ float ScaleOf(int t, int query) const {
    float sum = kKeyNormEps;
#pragma unroll
    for (int piece = 0; piece < kKeyPieces; ++piece) sum += shared_.squares[t][query * kKeyPieces + piece];
    return shape_.is_delta() ? rsqrtf(query == 1 ? __fmul_rn(sum, shape_.key_dim) : sum) : 1.0F;
  }

  __device__ __forceinline__ void Step(Matrix<kKeys, kValues>& matrix) {
#pragma unroll 1
    for (int t = 0; t < end_ - first_; ++t) {
      const float* k = shared_.convolved[t];
      const float* v = k + 2 * kKeys;
      matrix.Update(shape_.is_delta(), k, ScaleOf(t, 0), v, shared_.decay[t], shared_.strength[t]);
      if (first_ + t < run_.position) continue;
      matrix.Read(k + kKeys, ScaleOf(t, 1), shared_.skip, v, shared_.y[t]);
      float* page = shared_.stores_to[t];
      if (page == nullptr) continue;
      matrix.Store(shape_, run_.Matrix(page, head()));
      if (threadIdx.x == 0) *run_.Count(page, head()) = first_ + t + 1;
    }
  }

  __device__ __forceinline__ void WriteOutput(int token, const Bf16 (&z)[kValues / kWarpSize]) const {
    float y[kValues / kWarpSize];
    float weights[kValues / kWarpSize];
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kValues / kWarpSize; ++i) {
      weights[i] = ValueOf(args_.norm, min(i * kWarpSize + lane(), shape_.value_dim - 1));
      y[i] = shared_.y[warp()][i * kWarpSize + lane()];
      sum = fmaf(y[i], y[i], sum);
    }
    const float factor = rsqrtf(__fadd_rn(__fdividef(WarpSum(sum), shape_.value_dim), args_.eps));
    Bf16* out = static_cast<Bf16*>(args_.out.data) + run_.RowOf(token) * args_.out.stride + head() * shape_.value_dim;
#pragma unroll
    for (int i = 0; i < kValues / kWarpSize; ++i) {
      const float value = shape_.is_delta() ? y[i] * factor * weights[i] * Silu(ToFloat(z[i])) : y[i];
      if (i * kWarpSize + lane() < shape_.value_dim) out[i * kWarpSize + lane()] = ToBf16(value);
    }
  }

  const PagedRun& run_;
  const RecurrenceArgs& args_;
  const RecurrentShape& shape_;
  int first_;
  int end_;
  Shared<kKeys, kValues>& shared_;
};

// Asks L2 for a head's weights, with a warp for each input's and one for the norm's.
__device__ __forceinline__ void PrefetchWeights(const RecurrenceArgs& args, int head) {
  constexpr int kLine = 128;
  const int warp = threadIdx.x / kWarpSize;
  const int at = threadIdx.x % kWarpSize * kLine;
  if (warp < kInputs) {
    const InputPlace place = PlaceOf(args.shape, head, static_cast<Input>(warp));
    const int bytes = args.shape.taps * sizeof(Bf16);
    if (at < place.width * bytes)
      PrefetchLine(static_cast<const char*>(args.conv_weight.data) + place.channel * bytes + at);
  } else if (warp == kInputs && at < args.shape.value_dim * sizeof(float)) {
    PrefetchLine(static_cast<const char*>(args.norm.data) + at);
  }
}

template <int kKeys, int kValues>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    StepKernel(const __grid_constant__ AttentionRows rows, const __grid_constant__ RecurrenceArgs args,
               Schedule schedule) {
  __shared__ Shared<kKeys, kValues> shared;
  LaunchDependents();
  const RecurrentShape& shape = args.shape;
  const int head = blockIdx.x;
  const int index = blockIdx.y;
  const int warp = threadIdx.x / kWarpSize;
  const auto prefetch = [&] {
    if (const int row = index + schedule.rows_ahead; warp == kWarps - 1 && row > index && row < rows.decode_rows) {
      PrefetchMatrix(rows, args, row, head);
    }
  };
  const RecurrentRun found =
      index < rows.decode_rows ? RunOfDecodeRow(rows, index) : RunOfSpan(rows, index - rows.decode_rows);
  if (found.sequence < 0 || found.rows == 0) {
    prefetch();
    WaitForInputs();
    Bf16* out = static_cast<Bf16*>(args.out.data) + index * args.out.stride + head * shape.value_dim;
    if (found.sequence < 0 && threadIdx.x < shape.value_dim) out[threadIdx.x] = 0;
    return;
  }
  PagedRun run(found, args);
  const int count = run.source != nullptr ? ReadIndex(run.Count(run.source, head)) : 0;
  Matrix<kKeys, kValues> matrix;
  matrix.Load(shape, run.source != nullptr ? run.Matrix(run.source, head) : nullptr);
  prefetch();
  if (schedule.replays_early) PrefetchWeights(args, head);
  run.StartFrom(shape, count);

#pragma unroll 1
  for (int first = run.first(), end = 0; first < run.end(); first = end) {
    end = min(first + kTileTokens, schedule.replays_early && first < run.position ? run.position : run.end());
    if (first <= run.position && run.position < end) WaitForInputs();
    TileStepper<kKeys, kValues>(run, first, end, shared).Run(matrix);
  }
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
  const int runs = rows.decode_rows + spans;
  const bool few = runs * shape.value_heads <= kResidentBlocks * context.multiprocessors();
  const Schedule schedule = {few, few ? 0 : static_cast<int>(CeilDiv(context.multiprocessors(), shape.value_heads))};
  const auto kernel = wide_keys              ? StepKernel<256, 64>
                      : shape.value_dim > 64 ? StepKernel<128, 128>
                                             : StepKernel<128, 64>;
  Launch(context, "step_tokens", kernel, {{Blocks(shape.value_heads), Blocks(runs)}, kThreads}, rows, args, schedule);
}

}  // namespace moiety::cuda
