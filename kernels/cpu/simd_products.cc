// The CPU's matrix kernels. They read F32 or BF16 weights in the checkpoint's own row-major layout, and work on tiles
// of a few input rows times a few outputs, whose sums stay in registers.
//
// Multiply keeps a vector of partial sums for each output, and adds its lanes in a fixed tree. So a row gets the same
// bits whether it is alone or in a large batch.
#include <algorithm>

#include "kernels/cpu/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd_products.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define MOIETY_UNROLL _Pragma("GCC unroll 32")

HWY_BEFORE_NAMESPACE();
namespace moiety::cpu::HWY_NAMESPACE {
namespace {

// Without AVX-512 there are only 16 vector registers, so a tile has half the rows.
constexpr int kRows = kLanes == 16 ? kTileRows : kTileRows / 2;
constexpr int kCols = kTileCols;

// How many weights one vector load holds. A load of BF16 weights widens to two F32 vectors: a shift gives the even
// elements, and a mask the odd ones.
template <typename T>
constexpr int64_t kStep = kLanes * sizeof(float) / sizeof(T);

// Loads kStep<T> weights as F32. For BF16, `half` 0 gives the even elements and 1 the odd ones; PackRow puts the inputs
// in the same order.
template <typename T>
HWY_INLINE Vec Widen(const T* weights, int half) {
  const Vec loaded = hn::LoadU(kFloats, reinterpret_cast<const float*>(weights));
  if constexpr (sizeof(T) == sizeof(float)) return loaded;
  const hn::RebindToUnsigned<Floats> words;
  const auto bits = hn::BitCast(words, loaded);
  return hn::BitCast(kFloats, half == 0 ? hn::ShiftLeft<16>(bits) : hn::And(bits, hn::Set(words, 0xffff0000U)));
}

// Multiplies kStep<T> columns of kHeight input rows, from x_at on, by those of kCols weight rows, from w_at on, and
// adds the products to sums[r * kCols + c], lane by lane.
template <int kHeight, typename T>
HWY_INLINE void AddStep(const float* const* x, int64_t x_at, const T* const* w, int64_t w_at, Vec* sums) {
  MOIETY_UNROLL
  for (int half = 0; half < kStep<T> / kLanes; ++half) {
    Vec weights[kCols];
    MOIETY_UNROLL
    for (int c = 0; c < kCols; ++c) weights[c] = Widen(w[c] + w_at, half);
    MOIETY_UNROLL
    for (int r = 0; r < kHeight; ++r) {
      const Vec input = hn::LoadU(kFloats, x[r] + x_at + half * kLanes);
      MOIETY_UNROLL
      for (int c = 0; c < kCols; ++c) sums[r * kCols + c] = hn::MulAdd(input, weights[c], sums[r * kCols + c]);
    }
  }
}

// totals[i] = the sum of the lanes of sums[i]. Each round of the recursion adds neighbouring lanes, and so merges two
// vectors into one; kLanesEach is how many lanes each total is still spread over. It writes whole vectors to `totals`.
template <int kCount, int kLanesEach = kLanes>
HWY_INLINE void StoreTotals(Vec* sums, float* totals) {
  if constexpr (kLanesEach == 1) {
    MOIETY_UNROLL
    for (int i = 0; i < kCount; ++i) hn::StoreU(sums[i], kFloats, totals + i * kLanes);
  } else {
#if HWY_TARGET != HWY_SCALAR
    MOIETY_UNROLL
    for (int i = 0; i < kCount; i += 2) {
      const Vec high = sums[i + 1 < kCount ? i + 1 : i];
      sums[i / 2] = hn::Add(hn::ConcatEven(kFloats, high, sums[i]), hn::ConcatOdd(kFloats, high, sums[i]));
    }
    StoreTotals<(kCount + 1) / 2, kLanesEach / 2>(sums, totals);
#endif
  }
}

// totals[r * kCols + c] = dot(x[r], w[c]) over `columns`. It also prefetches the next tile's weights, which lie `ahead`
// elements further on.
template <int kHeight, typename T>
HWY_INLINE void DotTile(const float* const* x, const T* const* w, Range columns, int64_t ahead, float* totals) {
  Vec sums[kHeight * kCols];
  MOIETY_UNROLL
  for (Vec& sum : sums) sum = hn::Zero(kFloats);
  const int64_t depth = columns.end();
  int64_t k = columns.begin;
  for (; k + kStep<T> <= depth; k += kStep<T>) {
    MOIETY_UNROLL
    for (int c = 0; c < kCols; ++c) __builtin_prefetch(w[c] + (k + ahead), 0, 2);
    AddStep<kHeight>(x, k, w, k, sums);
  }
  if (k < depth) {
    // The last weights of each row are copied and padded with zeros, so that no load reads past the row's end.
    const hn::CappedTag<T, kStep<T>> tag;
    T padded[kCols][kStep<T>] = {};
    const T* rest[kCols];
    MOIETY_UNROLL
    for (int c = 0; c < kCols; ++c) {
      hn::StoreU(LoadFirst(tag, w[c] + k, depth - k), tag, padded[c]);
      rest[c] = padded[c];
    }
    AddStep<kHeight>(x, k, rest, 0, sums);
  }
  StoreTotals<kHeight * kCols>(sums, totals);
}

// Writes the first `cols` totals of one row of a tile to `out`, or adds them to it if `accumulate`.
HWY_INLINE void PutTotals(const float* totals, int64_t cols, bool accumulate, float* out) {
  const hn::CappedTag<float, kCols> tag;
  if (cols == kCols && hn::MaxLanes(tag) == kCols) {
    const auto values = hn::LoadU(tag, totals);
    hn::StoreU(accumulate ? hn::Add(values, hn::LoadU(tag, out)) : values, tag, out);
  } else {
    for (int64_t c = 0; c < cols; ++c) out[c] = accumulate ? totals[c] + out[c] : totals[c];
  }
}

// Multiplies up to kHeight rows of `x` by all the weights. The rows stay in the L1 cache while the weights stream past.
template <int kHeight, typename T>
HWY_NOINLINE void MultiplyRows(const float* const* x, int64_t rows, const View& weight, Range columns, bool accumulate,
                               float* out, int64_t out_stride) {
  if constexpr (kHeight > 1) {
    if (rows < kHeight) return MultiplyRows<kHeight - 1, T>(x, rows, weight, columns, accumulate, out, out_stride);
  }
  for (int64_t j = 0; j < weight.rows; j += kCols) {
    const int64_t cols = std::min<int64_t>(kCols, weight.rows - j);
    // A tile that reaches past the last weight row repeats its first one there, and PutTotals drops those results.
    const T* w[kCols];
    MOIETY_UNROLL
    for (int c = 0; c < kCols; ++c) w[c] = weight.as<T>() + (j + (c < cols ? c : 0)) * weight.stride;
    float totals[RoundUp(kHeight * kCols, kLanes)];
    DotTile<kHeight>(x, w, columns, kCols * weight.stride, totals);
    MOIETY_UNROLL
    for (int r = 0; r < kHeight; ++r) PutTotals(totals + r * kCols, cols, accumulate, out + r * out_stride + j);
  }
}

// out += a b for the tile of kHeight rows and kWidth vectors that starts at (row, col). Only the first `last` lanes of
// each vector are used, which is fewer than kLanes only at the right edge of `out`, where kWidth is 1.
template <int kHeight, int kWidth, typename T>
HWY_INLINE void AddProductTile(const View& a, const View& b, const View& out, int64_t row, int64_t col, int64_t last) {
  float* to = out.as<float>() + row * out.stride + col;
  const float* factors = a.as<float>() + row * a.stride;
  Vec sums[kHeight * kWidth];
  MOIETY_UNROLL
  for (int i = 0; i < kHeight * kWidth; ++i)
    sums[i] = LoadFloats(to + i / kWidth * out.stride + i % kWidth * kLanes, last);
  for (int64_t k = 0; k < b.rows; ++k) {
    MOIETY_UNROLL
    for (int c = 0; c < kWidth; ++c) {
      const Vec values = LoadFloats(b.as<T>() + k * b.stride + col + c * kLanes, last);
      MOIETY_UNROLL
      for (int r = 0; r < kHeight; ++r) {
        sums[r * kWidth + c] = hn::MulAdd(hn::Set(kFloats, factors[r * a.stride + k]), values, sums[r * kWidth + c]);
      }
    }
  }
  MOIETY_UNROLL
  for (int i = 0; i < kHeight * kWidth; ++i)
    StoreFloats(sums[i], last, to + i / kWidth * out.stride + i % kWidth * kLanes);
}

// out += a b for the rows from `row` on, in tiles of kHeight rows. Rows that are left over get tiles of half the
// height.
template <int kHeight, typename T>
HWY_NOINLINE void AddProductFrom(int64_t row, const View& a, const View& b, const View& out) {
  constexpr int kWidth = 4;
  for (; row + kHeight <= out.rows; row += kHeight) {
    int64_t col = 0;
    for (; col + kWidth * kLanes <= b.cols; col += kWidth * kLanes) {
      AddProductTile<kHeight, kWidth, T>(a, b, out, row, col, kLanes);
    }
    for (; col < b.cols; col += kLanes)
      AddProductTile<kHeight, 1, T>(a, b, out, row, col, std::min(kLanes, b.cols - col));
  }
  if constexpr (kHeight > 1) AddProductFrom<kHeight / 2, T>(row, a, b, out);
}

}  // namespace

void PackRow(const float* x, int64_t cols, DType weights, float* packed) {
  std::copy_n(x, cols, packed);
  std::fill(packed + cols, packed + PackedSize(cols), 0.0F);
#if HWY_TARGET != HWY_SCALAR
  for (int64_t k = 0; weights == DType::kBF16 && k < cols; k += 2 * kLanes) {
    const Vec low = hn::LoadU(kFloats, packed + k);
    const Vec high = hn::LoadU(kFloats, packed + k + kLanes);
    hn::StoreU(hn::ConcatEven(kFloats, high, low), kFloats, packed + k);
    hn::StoreU(hn::ConcatOdd(kFloats, high, low), kFloats, packed + k + kLanes);
  }
#else
  static_cast<void>(weights);
#endif
}

void Multiply(std::span<const float* const> packed_rows, const View& weight, bool accumulate, const View& out) {
  const auto multiply = weight.dtype == DType::kBF16 ? MultiplyRows<kRows, uint16_t> : MultiplyRows<kRows, float>;
  const int64_t depth = PassDepth(weight.cols);
  for (int64_t k = 0; k == 0 || k < weight.cols; k += depth) {
    const Range columns = {k, std::min(depth, weight.cols - k)};
    // The rows are shared equally among the tiles, since a short last tile would be limited by loading the weights.
    int64_t row = 0;
    for (int64_t tiles = CeilDiv(std::ssize(packed_rows), kRows); tiles > 0; --tiles) {
      const int64_t rows = CeilDiv(std::ssize(packed_rows) - row, tiles);
      multiply(&packed_rows[row], rows, weight, columns, accumulate || k > 0, out.as<float>() + row * out.stride,
               out.stride);
      row += rows;
    }
  }
}

void AddProduct(const View& a, const View& b, const View& out) {
  constexpr int kHeight = kLanes == 16 ? 4 : 2;
  (b.dtype == DType::kBF16 ? AddProductFrom<kHeight, uint16_t> : AddProductFrom<kHeight, float>)(0, a, b, out);
}

}  // namespace moiety::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moiety::cpu {

HWY_EXPORT(PackRow);
HWY_EXPORT(Multiply);
HWY_EXPORT(AddProduct);

void PackRow(const float* x, int64_t cols, DType weights, float* packed) {
  HWY_DYNAMIC_DISPATCH(PackRow)(x, cols, weights, packed);
}

void Multiply(std::span<const float* const> packed_rows, const View& weight, bool accumulate, const View& out) {
  HWY_DYNAMIC_DISPATCH(Multiply)(packed_rows, weight, accumulate, out);
}

void AddProduct(const View& a, const View& b, const View& out) { HWY_DYNAMIC_DISPATCH(AddProduct)(a, b, out); }

}  // namespace moiety::cpu
#endif
