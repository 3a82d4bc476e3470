// The element-wise operations of Backend: SiluMul, Add, Gate, Scale, SumSlices and FillRandom. Each thread computes one
// chunk of eight output values, from the same columns of a few input rows.
#include "kernels/cuda/common/activation.cuh"
#include "kernels/cuda/common/chunks.cuh"
#include "kernels/cuda/common/fp8.cuh"
#include "kernels/cuda/common/ops.h"
#include "kernels/noise.h"

namespace moiety::cuda::MOIETY_TIER {
namespace {

// Calls compute(row, col, values) for this thread's chunk of `out`, with `values` zeroed, and stores the result.
template <typename Compute>
__device__ __forceinline__ void ForEachChunk(const Chunked& out, const Compute& compute) {
  LaunchDependents();
  const auto [row, col] = PlaceOfThread(out.cols());
  WaitForInputs();
  if (row >= out.rows()) return;
  Chunk values = {};
  compute(row, col, values);
  out.Store(row, col, values);
}

__device__ __forceinline__ void Accumulate(const Chunked& from, int64_t row, int64_t col, Chunk& sums) {
  Chunk values;
  from.Load(row, col, values);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) sums[i] += values[i];
}

__global__ void SiluMulKernel(Chunked gate, Chunked up, Activation activation, Chunked out) {
  ForEachChunk(out, [&](int64_t row, int64_t col, Chunk& values) {
    Chunk gates;
    gate.Load(row, col, gates);
    up.Load(row, col, values);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = Activate(activation, gates[i], values[i]);
  });
}

__global__ void AddKernel(Chunked x, Chunked out) {
  ForEachChunk(out, [&](int64_t row, int64_t col, Chunk& values) {
    out.Load(row, col, values);
    Accumulate(x, row, col, values);
  });
}

__global__ void GateKernel(Chunked logits, Chunked out) {
  ForEachChunk(out, [&](int64_t row, int64_t col, Chunk& values) {
    Chunk logit;
    logits.Load(row, 0, logit);
    out.Load(row, col, values);
#pragma unroll
    for (float& value : values) value *= Sigmoid(logit[0]);
  });
}

__global__ void ScaleKernel(float factor, Chunked out) {
  ForEachChunk(out, [&](int64_t row, int64_t col, Chunk& values) {
    out.Load(row, col, values);
#pragma unroll
    for (float& value : values) value *= factor;
  });
}

__global__ void SumSlicesKernel(Chunked from, Chunked out) {
  ForEachChunk(out, [&](int64_t row, int64_t col, Chunk& values) {
    for (int64_t source = row; source < from.rows(); source += out.rows()) Accumulate(from, source, col, values);
  });
}

__global__ void FillRandomKernel(Fill fill, Chunked out) {
  ForEachChunk(out, [&](int64_t row, int64_t col, Chunk& values) {
    const int64_t first = fill.first + row * fill.row_step + col;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = fmaf(fill.spread, UniformNoise(fill.key, first + i), fill.mean);
  });
}

// FillRandom for I32 and the one-byte types.
__global__ void FillCodesKernel(Fill fill, View out) {
  LaunchDependents();
  const auto [row, first] = PlaceOfThread(out.cols);
  WaitForInputs();
  for (int64_t col = first; row < out.rows && col < out.cols && col < first + kChunk; ++col) {
    const float value = fmaf(fill.spread, UniformNoise(fill.key, fill.first + row * fill.row_step + col), fill.mean);
    const int code = out.dtype == DType::kF8E4M3 ? PackE4m3(value, 0) : __float2int_rd(value);
    if (out.dtype == DType::kI32) {
      static_cast<int32_t*>(out.data)[row * out.stride + col] = code;
    } else {
      static_cast<uint8_t*>(out.data)[row * out.stride + col] = code;
    }
  }
}

// Holds back later kernels until the earlier ones have finished.
__global__ void FenceKernel() { WaitForInputs(); }

LaunchShape Over(const View& out) { return ThreadPerChunk(out.rows, out.cols); }

}  // namespace

void SiluMul(Context& context, View gate_up, const Activation& activation, View out) {
  Launch(context, "silu_mul", SiluMulKernel, Over(out), Chunked(gate_up.Cols(0, out.cols)),
         Chunked(gate_up.Cols(gate_up.cols - out.cols, out.cols)), activation, Chunked(out));
}

void Add(Context& context, View x, View out) { Launch(context, "add", AddKernel, Over(out), Chunked(x), Chunked(out)); }

void Gate(Context& context, View logits, View values) {
  Launch(context, "gate", GateKernel, Over(values), Chunked(logits), Chunked(values));
}

void Scale(Context& context, float factor, View values) {
  Launch(context, "scale", ScaleKernel, Over(values), factor, Chunked(values));
}

void SumSlices(Context& context, View from, View out) {
  Launch(context, "sum_slices", SumSlicesKernel, Over(out), Chunked(from), Chunked(out));
}

void FillRandom(Context& context, const Fill& fill, View out) {
  if (IsPlainFloat(out.dtype)) {
    Launch(context, "fill_random", FillRandomKernel, Over(out), fill, Chunked(out));
  } else {
    Launch(context, "fill_codes", FillCodesKernel, Over(out), fill, out);
  }
  // FillRandom writes weights, which later kernels read before their WaitForInputs, so those must not start early.
  Launch(context, "fence", FenceKernel, {1, 1});
}

}  // namespace moiety::cuda::MOIETY_TIER
