// The core of the matrix-vector kernels: multiplies 16 weight rows by up to 8 tokens. The input dimension is cut into
// spans, which are dealt in turn to a block's warps. Each warp streams its spans through its own ring of buffers in
// shared memory, which keeps far more bytes in flight than registers and L1 can. (This Stream is not a CUDA stream.)
#pragma once

#include "kernels/cuda/common/gemm/span_buffer.cuh"

namespace moiety::cuda::MOIETY_TIER {

inline constexpr int kMostStreamDepth = 4;
inline constexpr int kBufferRows = kSkinnyOutputs + kSkinnyTokens;  // In a full buffer.

struct Stream {
  int warps;  // How many warps stream. The sums of any other warps in the block are added to theirs.
  int depth;  // Buffers in a warp's ring.
  int tokens;
  int64_t in;  // Inputs of a weight row.
  int64_t x_stride;

  template <typename Buffer>
  __host__ __device__ int SharedBytes() const {
    return warps * depth * Buffer::Bytes(tokens);
  }

  // Multiplies the spans locate(0) to locate(spans - 1), which have `rows` weight rows, and leaves the block's total in
  // warp 0's `sums`. The whole block must call. It calls WaitForInputs() itself, after starting to copy its first
  // weights.
  template <typename Buffer, typename Locate>
  __device__ __forceinline__ void Multiply(int spans, int rows, Locate locate, float (&sums)[4]) const {
    extern __shared__ float4 rings[];
    const int lap = depth * warps;
    if (Warp() >= warps) spans = 0;
    if constexpr (Buffer::kInBulk) {
      if (Lane() < depth && spans > 0) {
        BufferAt<Buffer>(Lane()).barrier().Init(1);
        FenceAsyncProxy();
      }
      __syncwarp();
    }
#pragma unroll 1
    for (int place = 0, i = Warp(); place < depth && i < spans; ++place, i += warps) {
      BufferAt<Buffer>(place).CopyWeights(locate(i), in, rows);
    }
    WaitForInputs();
#pragma unroll 1
    for (int place = 0, i = Warp(); place < depth; ++place, i += warps) {
      if (i < spans) BufferAt<Buffer>(place).CopyTokens(locate(i), x_stride, tokens);
      CommitCopies();
    }
    [[maybe_unused]] uint32_t parities = 0;  // A bit for each buffer's barrier.
#pragma unroll 1
    for (int place = 0, i = Warp(); i < spans; place = place + 1 < depth ? place + 1 : 0, i += warps) {
      const Buffer buffer = BufferAt<Buffer>(place);
      WaitForOldest();
      if constexpr (Buffer::kInBulk) {
        buffer.barrier().Wait(parities >> place & 1);
        parities ^= 1 << place;
      }
      buffer.Multiply(tokens, sums);
      if (i + lap < spans) {
        const Span span = locate(i + lap);
        buffer.CopyWeights(span, in, rows);
        buffer.CopyTokens(span, x_stride, tokens);
      }
      CommitCopies();
    }
    if constexpr (Buffer::kInBulk) {
      if (Lane() < depth && spans > 0)  // SumOverWarps reuses the barriers' memory.
        asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(BufferAt<Buffer>(Lane()).barrier().address())
                     : "memory");
    }
    __syncthreads();
    SumOverWarps(sums, rings);
  }

  // One warp's own BF16 product, with kSkinnyTokens tokens, on inputs that it has already waited for. Entry i of `rows`
  // is this lane's source for row 2i + Lane() / 16, where the tokens follow the weight rows; null reads as zeros.
  // `anywhere` is some valid address.
  __device__ __forceinline__ void MultiplyGathered(const Bf16* const (&rows)[kBufferRows / 2], int inputs,
                                                   const Bf16* anywhere, float (&sums)[4]) const {
    const int spans = PlainBuffer::SpansOf(inputs);
    const auto copy = [&](int span) {
      const int chunk = Lane() % 16;
      const int input = span * kSpan + 8 * chunk;
      const auto buffer = BufferAt<PlainBuffer>(span % depth);
#pragma unroll
      for (int i = 0; i < kBufferRows / 2; ++i) {
        const bool valid = rows[i] != nullptr && input < inputs;
        CopyAsync16(buffer.WeightChunk(2 * i + Lane() / 16, chunk), valid ? rows[i] + input : anywhere, valid);
      }
    };
#pragma unroll 1
    for (int span = -depth; span < spans; ++span) {
      if (span >= 0) {
        WaitForOldest();
        BufferAt<PlainBuffer>(span % depth).Multiply(tokens, sums);
      }
      if (span + depth < spans) copy(span + depth);
      CommitCopies();
    }
  }

 private:
  template <typename Buffer>
  __device__ Buffer BufferAt(int place) const {
    extern __shared__ float4 rings[];
    return {SharedAddress(rings) + (Warp() * depth + place) * Buffer::Bytes(tokens)};
  }

  __device__ void WaitForOldest() const {
    static_assert(kMostStreamDepth == 4);
    if (depth == 4) WaitForCopies<3>();
    if (depth == 3) WaitForCopies<2>();
    if (depth == 2) WaitForCopies<1>();
    if (depth == 1) WaitForCopies<0>();
    __syncwarp();
  }
};

}  // namespace moiety::cuda::MOIETY_TIER
