// One buffer of a streaming warp's ring (stream.cuh), for each weight format: how 16 weight rows and up to 8 tokens
// are copied into shared memory for one span of inputs, and how they are multiplied there.
#pragma once

#include "kernels/cuda/gemm/codes.cuh"
#include "kernels/cuda/gemm/hopper.cuh"
#include "kernels/cuda/gemm/skinny.cuh"

namespace moiety::cuda {

// The operands of one span. Each pointer is at the span's first input.
struct Span {
  const char* low;     // Weight rows 0 to 7.
  const char* high;    // Rows 8 to 15.
  const char* scales;  // Those of row Lane() % 16, if the weight is packed.
  const Bf16* x;
  int inputs;  // From here to the end of a row. The rest of the span reads as zeros.
};

// A buffer holds the weight rows, then their scales, then the tokens. The 16-byte chunks of each row are swizzled.
template <WeightFormat kFormat>
struct SpanBuffer {
  static constexpr bool kPlain = kFormat == WeightFormat::kPlain;
  static constexpr bool kFp8 = kFormat == WeightFormat::kFp8;
  static constexpr int kBits = kPlain ? 16 : kFp8 ? 8 : 4;
  static constexpr int kInputs = kBits == 4 ? 2 * kSpan : kSpan;
  static constexpr int kRowBytes = kInputs * kBits / 8;
  static constexpr int kRowScaleBytes = kPlain ? 0 : kFp8 ? sizeof(float) : kInputs / kMxfp4Group;
  static constexpr int kScales = kSkinnyOutputs * kRowBytes;
  static constexpr int kTokens = kScales + (kPlain ? 0 : 128);
  static constexpr int kTokenBytes = kInputs * sizeof(Bf16);
  static_assert(!kFp8 || kInputs == kFp8Group);

  uint32_t address;

  __host__ __device__ static constexpr int Bytes(int tokens) { return kTokens + tokens * kTokenBytes; }
  __host__ __device__ static constexpr int SpansOf(int inputs) { return (inputs + kInputs - 1) / kInputs; }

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
    constexpr int kLanes = kRowBytes / 16;
    const int chunk = Lane() % kLanes;
#pragma unroll
    for (int i = 0; i < kSkinnyOutputs; i += kWarpSize / kLanes) {
      const int row = i + Lane() / kLanes;
      CopyAsync16(WeightChunk(row, chunk), (i < 8 ? span.low : span.high) + row % 8 * (in * kBits >> 3) + 16 * chunk,
                  row < rows && chunk * (128 / kBits) < span.inputs);
    }
    if constexpr (!kPlain) {
      const int bytes = kFp8 ? kRowScaleBytes : min(span.inputs / kMxfp4Group, kRowScaleBytes);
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
    } else if constexpr (kFp8) {
      MultiplyFp8(min(Lane() / 4, tokens - 1), sums);
    } else {
      MultiplyMxfp4(min(Lane() / 4, tokens - 1), sums);
    }
    __syncwarp();
  }

 private:
  template <typename T>
  __device__ static T Read(uint32_t at) {
    return *static_cast<const T*>(__cvta_shared_to_generic(at));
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

  // In both packed formats a lane gets neighbouring inputs, which is not the order in which Mma takes them. The token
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

  __device__ __forceinline__ void MultiplyMxfp4(int token, float (&sums)[4]) const {
    const uint2 scales[2] = {ScalesOfRow<uint2>(0), ScalesOfRow<uint2>(1)};
    float shrunk[2][4] = {};
#pragma unroll
    for (int chunk = 0; chunk < kRowBytes / 16; chunk += 2) {  // A chunk is the inputs of one scale.
      uint32_t words[4];
      LoadWeights(chunk, words);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto pair = [&](int half, int nibble) {
          const uint32_t factors = Mxfp4Factors(chunk < 4 ? scales[half].x : scales[half].y, chunk / 2 % 2);
          return Mxfp4Pair(words[2 * i + half], nibble, Repeated(factors, i));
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

using PlainBuffer = SpanBuffer<WeightFormat::kPlain>;

// A weight matrix with rows of `in` inputs, in the layout that Weight describes, from which spans are taken.
template <WeightFormat kFormat>
struct StreamedRows {
  using Buffer = SpanBuffer<kFormat>;
  const void* values;
  int in;
  const void* scales = nullptr;
  int scale_shift = 0;  // log2 of Weight::scale_rows.

  // Span `index` of the 8 rows from `low` on, the 8 from `high` on, and the tokens `x`.
  __device__ Span At(int64_t low, int64_t high, const Bf16* x, int index) const {
    const char* codes = static_cast<const char*>(values) + index * Buffer::kRowBytes;
    const int row_bytes = in * Buffer::kBits >> 3;
    Span span = {codes + low * row_bytes, codes + high * row_bytes, nullptr, x + index * Buffer::kInputs,
                 in - index * Buffer::kInputs};
    if constexpr (!Buffer::kPlain) {
      const int64_t row = (Lane() % 16 < 8 ? low : high) + Lane() % 8;
      span.scales = static_cast<const char*>(scales) +
                    ((row >> scale_shift) * Buffer::SpansOf(in) + index) * Buffer::kRowScaleBytes;
    }
    return span;
  }
};

}  // namespace moiety::cuda
