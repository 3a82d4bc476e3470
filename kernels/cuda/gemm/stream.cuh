// The core of the matrix-vector kernels: multiplies 16 weight rows by up to 8 tokens. The input dimension is cut into
// spans, which are dealt in turn to a block's warps. Each warp streams its spans through its own ring of buffers in
// shared memory, which keeps far more bytes in flight than registers and L1 can. (This Stream is not a CUDA stream.)
#pragma once

#include "kernels/cuda/gemm/skinny.cuh"

namespace moiety::cuda {

inline constexpr int kSpanBytes = kSpan * sizeof(Bf16);
inline constexpr int kMostStreamDepth = 4;
inline constexpr int kSlotRows = kSkinnyOutputs + kSkinnyTokens;  // The rows of a full buffer.

// Where the operands of one span lie in global memory. Each pointer is at the span's first input.
struct Span {
  const Bf16* low;   // Weight rows 0 to 7.
  const Bf16* high;  // Rows 8 to 15.
  const Bf16* x;
  int inputs;  // How many inputs a row has from here to its end. The rest of the span reads as zeros.
};

__device__ __forceinline__ int SpansOf(int inputs) { return (inputs + kSpan - 1) / kSpan; }

struct Stream {
  int warps;  // How many warps stream. The sums of any other warps in the block are added to theirs.
  int depth;  // Buffers in a warp's ring.
  int tokens;
  int64_t weight_stride;
  int64_t x_stride;

  // The size of one buffer. The names in this file call a ring's buffer a slot.
  __host__ __device__ int SlotBytes() const { return (kSkinnyOutputs + tokens) * kSpanBytes; }

  // Multiplies the spans locate(0) to locate(spans - 1), which have `rows` weight rows, and leaves the block's total in
  // warp 0's `sums`. The whole block must call. It calls WaitForInputs() itself, after starting to copy its first
  // weights.
  template <typename Locate>
  __device__ __forceinline__ void Multiply(int spans, int rows, Locate locate, float (&sums)[4]) const {
    extern __shared__ float4 rings[];
    const uint32_t ring = SharedAddress(rings) + Warp() * depth * SlotBytes();
    const int lap = depth * warps;
    if (Warp() >= warps) spans = 0;
#pragma unroll 1
    for (int slot = 0, i = Warp(); slot < depth && i < spans; ++slot, i += warps) {
      CopyWeights(ring + slot * SlotBytes(), locate(i), rows);
    }
    WaitForInputs();
#pragma unroll 1
    for (int slot = 0, i = Warp(); slot < depth; ++slot, i += warps) {
      if (i < spans) CopyTokens(ring + slot * SlotBytes(), locate(i));
      CommitCopies();
    }
#pragma unroll 1
    for (int slot = 0, i = Warp(); i < spans; slot = slot + 1 < depth ? slot + 1 : 0, i += warps) {
      WaitForOldest();
      MultiplySlot(ring + slot * SlotBytes(), sums);
      if (i + lap < spans) {
        const Span span = locate(i + lap);
        CopyWeights(ring + slot * SlotBytes(), span, rows);
        CopyTokens(ring + slot * SlotBytes(), span);
      }
      CommitCopies();
    }
    __syncthreads();
    SumOverWarps(sums, rings);
  }

  // One warp's own product, with kSkinnyTokens tokens, on inputs that it has already waited for. Entry i of `rows` is
  // this lane's source for row 2i + Lane() / 16 of a buffer, where the tokens follow the weight rows; null reads as
  // zeros. `anywhere` is some valid address.
  __device__ __forceinline__ void MultiplyGathered(const Bf16* const (&rows)[kSlotRows / 2], int inputs,
                                                   const Bf16* anywhere, float (&sums)[4]) const {
    extern __shared__ float4 rings[];
    const uint32_t ring = SharedAddress(rings) + Warp() * depth * SlotBytes();
    const int spans = SpansOf(inputs);
    const auto copy = [&](int span) {
      const int chunk = Lane() % 16;
      const int input = span * kSpan + 8 * chunk;
      const uint32_t slot = ring + span % depth * SlotBytes();
#pragma unroll
      for (int i = 0; i < kSlotRows / 2; ++i) {
        const bool valid = rows[i] != nullptr && input < inputs;
        CopyAsync16(slot + Offset(2 * i + Lane() / 16, chunk), valid ? rows[i] + input : anywhere, valid);
      }
    };
#pragma unroll 1
    for (int span = -depth; span < spans; ++span) {
      if (span >= 0) {
        WaitForOldest();
        MultiplySlot(ring + span % depth * SlotBytes(), sums);
      }
      if (span + depth < spans) copy(span + depth);
      CommitCopies();
    }
  }

 private:
  // Where a 16-byte chunk lies in a buffer, which holds the 16 weight rows and then the tokens. A row's chunks are
  // permuted by the row's number ("swizzled"), so that ldmatrix has no bank conflicts.
  __device__ static uint32_t Offset(int row, int chunk) { return row * kSpanBytes + (chunk ^ (row & 7)) * 16; }

  __device__ void CopyWeights(uint32_t slot, const Span& span, int rows) const {
    const int chunk = Lane() % 16;
#pragma unroll
    for (int i = 0; i < kSkinnyOutputs; i += 2) {
      const int row = i + Lane() / 16;
      CopyAsync16(slot + Offset(row, chunk), (i < 8 ? span.low : span.high) + row % 8 * weight_stride + 8 * chunk,
                  row < rows && 8 * chunk < span.inputs);
    }
  }

  __device__ void CopyTokens(uint32_t slot, const Span& span) const {
    const int chunk = Lane() % 16;
#pragma unroll 1
    for (int token = Lane() / 16; token < tokens; token += 2) {
      CopyAsync16(slot + Offset(kSkinnyOutputs + token, chunk), span.x + token * x_stride + 8 * chunk,
                  8 * chunk < span.inputs);
    }
  }

  __device__ void WaitForOldest() const {
    static_assert(kMostStreamDepth == 4);
    if (depth == 4) WaitForCopies<3>();
    if (depth == 3) WaitForCopies<2>();
    if (depth == 2) WaitForCopies<1>();
    if (depth == 1) WaitForCopies<0>();
    __syncwarp();
  }

  // Adds one buffer's product to `sums`. With fewer than 8 tokens, the last one stands in for those that are missing.
  __device__ void MultiplySlot(uint32_t slot, float (&sums)[4]) const {
    const int token_row = kSkinnyOutputs + min(Lane() % 8, tokens - 1);
#pragma unroll
    for (int chunk = 0; chunk < kSpan / 8; chunk += 4) {
      uint32_t x[4];
      uint32_t weights[2][4];
      LoadMatrices(x, slot + Offset(token_row, chunk + Lane() / 8));
      LoadMatrices(weights[0], slot + Offset(Lane() % 16, chunk + Lane() / 16));
      LoadMatrices(weights[1], slot + Offset(Lane() % 16, chunk + 2 + Lane() / 16));
      Mma(sums, weights[0], x[0], x[1]);
      Mma(sums, weights[1], x[2], x[3]);
    }
    __syncwarp();
  }
};

}  // namespace moiety::cuda
