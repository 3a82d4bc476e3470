// One buffer of a streaming warp's ring (stream.cuh), for each encoding: how one span of inputs of 16 weight rows is
// copied into shared memory, and how it is multiplied there by up to 8 tokens.
#pragma once

#include "kernels/cuda/common/cache_hints.cuh"
#include "kernels/cuda/common/gemm/codes.cuh"
#include "kernels/cuda/common/gemm/skinny.cuh"
#include "kernels/cuda/sm90/hopper.cuh"
#include "kernels/cuda/twelve_bits/block.cuh"

namespace moiety::cuda::MOIETY_TIER {

// The weights of one span. Each pointer is at the span's first input.
struct Span {
  const char* low;     // Weight rows 0 to 7.
  const char* high;    // Rows 8 to 15.
  const char* scales;  // Those of row Lane() % 16, if the weight is packed.
  int row_bytes;
  int rows;    // How many of the 16 exist.
  int inputs;  // From here to the end of a row. The rest of the span reads as zeros.
};

// A buffer holds the weight rows, then their scales. The 16-byte chunks of each row are swizzled.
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
  static constexpr int kBytes = kScales + RoundUp(kSkinnyOutputs * kRowScaleBytes, 128) + (kInBulk ? 16 : 0);
  static constexpr int kTokenBytes = kInputs * sizeof(Bf16);
  static_assert(!kFp8 || kInputs == kFp8Group);
  static_assert(!kTwelveBits || kInputs == kTwelveBitCols);

  uint32_t address;  // A multiple of 128, unless the weights are in 12 bits.

  __host__ __device__ static constexpr int SpansOf(int inputs) { return (inputs + kInputs - 1) / kInputs; }
  // The bytes from one token to the next in shared memory. Four neighbouring lanes read 1, 2 or 4 adjacent chunks of a
  // token at once, depending on the format, so that many chunks of padding avoid bank conflicts.
  __host__ __device__ static constexpr int TokenPitch(int inputs) {
    return SpansOf(inputs) * kTokenBytes + 16 / kBits * 16;
  }
  // The token that this lane reads in Multiply.
  __device__ static int LaneToken() { return kScaled ? Lane() / 4 : Lane() % 8; }
  // Eight inputs of a token in the order in which Multiply reads them. NibblePair pairs each with the fourth after it.
  __device__ static uint4 Arranged(const uint4& x) {
    if constexpr (kBits != 4) return x;
    return {__byte_perm(x.x, x.z, 0x5410), __byte_perm(x.x, x.z, 0x7632), __byte_perm(x.y, x.w, 0x5410),
            __byte_perm(x.y, x.w, 0x7632)};
  }

  __device__ Barrier& barrier() const { return *static_cast<Barrier*>(__cvta_shared_to_generic(address + kScales)); }

  __device__ uint32_t WeightChunk(int row, int chunk) const {
    return address + row * kRowBytes + (chunk ^ (row & 7)) * 16;
  }

  // Starts to copy the span's weights and scales.
  __device__ __forceinline__ void Copy(const Span& span) const {
    if constexpr (kInBulk) {
      CopyBlocksInBulk(span);
    } else if constexpr (kTwelveBits) {
      CopyBlocks(span);
    } else {
      CopyRows(span);
    }
    if constexpr (kScaled) {
      const int bytes = kFp8 ? kRowScaleBytes
                             : min(span.inputs / unsigned{kMxfp4Group} * kNibbleScaleBytes, unsigned{kRowScaleBytes});
      if (Lane() < kSkinnyOutputs) {
        CopyAsyncFew<kRowScaleBytes>(address + kScales + Lane() * kRowScaleBytes, span.scales,
                                     Lane() < span.rows ? bytes : 0);
      }
    }
  }

  // Adds the span's product to `sums`, which is laid out as Mma's c. `x` is the shared address of the span's inputs of
  // token LaneToken().
  __device__ __forceinline__ void Multiply(uint32_t x, float (&sums)[4]) const {
    if constexpr (kPlain) {
      MultiplyPlain(x, sums);
    } else if constexpr (kTwelveBits) {
      MultiplyTwelveBits(x, sums);
    } else if constexpr (kFp8) {
      MultiplyFp8(x, sums);
    } else {
      MultiplyNibbles(x, sums);
    }
    __syncwarp();
  }

 private:
  template <typename T>
  __device__ static T Read(uint32_t at) {
    return *static_cast<const T*>(__cvta_shared_to_generic(at));
  }

  // The WeightChunk that lies so many rows and chunks after `chunk`, where those sums do not carry. It spares the
  // registers that a lane's offsets would take.
  __device__ static uint32_t Further(uint32_t chunk, int rows, int chunks) {
    return (chunk ^ ((rows ^ chunks) & 7) * 16) + rows * kRowBytes + (chunks & ~7) * 16;
  }

  __device__ __forceinline__ void CopyRows(const Span& span) const {
    constexpr int kLanes = kRowBytes / 16;
    const int chunk = Lane() % kLanes;
#pragma unroll
    for (int i = 0; i < kSkinnyOutputs; i += kWarpSize / kLanes) {
      const int row = i + Lane() / kLanes;
      const unsigned offset = row % 8 * span.row_bytes + 16 * chunk;
      CopyOnce<true>(Further(WeightChunk(Lane() / kLanes, chunk), i, 0), (i < 8 ? span.low : span.high) + offset,
                     row < span.rows && chunk * (128 / kBits) < span.inputs);
    }
  }

  __device__ void CopyBlocksInBulk(const Span& span) const {
    if (Lane() != 0) return;
    const char* high = span.rows > kTwelveBitRows ? span.high : span.low;
    barrier().ArriveExpecting(2 * kTwelveBitBlockBytes);
    CopyBytes(address, span.low, kTwelveBitBlockBytes, barrier(), EvictFirst());
    CopyBytes(address + kTwelveBitBlockBytes, high, kTwelveBitBlockBytes, barrier(), EvictFirst());
  }

  __device__ void CopyBlocks(const Span& span) const {
    constexpr int kChunks = kTwelveBitBlockBytes / 16;
    static_assert(kChunks == 3 * kWarpSize + 1);
    const bool both = span.rows > kTwelveBitRows;
    const uint32_t to = address + 16 * Lane();
#pragma unroll
    for (int offset = 0; offset < 4 * 16 * kWarpSize; offset += 16 * kWarpSize) {
      if (offset == 3 * 16 * kWarpSize && Lane() > 0) break;
      CopyOnce<true>(to + offset, span.low + 16 * Lane() + offset);
      CopyOnce<true>(to + kTwelveBitBlockBytes + offset, (both ? span.high : span.low) + 16 * Lane() + offset);
    }
  }

  // Words 0 and 2 are from row Lane() / 4, in `chunk` and the next one. Words 1 and 3 are from 8 rows further down.
  __device__ __forceinline__ void LoadWeights(int chunk, uint32_t (&words)[4]) const {
    LoadMatrices(words, Further(WeightChunk(Lane() % 16, Lane() / 16), 0, chunk));
  }
  template <typename T>
  __device__ T ScalesOfRow(int half) const {
    return Read<T>(address + kScales + (Lane() / 4 + 8 * half) * kRowScaleBytes);
  }

  __device__ __forceinline__ void MultiplyPlain(uint32_t token, float (&sums)[4]) const {
    float odd[4] = {};  // A second chain of products, so that each waits less for the last.
#pragma unroll
    for (int chunk = 0; chunk < kRowBytes / 16; chunk += 4) {
      uint32_t x[4];
      uint32_t weights[2][4];
      LoadMatrices(x, token + 16 * (chunk + Lane() / 8));
      LoadWeights(chunk, weights[0]);
      LoadWeights(chunk + 2, weights[1]);
      Mma(sums, weights[0], x[0], x[1]);
      Mma(odd, weights[1], x[2], x[3]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += odd[i];
  }

  __device__ __forceinline__ void MultiplyTwelveBits(uint32_t token, float (&sums)[4]) const {
    const auto* blocks = static_cast<const char*>(__cvta_shared_to_generic(address));
    const TwelveBitOperand<2> operand(blocks, blocks + kTwelveBitBlockBytes, 0, Lane());
    float odd[4] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t weights[kHalfSteps][4];
      operand.Unpack(half, weights);
#pragma unroll
      for (int step = 0; step < kHalfSteps; step += 2) {
        uint32_t x[4];
        LoadMatrices(x, token + 16 * (8 * half + 2 * step + Lane() / 8));
        Mma(sums, weights[step], x[0], x[1]);
        Mma(odd, weights[step + 1], x[2], x[3]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += odd[i];
  }

  // In the packed formats a lane gets neighbouring inputs, which is not the order in which Mma takes them. The token
  // is read in the same order, so the sum is the same.
  __device__ __forceinline__ void MultiplyFp8(uint32_t token, float (&sums)[4]) const {
    const uint32_t factor = PackBf16(kE4m3Factor, kE4m3Factor);
    const auto pair = [factor](uint32_t codes, int half) { return MultiplyPairs(TinyE4m3Pair(codes, half), factor); };
    float unscaled[2][4] = {};
#pragma unroll
    for (int chunk = 0; chunk < kRowBytes / 16; chunk += 2) {
      uint32_t words[4];
      LoadWeights(chunk, words);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint2 x = Read<uint2>(token + 32 * (chunk + i) + Lane() % 4 * 8);
        const uint32_t low = words[2 * i];
        const uint32_t high = words[2 * i + 1];
        Mma(unscaled[i], {pair(low, 0), pair(high, 0), pair(low, 1), pair(high, 1)}, x.x, x.y);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = fmaf(unscaled[0][i] + unscaled[1][i], ScalesOfRow<float>(i / 2), sums[i]);
  }

  __device__ __forceinline__ void MultiplyNibbles(uint32_t token, float (&sums)[4]) const requires(kBits == 4) {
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
        const uint4 x = Read<uint4>(token + 64 * (chunk + i) + Lane() % 4 * 16);
        Mma(shrunk[0], {pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)}, x.x, x.y);
        Mma(shrunk[1], {pair(0, 2), pair(1, 2), pair(0, 3), pair(1, 3)}, x.z, x.w);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = fmaf(shrunk[0][i] + shrunk[1][i], kLargestScale, sums[i]);
  }
};

using PlainBuffer = SpanBuffer<Encoding::kBf16>;

// Divides by multiplying. Exact while the product of dividend and divisor is under 2^31.
struct Divisor {
  explicit Divisor(int value) : value(value), inverse((1U << 31) / value + 1) {}
  __device__ int Quotient(int dividend) const { return __umulhi(2 * dividend, inverse); }

  int value;
  uint32_t inverse;
};

// The sizes of a product in its SpanBuffer's terms.
struct SpanLayout {
  template <typename Buffer>
  SpanLayout(Buffer, const Product& p)
      : spans(Buffer::SpansOf(p.in)),
        token_chunks(spans.value * Buffer::kInputs / 8),
        token_pitch(Buffer::TokenPitch(p.in)),
        row_bytes(static_cast<int>(WeightRowBytes(p))) {}

  Divisor spans;         // Of a weight row.
  Divisor token_chunks;  // Of 8 inputs, in whole spans.
  int token_pitch;
  int row_bytes;
};

// Span `index` of the 8 weight rows from `low` on and the 8 from `high` on, which are counted over all experts. The
// first `rows` of the 16 exist.
template <typename Buffer>
__device__ __forceinline__ Span SpanOf(const Product& p, const SpanLayout& layout, unsigned low, unsigned high,
                                       int rows, unsigned index) {
  const auto* values = static_cast<const char*>(p.weight);
  if constexpr (Buffer::kTwelveBits) {
    const auto block = [&](unsigned row) {
      return values + uint64_t{row / kTwelveBitRows * layout.spans.value + index} * kTwelveBitBlockBytes;
    };
    return {.low = block(low), .high = block(high), .rows = rows};
  } else {
    const char* codes = values + index * Buffer::kRowBytes;
    const unsigned row = (Lane() % 16 < 8 ? low : high) + Lane() % 8;
    const uint64_t scales = (row >> p.scale_shift) * layout.spans.value + index;
    return {.low = codes + uint64_t{low} * static_cast<unsigned>(layout.row_bytes),
            .high = codes + uint64_t{high} * static_cast<unsigned>(layout.row_bytes),
            .scales = static_cast<const char*>(p.scales) + scales * Buffer::kRowScaleBytes,
            .row_bytes = layout.row_bytes,
            .rows = rows,
            .inputs = p.in - static_cast<int>(index) * Buffer::kInputs};
  }
}

// Calls `visit` with a SpanBuffer of the product's encoding.
template <typename Visit>
auto WithBuffer(const Product& p, Visit visit) {
  using enum Encoding;
  switch (EncodingOf(p)) {
    case kTwelveBits:
      return visit(SpanBuffer<kTwelveBits>{});
    case kFp8:
      return visit(SpanBuffer<kFp8>{});
    case kMxfp4:
      return visit(SpanBuffer<kMxfp4>{});
    case kInt4:
      return visit(SpanBuffer<kInt4>{});
    default:
      return visit(PlainBuffer{});
  }
}

}  // namespace moiety::cuda::MOIETY_TIER
