// The recurrence one token at a time, in F32. It serves decode rows, and spans under --deterministic or of a shape that
// the chunked kernels do not take. A token goes through the same instructions whether it is new or replayed, so it gets
// the same bits in any step.
//
// A block takes one value head of one run, and holds its matrix in registers. The matrix's columns do not depend on
// each other, so eight lanes share a few of them and need no barrier between tokens. Tokens come in tiles: the warps
// first convolve a tile's inputs into shared memory, then all step through it, and then each finishes a token's output.
#include "kernels/cuda/recurrent/runs.cuh"

namespace moiety::cuda::inline MOIETY_TIER {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kResidentBlocks = 2;  // On a multiprocessor.
constexpr int kTileTokens = kWarps;
constexpr int kColumnLanes = 8;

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
  static constexpr int kWidest = kKeys > kValues ? kKeys : kValues;
  float4 taps[kInputs][kWidest];
  float bias[kInputs][kWidest];
  float convolved[kTileTokens][kInputs][kWidest];
  float gates[kTileTokens][kValues];  // The norm's weight times silu(z).
  float y[kTileTokens][kValues];
  float decay[kTileTokens];
  float strength[kTileTokens];
  InputPlace places[kInputs];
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

  __device__ __forceinline__ void Update(bool delta, const float* k, const float* v, float decay, float strength) {
    float updates[kColumns] = {};
    if (delta) Multiply(k, updates);
#pragma unroll
    for (int c = 0; c < kColumns; ++c) updates[c] = __fmul_rn(strength, fmaf(-decay, updates[c], v[ColumnOf(c)]));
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

  // y = S^T q + skip * v
  __device__ __forceinline__ void Read(const float* q, float skip, const float* v, float* y) const {
    float sums[kColumns] = {};
    Multiply(q, sums);
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      if (threadIdx.x % kColumnLanes == 0) y[ColumnOf(c)] = fmaf(skip, v[ColumnOf(c)], sums[c]);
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

template <int kKeys, int kValues>
class Stepper {
 public:
  __device__ Stepper(const PagedRun& run, int head, Shared<kKeys, kValues>& shared)
      : run_(run), args_(run.args), shape_(run.args.shape), head_(head), shared_(shared) {}

  // A shorter convolution gets zeros as its first taps.
  __device__ __forceinline__ void LoadWeights() {
    for (int i = threadIdx.x; i < kInputs * kWidest; i += kThreads) {
      const int input = i / kWidest;
      const int c = i % kWidest;
      const InputPlace place = PlaceOf(shape_, head_, static_cast<Input>(input));
      const bool inside = c < place.width;
      const Bf16* end = static_cast<const Bf16*>(args_.conv_weight.data) + (place.channel + c + 1) * shape_.taps;
      const auto tap = [&](int back) { return inside && back <= shape_.taps ? ToFloat(end[-back]) : 0.0F; };
      const auto* bias = static_cast<const Bf16*>(args_.conv_bias.data);
      shared_.taps[input][c] = {tap(4), tap(3), tap(2), tap(1)};
      shared_.bias[input][c] = inside && bias != nullptr ? ToFloat(bias[place.channel + c]) : 0.0F;
      if (c == 0) shared_.places[input] = place;
    }
  }

  // Each warp takes one job at a time: an input of a token, or its rates and gates. Old tokens need no query.
  __device__ __forceinline__ void Prepare(int first, int end) {
    const int tokens = end - first;
    const int old = min(max(run_.position - first, 0), tokens);
    const int convolutions = kInputs * tokens - old;
#pragma unroll 1
    for (int job = threadIdx.x / kWarpSize; job < convolutions + tokens - old + 1; job += kWarps) {
      if (job == 0) {
        PrepareRates(first, tokens);
      } else if (job <= 2 * tokens) {
        Convolve(first, (job - 1) / 2, job % 2 == 0 ? Input::kValue : Input::kKey);
      } else if (job <= convolutions) {
        Convolve(first, old + job - 1 - 2 * tokens, Input::kQuery);
      } else if (shape_.is_delta()) {
        PrepareGates(first, old + job - 1 - convolutions);
      }
    }
  }

  __device__ __forceinline__ void Step(int first, int end, float skip, Matrix<kKeys, kValues>& matrix) {
#pragma unroll 1
    for (int token = first; token < end; ++token) {
      const int t = token - first;
      const float* v = Convolved(t, Input::kValue);
      float* page = nullptr;
      if (run_.StoresAfter(token)) page = run_.Page(token / kStatePageSize);
      matrix.Update(shape_.is_delta(), Convolved(t, Input::kKey), v, shared_.decay[t], shared_.strength[t]);
      if (token >= run_.position) matrix.Read(Convolved(t, Input::kQuery), skip, v, shared_.y[t]);
      if (page == nullptr) continue;
      matrix.Store(shape_, run_.Matrix(page, head_));
      if (threadIdx.x == 0) *run_.Count(page, head_) = token + 1;
    }
  }

  __device__ __forceinline__ void WriteOutputs(int first, int end) const {
    const int t = threadIdx.x / kWarpSize;
    if (first + t < run_.position || first + t >= end) return;
    float sum = 0;
#pragma unroll
    for (int c = 0; c < kValues; c += kWarpSize) sum = fmaf(shared_.y[t][c + lane()], shared_.y[t][c + lane()], sum);
    const float factor = rsqrtf(__fadd_rn(__fdividef(WarpSum(sum), shape_.value_dim), args_.eps));
    Bf16* out =
        static_cast<Bf16*>(args_.out.data) + run_.RowOf(first + t) * args_.out.stride + head_ * shape_.value_dim;
    for (int c = lane(); c < shape_.value_dim; c += kWarpSize) {
      out[c] = ToBf16(shape_.is_delta() ? shared_.y[t][c] * factor * shared_.gates[t][c] : shared_.y[t][c]);
    }
  }

 private:
  static constexpr int kWidest = Shared<kKeys, kValues>::kWidest;

  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ float* Convolved(int t, Input input) const { return shared_.convolved[t][static_cast<int>(input)]; }

  __device__ __forceinline__ void PrepareRates(int first, int tokens) {
    if (lane() >= tokens) return;
    const Rates rates = run_.RatesOf(first + lane(), head_);
    shared_.decay[lane()] = __expf(rates.log_decay);
    shared_.strength[lane()] = rates.strength;
  }

  __device__ __forceinline__ void PrepareGates(int first, int t) {
    const Bf16* z =
        static_cast<const Bf16*>(args_.x.data) + run_.RowOf(first + t) * args_.x.stride + shape_.GateColumn(head_);
#pragma unroll
    for (int c = 0; c < kValues; c += kWarpSize) {
      const int column = min(c + lane(), shape_.value_dim - 1);
      shared_.gates[t][c + lane()] = ValueOf(args_.norm, column) * Silu(ToFloat(z[column]));
    }
  }

  __device__ __forceinline__ void Convolve(int first, int t, Input input) {
    constexpr int kAtOnce = 4;
    const InputPlace place = shared_.places[static_cast<int>(input)];
    const Bf16* rows[kMostTaps];
#pragma unroll
    for (int tap = 0; tap < kMostTaps; ++tap) {
      const int back = kMostTaps - 1 - tap;
      rows[tap] = back < shape_.taps ? run_.InputAt(first + t - back, place) : nullptr;
    }
    float* out = Convolved(t, input);
    float squares = 0;
#pragma unroll 1
    for (int begin = lane(); begin < kWidest; begin += kAtOnce * kWarpSize) {
      Bf16 x[kAtOnce][kMostTaps];
#pragma unroll
      for (int i = 0; i < kAtOnce * kMostTaps; ++i) {
        const int c = begin + i % kAtOnce * kWarpSize;
        const Bf16* row = rows[i / kAtOnce];
        x[i % kAtOnce][i / kAtOnce] = row != nullptr && c < place.width ? __ldcg(row + c) : 0;
      }
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
        const int c = begin + j * kWarpSize;
        const float4 w = shared_.taps[static_cast<int>(input)][c];
        const float sum =
            fmaf(w.y, ToFloat(x[j][1]), fmaf(w.x, ToFloat(x[j][0]), shared_.bias[static_cast<int>(input)][c]));
        const float value = Silu(fmaf(w.w, ToFloat(x[j][3]), fmaf(w.z, ToFloat(x[j][2]), sum)));
        squares = fmaf(value, value, squares);
        out[c] = value;
      }
    }
    if (!shape_.is_delta() || input == Input::kValue) return;
    const float factor = rsqrtf((WarpSum(squares) + kKeyNormEps) * (input == Input::kQuery ? shape_.key_dim : 1));
#pragma unroll
    for (int c = 0; c < kWidest; c += kWarpSize) out[c + lane()] *= factor;
  }

  const PagedRun& run_;
  const RecurrenceArgs& args_;
  const RecurrentShape& shape_;
  int head_;
  Shared<kKeys, kValues>& shared_;
};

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
  const float skip = shape.is_delta() ? 0.0F : ValueOf(args.skip, head);
  prefetch();
  Stepper<kKeys, kValues> stepper(run, head, shared);
  stepper.LoadWeights();
  run.StartFrom(shape, count);
  __syncthreads();

#pragma unroll 1
  for (int first = run.first(), end = 0; first < run.end(); first = end) {
    end = min(first + kTileTokens, schedule.replays_early && first < run.position ? run.position : run.end());
    const bool reaches_rows = first <= run.position && run.position < end;
    if (reaches_rows) WaitForInputs();
    stepper.Prepare(first, end);
    if (reaches_rows && run.decodes && warp >= kWarps - kInputs) {
      for (int i = run.first_page(); i <= run.last_page(); ++i) {
        float* page = run.position > i * kStatePageSize ? run.source : run.Page(i);
        run.KeepInputs(i, page, head, static_cast<Input>(kWarps - 1 - warp));
      }
    }
    __syncthreads();
    stepper.Step(first, end, skip, matrix);
    __syncthreads();
    stepper.WriteOutputs(first, end);
    if (end < run.end()) __syncthreads();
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

}  // namespace moiety::cuda::inline MOIETY_TIER
