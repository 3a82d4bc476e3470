// One buffer of a streaming warp's ring (stream.cuh), for each encoding: how 16 weight rows and up to 8 tokens
// are copied into shared memory for one span of inputs, and how they are multiplied there.
#pragma once

#include "kernels/cuda/common/gemm/codes.cuh"
#include "kernels/cuda/common/gemm/skinny.cuh"
#include "kernels/cuda/sm90/hopper.cuh"
#include "kernels/cuda/twelve_bits/block.cuh"

namespace moiety::cuda::MOIETY_TIER {

// CopyAsync16 for weights. They are read once, so they should not push the kernels' code and activations out of L2. The
// assembler of CUDA 13.0 has turned this hint into an illegal instruction in other kernels, so only the tier that is
// tested on its own GPUs uses it.
__device__ __forceinline__ void CopyWeightChunk(uint32_t to, const void* from, bool valid = true) {
  if constexpr (kHopper) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to), "l"(from),
                 "r"(valid ? 16 : 0), "l"(EvictFirst())
                 : "memory");
  } else {
    CopyAsync16(to, from, valid);
  }
}

// The operands of one span. Each pointer is at the span's first input.
struct Span {
  const char* low;     // Weight rows 0 to 7.
  const char* high;    // Rows 8 to 15.
  const char* scales;  // Those of row Lane() % 16, if the weight is packed.
  const Bf16* x;
  int inputs;  // From here to the end of a row. The rest of the span reads as zeros.
};

// A buffer holds the weight rows, then their scales, then the tokens. The 16-byte chunks of each row are swizzled.
// 12-bit weights are two blocks, as they lie in global memory.
template <Encoding kEncoding>
struct SpanBuffer {
  static constexpr bool kPlain = kEncoding == Encoding::kBf16;
  static constexpr bool kTwelveBits = kEncoding == Encoding::kTwelveBits;
  static constexpr bool kFp8 = kEncoding == Encoding::kFp8;
  static constexpr bool kInt4 = kEncoding == Encoding::kInt4;
  static constexpr bool kScaled = !kPlain && !kTwelveBits;
  static constexpr int kBits = kPlain ? 16 : kTwelveBits ? 12 : kFp8 ? 8 : 4;
  static constexpr int kInputs = kBits == 4 ? 2 * kSpan : kSpan;
  static constexpr int kRowBytes = kInputs * kBits / 8;
  static constexpr int kNibbleScaleBytes = kInt4 ? sizeof(Bf16) : 1;
  static constexpr int kRowScaleBytes = !kScaled ? 0 : kFp8 ? sizeof(float) : kInputs / kMxfp4Group * kNibbleScaleBytes;
  static constexpr int kScales = kTwelveBits ? 2 * kTwelveBitBlockBytes : kSkinnyOutputs * kRowBytes;
  // Whether the weights come by bulk copies. Their barrier then takes the place of the scales.
  static constexpr bool kInBulk = kTwelveBits && kHopper;
  static constexpr int kTokens = kScales + RoundUp(kSkinnyOutputs * kRowScaleBytes, 128) + (kInBulk ? 16 : 0);
  static constexpr int kTokenBytes = kInputs * sizeof(Bf16);
  static_assert(!kFp8 || kInputs == kFp8Group);
  static_assert(!kTwelveBits || kInputs == kTwelveBitCols);

  uint32_t address;

  __host__ __device__ static constexpr int Bytes(int tokens) { return kTokens + tokens * kTokenBytes; }
  __host__ __device__ static constexpr int SpansOf(int inputs) { return (inputs + kInputs - 1) / kInputs; }

  __device__ Barrier& barrier() const { return *static_cast<Barrier*>(__cvta_shared_to_generic(address + kScales)); }

  __device__ uint32_t WeightChunk(int row, int chunk) const {
    return address + row * kRowBytes + (chunk ^ (row & 7)) * 16;
  }
  // Four neighbouring lanes read 1, 2 or 4 adjacent chunks of a token at once, depending on the format. To avoid bank
  // conflicts, the swizzle moves each token by that many chunks.
  __device__ uint32_t TokenChunk(int token, int chunk) const {
    return address + kTokens + token * kTokenBytes + (chunk ^ (token * (16 / kBits) & 7)) * 16;
  }

  // Starts to copy the span's weights and scales. A weight row has `in` inputs, and only the first `rows` of the 16
  // rows exist.
  __device__ void CopyWeights(const Span& span, int64_t in, int rows) const {
    if constexpr (kInBulk) {
      CopyBlocksInBulk(span, rows);
    } else if constexpr (kTwelveBits) {
      CopyBlocks(span, rows);
    } else {
      CopyRows(span, in, rows);
    }
    if constexpr (kScaled) {
      const int bytes = kFp8 ? kRowScaleBytes : min(span.inputs / kMxfp4Group * kNibbleScaleBytes, kRowScaleBytes);
      if (Lane() < kSkinnyOutputs) {
        CopyAsyncFew<kRowScaleBytes>(address + kScales + Lane() * kRowScaleBytes, span.scales,
                                     Lane() < rows ? bytes : 0);
      }
    }
  }

  __device__ void CopyTokens(const Span& span, int64_t stride, int tokens) const {
    constexpr int kLanes = kTokenBytes / 16;
    const int chunk = Lane() % kLanes;
#pragma unroll 1
    for (int token = Lane() / kLanes; token < tokens; token += kWarpSize / kLanes) {
      CopyAsync16(TokenChunk(token, chunk), span.x + token * stride + 8 * chunk, 8 * chunk < span.inputs);
    }
  }

  // Adds the span's product to `sums`, which is laid out as Mma's c. Missing tokens repeat the last.
  __device__ __forceinline__ void Multiply(int tokens, float (&sums)[4]) const {
    if constexpr (kPlain) {
      MultiplyPlain(min(Lane() % 8, tokens - 1), sums);
    } else if constexpr (kTwelveBits) {
      MultiplyTwelveBits(min(Lane() % 8, tokens - 1), sums);
    } else if constexpr (kFp8) {
      MultiplyFp8(min(Lane() / 4, tokens - 1), sums);
    } else {
      MultiplyNibbles(min(Lane() / 4, tokens - 1), sums);
    }
    __syncwarp();
  }

 private:
  template <typename T>
  __device__ static T Read(uint32_t at) {
    return *static_cast<const T*>(__cvta_shared_to_generic(at));
  }

  __device__ void CopyRows(const Span& span, int64_t in, int rows) const {
    constexpr int kLanes = kRowBytes / 16;
    const int chunk = Lane() % kLanes;
#pragma unroll
    for (int i = 0; i < kSkinnyOutputs; i += kWarpSize / kLanes) {
      const int row = i + Lane() / kLanes;
      CopyWeightChunk(WeightChunk(row, chunk),
                      (i < 8 ? span.low : span.high) + row % 8 * (in * kBits >> 3) + 16 * chunk,
                      row < rows && chunk * (128 / kBits) < span.inputs);
    }
  }

  __device__ void CopyBlocksInBulk(const Span& span, int rows) const {
    if (Lane() != 0) return;
    const char* high = rows > kTwelveBitRows ? span.high : span.low;
    barrier().ArriveExpecting(2 * kTwelveBitBlockBytes);
    CopyBytes(address, span.low, kTwelveBitBlockBytes, barrier(), EvictFirst());
    CopyBytes(address + kTwelveBitBlockBytes, high, kTwelveBitBlockBytes, barrier(), EvictFirst());
  }

  __device__ void CopyBlocks(const Span& span, int rows) const {
    constexpr int kChunks = kTwelveBitBlockBytes / 16;
    static_assert(kChunks == 3 * kWarpSize + 1);
    const bool both = rows > kTwelveBitRows;
    const uint32_t to = address + 16 * Lane();
#pragma unroll
    for (int offset = 0; offset < 4 * 16 * kWarpSize; offset += 16 * kWarpSize) {
      if (offset == 3 * 16 * kWarpSize && Lane() > 0) break;
      CopyAsync16(to + offset, span.low + 16 * Lane() + offset);
      CopyAsync16(to + kTwelveBitBlockBytes + offset, (both ? span.high : span.low) + 16 * Lane() + offset);
    }
  }

  // Words 0 and 2 are from row Lane() / 4, in `chunk` and the next one. Words 1 and 3 are from 8 rows further down.
  __device__ __forceinline__ void LoadWeights(int chunk, uint32_t (&words)[4]) const {
    LoadMatrices(words, WeightChunk(Lane() % 16, chunk + Lane() / 16));
  }
  template <typename T>
  __device__ T ScalesOfRow(int half) const {
    return Read<T>(address + kScales + (Lane() / 4 + 8 * half) * kRowScaleBytes);
  }

  __device__ __forceinline__ void MultiplyPlain(int token, float (&sums)[4]) const {
#pragma unroll
    for (int chunk = 0; chunk < kRowBytes / 16; chunk += 4) {
      uint32_t x[4];
      uint32_t weights[2][4];
      LoadMatrices(x, TokenChunk(token, chunk + Lane() / 8));
      LoadWeights(chunk, weights[0]);
      LoadWeights(chunk + 2, weights[1]);
      Mma(sums, weights[0], x[0], x[1]);
      Mma(sums, weights[1], x[2], x[3]);
    }
  }

  __device__ __forceinline__ void MultiplyTwelveBits(int token, float (&sums)[4]) const {
    const auto* blocks = static_cast<const char*>(__cvta_shared_to_generic(address));
    const TwelveBitOperand<2> operand(blocks, blocks + kTwelveBitBlockBytes, 0, Lane());
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t weights[kHalfSteps][4];
      operand.Unpack(half, weights);
#pragma unroll
      for (int step = 0; step < kHalfSteps; step += 2) {
        uint32_t x[4];
        LoadMatrices(x, TokenChunk(token, 8 * half + 2 * step + Lane() / 8));
        Mma(sums, weights[step], x[0], x[1]);
        Mma(sums, weights[step + 1], x[2], x[3]);
      }
    }
  }

  // In the packed formats a lane gets neighbouring inputs, which is not the order in which Mma takes them. The token
  // is read in the same order, so the sum is the same.
  __device__ __forceinline__ void MultiplyFp8(int token, float (&sums)[4]) const {
    const uint32_t factor = PackBf16(kE4m3Factor, kE4m3Factor);
    const auto pair = [factor](uint32_t codes, int half) { return MultiplyPairs(TinyE4m3Pair(codes, half), factor); };
    float unscaled[2][4] = {};
#pragma unroll
    for (int chunk = 0; chunk < kRowBytes / 16; chunk += 2) {
      uint32_t words[4];
      LoadWeights(chunk, words);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint2 x = Read<uint2>(TokenChunk(token, 2 * (chunk + i) + Lane() % 4 / 2) + Lane() % 2 * 8);
        const uint32_t low = words[2 * i];
        const uint32_t high = words[2 * i + 1];
        Mma(unscaled[i], {pair(low, 0), pair(high, 0), pair(low, 1), pair(high, 1)}, x.x, x.y);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = fmaf(unscaled[0][i] + unscaled[1][i], ScalesOfRow<float>(i / 2), sums[i]);
  }

  __device__ __forceinline__ void MultiplyNibbles(int token, float (&sums)[4]) const requires(kBits == 4) {
    struct alignas(kRowScaleBytes) Scales {
      uint32_t words[kRowScaleBytes / 4];
    };
    const Scales scales[2] = {ScalesOfRow<Scales>(0), ScalesOfRow<Scales>(1)};
    float shrunk[2][4] = {};
#pragma unroll
    for (int chunk = 0; chunk < kRowBytes / 16; chunk += 2) {  // A chunk is the inputs of one scale.
      uint32_t words[4];
      LoadWeights(chunk, words);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto pair = [&](int half, int nibble) {
          return NibblePair<kInt4>(words[2 * i + half], nibble, scales[half].words, chunk + i);
        };
        const uint4 x = Read<uint4>(TokenChunk(token, 4 * (chunk + i) + Lane() % 4));
        Mma(shrunk[0], {pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)}, __byte_perm(x.x, x.z, 0x5410),
            __byte_perm(x.x, x.z, 0x7632));
        Mma(shrunk[1], {pair(0, 2), pair(1, 2), pair(0, 3), pair(1, 3)}, __byte_perm(x.y, x.w, 0x5410),
            __byte_perm(x.y, x.w, 0x7632));
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = fmaf(shrunk[0][i] + shrunk[1][i], kLargestScale, sums[i]);
  }
};

using PlainBuffer = SpanBuffer<Encoding::kBf16>;

// A weight matrix with rows of `in` inputs, in the layout that Weight describes, from which spans are taken.
struct StreamedRows {
  const void* values;
  int in;
  const void* scales = nullptr;
  int scale_shift = 0;  // log2 of Weight::scale_rows.

  // Span `index` of the 8 rows from `low` on, the 8 from `high` on, and the tokens `x`.
  template <typename Buffer>
  __device__ Span At(int64_t low, int64_t high, const Bf16* x, int index) const {
    if constexpr (Buffer::kTwelveBits) {
      const auto block = [&](uint64_t row) {
        return static_cast<const char*>(values) +
               (row / kTwelveBitRows * Buffer::SpansOf(in) + index) * kTwelveBitBlockBytes;
      };
      return {block(low), block(high), nullptr, x + index * Buffer::kInputs, Buffer::kInputs};
    }
    const char* codes = static_cast<const char*>(values) + index * Buffer::kRowBytes;
    const int row_bytes = in * Buffer::kBits >> 3;
    Span span = {codes + low * row_bytes, codes + high * row_bytes, nullptr, x + index * Buffer::kInputs,
                 in - index * Buffer::kInputs};
    if constexpr (Buffer::kScaled) {
      const int64_t row = (Lane() % 16 < 8 ? low : high) + Lane() % 8;
      span.scales = static_cast<const char*>(scales) +
                    ((row >> scale_shift) * Buffer::SpansOf(in) + index) * Buffer::kRowScaleBytes;
    }
    return span;
  }
};

}  // namespace moiety::cuda::MOIETY_TIER
