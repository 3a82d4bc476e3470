// One warp's BF16 product of 16 weight rows and 8 tokens, each at its own address. Spans of both pass through a ring
// of buffers in shared memory, which keeps far more bytes in flight than registers can.
#pragma once

#include "kernels/cuda/common/gemm/span_buffer.cuh"

namespace moiety::cuda::MOIETY_TIER {

inline constexpr int kGatheredRows = kSkinnyOutputs + kSkinnyTokens;
inline constexpr int kGatheredPitch = PlainBuffer::TokenPitch(kSpan);
inline constexpr int kGatheredBytes = PlainBuffer::kBytes + kSkinnyTokens * kGatheredPitch;  // Of one buffer.

// Entry i of `rows` is this lane's source for row 2i + Lane() / 16, where the tokens follow the weight rows; null reads
// as zeros, for which a copy still needs a valid address, `anywhere`. Each warp has kDepth buffers of shared memory.
template <int kDepth>
__device__ __forceinline__ void MultiplyGathered(const Bf16* const (&rows)[kGatheredRows / 2], int inputs,
                                                 const Bf16* anywhere, float (&sums)[4]) {
  extern __shared__ __align__(128) char rings[];
  const auto buffer_of = [](int span) {
    return PlainBuffer{SharedAddress(rings) + (Warp() * kDepth + span % kDepth) * kGatheredBytes};
  };
  const auto token_of = [](PlainBuffer buffer, int token) {
    return buffer.address + PlainBuffer::kBytes + token * kGatheredPitch;
  };
  const auto copy = [&](int span) {
    const int chunk = Lane() % 16;
    const int input = span * kSpan + 8 * chunk;
    const PlainBuffer buffer = buffer_of(span);
#pragma unroll
    for (int i = 0; i < kGatheredRows / 2; ++i) {
      const int row = 2 * i + Lane() / 16;
      const bool valid = rows[i] != nullptr && input < inputs;
      const uint32_t to =
          2 * i < kSkinnyOutputs ? buffer.WeightChunk(row, chunk) : token_of(buffer, row - kSkinnyOutputs) + 16 * chunk;
      CopyAsync16(to, valid ? rows[i] + input : anywhere, valid);
    }
  };
  const int spans = PlainBuffer::SpansOf(inputs);
#pragma unroll 1
  for (int span = -kDepth; span < spans; ++span) {
    if (span >= 0) {
      WaitForCopies<kDepth - 1>();
      __syncwarp();
      buffer_of(span).Multiply(token_of(buffer_of(span), PlainBuffer::LaneToken()), sums);
    }
    if (span + kDepth < spans) copy(span + kDepth);
    CommitCopies();
  }
}

}  // namespace moiety::cuda::MOIETY_TIER
