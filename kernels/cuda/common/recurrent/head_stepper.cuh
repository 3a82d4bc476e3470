// How a block of the token-by-token kernels (step_tokens.cu) takes one value head through a tile of tokens. It holds
// the head's matrix in registers. The matrix's columns do not depend on each other, so eight lanes share a few of them
// and need no barrier between tokens. A warp then finishes each token's output.
#pragma once

#include "kernels/cuda/common/recurrent/token_inputs.cuh"

namespace moiety::cuda::MOIETY_TIER {

inline constexpr int kStepWarps = 8;
inline constexpr int kStepThreads = kStepWarps * kWarpSize;
inline constexpr int kTileTokens = kStepWarps;
inline constexpr int kColumnLanes = 8;

// In shared memory.
template <typename Size>
struct alignas(16) TokenTile {
  static constexpr int kStride = kInputs * Size::kWidest;  // From one token's convolved inputs to the next's.

  __device__ float* Convolved(int t, Input input) { return convolved[t][static_cast<int>(input)]; }

  float convolved[kTileTokens][kInputs][Size::kWidest];
  float y[kTileTokens][Size::kValues];
  StepFactors factors[kTileTokens];
};

// A thread's part of a matrix: of each of kColumns columns, four keys in every 32.
template <typename Size>
class Matrix {
 public:
  // A null matrix is zeros.
  __device__ __forceinline__ void Load(const RecurrentShape& shape, const float* from) {
    ForEach(shape, [&](float4& four, int offset, bool inside) {
      four =
          inside && from != nullptr ? __ldcg(reinterpret_cast<const float4*>(from + First(shape) + offset)) : float4{};
    });
  }
  // The same in two steps, through a matrix's room in shared memory. A thread reads only what it copied itself. `from`
  // is valid even for a matrix of zeros.
  __device__ __forceinline__ void StartCopy(const RecurrentShape& shape, const float* from, bool zeros, float* room) {
    static_assert(Size::kExact);
    const uint32_t to = SharedAddress(room + First(shape));
    ForEach(shape,
            [&](float4&, int offset, bool) { CopyAsync16(to + 4 * offset, from + First(shape) + offset, !zeros); });
  }
  __device__ __forceinline__ void LoadCopy(const RecurrentShape& shape, const float* room) {
    ForEach(shape, [&](float4& four, int offset, bool) {
      four = *reinterpret_cast<const float4*>(room + First(shape) + offset);
    });
  }
  __device__ __forceinline__ void Store(const RecurrentShape& shape, float* to) {
    ForEach(shape, [&](const float4& four, int offset, bool inside) {
      if (inside) *reinterpret_cast<float4*>(to + First(shape) + offset) = four;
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
  static constexpr int kColumns = Size::kValues * kColumnLanes / kStepThreads;
  static constexpr int kFours = Size::kKeys / (4 * kColumnLanes);

  __device__ static int ColumnOf(int c) { return c * (kStepThreads / kColumnLanes) + threadIdx.x / kColumnLanes; }
  __device__ static int KeyOf(int j) { return 4 * (j * kColumnLanes + threadIdx.x % kColumnLanes); }

  __device__ static int First(const RecurrentShape& shape) { return ColumnOf(0) * Size::KeyStride(shape) + KeyOf(0); }

  // Offsets count from First, so that they are constants and take no registers.
  template <typename Visit>
  __device__ __forceinline__ void ForEach(const RecurrentShape& shape, const Visit& visit) {
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
#pragma unroll
      for (int j = 0; j < kFours; ++j) {
        visit(values_[c][j], c * (kStepThreads / kColumnLanes) * Size::KeyStride(shape) + j * 4 * kColumnLanes,
              Size::kExact || (ColumnOf(c) < shape.value_dim && KeyOf(j) < shape.key_dim));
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

template <typename Size>
class HeadStepper {
 public:
  __device__ __forceinline__ HeadStepper(const PagedRun& run, const HeadPlaces& places, const ValueHead& head,
                                         Matrix<Size>& matrix, TokenTile<Size>& tile)
      : run_(run),
        args_(run.args),
        shape_(run.args.shape),
        head_(head.index),
        gate_column_(places.GateColumn(head)),
        matrix_(matrix),
        tile_(tile) {
    skip_ = shape_.is_delta() ? 0.0F : ValueOf(args_.skip, head_);
    if (shape_.is_delta() && column() < Size::ValueDim(shape_))
      PrefetchLine(static_cast<const float*>(args_.norm.data) + column());
  }

  // Takes in the tile's tokens, which are those from `first` to before `end`, and writes the outputs of the new ones.
  // The whole block must call. It begins with the barrier that makes the tile visible.
  __device__ __forceinline__ void Step(int first, int end) {
    const int own = kTileTokens - 1 - threadIdx.x / kWarpSize;  // The first warps have the most else to do.
    const bool outputs = first + own >= run_.position && first + own < end;
    uint2 z = {};
    float norm[4] = {};
    if (outputs && shape_.is_delta()) {
      z = LoadFour<Size>(run_.StepRow(first + own) + gate_column_, column(), Size::ValueDim(shape_));
#pragma unroll
      for (int c = 0; c < 4; ++c) norm[c] = ValueOf(args_.norm, min(column() + c, Size::ValueDim(shape_) - 1));
    }
    __syncthreads();
    const int first_new = max(first, run_.position);
#pragma unroll 1
    for (int token = first; token < end; ++token) {
      const int t = token - first;
      const float* v = tile_.Convolved(t, Input::kValue);
      const StepFactors factors = tile_.factors[t];
      matrix_.Update(shape_.is_delta(), tile_.Convolved(t, Input::kKey), v, factors.decay, factors.strength);
      if (token < first_new) continue;
      if (run_.StoresAfter(token)) Store(token);
      matrix_.Read(tile_.Convolved(t, Input::kQuery), skip_, v, tile_.y[t]);
    }
    __syncthreads();
    if (outputs) WriteOutput(run_.RowOf(first + own), tile_.y[own], z, norm);
  }

 private:
  static_assert(Size::kValues <= 4 * kWarpSize);

  // The first of a lane's four columns of an output.
  __device__ static int column() { return 4 * (threadIdx.x % kWarpSize); }

  __device__ __forceinline__ void Store(int token) {
    const int i = token / kStatePageSize;
    float* page = run_.decodes && run_.position > i * kStatePageSize ? run_.source : run_.Page(i);
    if (page == nullptr) return;
    matrix_.Store(shape_, run_.Matrix(page, head_));
    if (threadIdx.x == 0) *run_.Count(page, head_) = token + 1;
  }

  __device__ __forceinline__ void WriteOutput(int row, const float* y, const uint2& z, const float (&norm)[4]) const {
    const int width = Size::ValueDim(shape_);
    const float4 four = column() < Size::kValues ? *reinterpret_cast<const float4*>(y + column()) : float4{};
    const float values[4] = {four.x, four.y, four.z, four.w};
    float sum = 0;
#pragma unroll
    for (const float value : values) sum = fmaf(value, value, sum);
    const float factor = rsqrtf(__fadd_rn(__fdividef(WarpSum(sum), width), args_.eps));
    Bf16* out = static_cast<Bf16*>(args_.out.data) + row * args_.out.stride + head_ * width + column();
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const float gated = values[c] * factor * (norm[c] * Silu(OneOfFour(z, c)));
      if (column() + c < width) out[c] = ToBf16(shape_.is_delta() ? gated : values[c]);
    }
  }

  const PagedRun& run_;
  const RecurrenceArgs& args_;
  const RecurrentShape& shape_;
  int head_;
  int gate_column_;
  Matrix<Size>& matrix_;
  TokenTile<Size>& tile_;
  float skip_;
};

}  // namespace moiety::cuda::MOIETY_TIER
