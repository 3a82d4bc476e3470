// Divides an adapted matrix product among threads. The base product is cut into tasks of some rows times some output
// columns, sized for the L2 cache. The adapters follow in two rounds of tasks, shrink and expand, with the all-reduce
// of sharded adapters between them.
#include "kernels/cpu/projector.h"

#include <algorithm>
#include <cmath>

#include "core/quantise.h"
#include "core/status.h"
#include "kernels/cpu/simd.h"

namespace moiety::cpu {
namespace {

// Sized so that a task's inputs and weights stay in the L2 cache.
constexpr int64_t kTaskInputBytes = 512 << 10;
constexpr int64_t kTaskWeightBytes = 256 << 10;
constexpr int64_t kAdapterTaskRows = 4 * kTileRows;

// Rows that are multiplied by one matrix.
struct Product {
  Range rows;
  Weight weight;
  int64_t first = 0;  // The matrix's first row in `weight`.
};

// Merges neighbouring segments that use the same base matrix, since the base product ignores their adapters.
std::vector<Product> ProductsOf(std::span<const Segment> segments, const Weight& weight, const LoraArgs& lora) {
  std::vector<Product> products;
  for (const Segment& segment : segments) {
    Product next = {{segment.first}, weight, segment.expert * weight.out()};
    const void* replacement = FactorsOf(lora, segment.slot, weight.count, segment.expert).replacement;
    if (replacement != nullptr) {
      next.weight.values.data = const_cast<void*>(replacement);
      next.first = 0;
    }
    if (products.empty() || products.back().weight.values.data != next.weight.values.data ||
        products.back().first != next.first) {
      products.push_back(next);
    }
    products.back().rows.size += segment.rows;
  }
  return products;
}

// The size of nearly equal pieces that cover `total`: a multiple of `unit`, and not much over `most`.
int64_t PieceSize(int64_t total, int64_t most, int64_t unit) {
  return RoundUp(CeilDiv(total, CeilDiv(total, std::max(most, 4 * unit))), unit);
}

// Rows of `weight` in a form that Multiply takes. Quantised rows are expanded to F32 and given the same element order
// as the packed inputs, in memory that lasts until this thread's next call.
View PlainRows(const Weight& weight, int64_t first, int64_t count) {
  if (!weight.packed()) return weight.values.Rows(first, count);
  thread_local Scratch scratch;
  const View rows = scratch.Matrix(count + 1, PackedSize(weight.in()));
  for (int64_t r = 0; r < count; ++r) {
    DequantiseRow(weight, first + r, RowOf(rows, count));
    PackRow(RowOf(rows, count), weight.in(), weight.float_type(), RowOf(rows, r));
  }
  return rows.Rows(0, count);
}

}  // namespace

void AppendRow(std::vector<Segment>& segments, int expert, int slot) {
  if (segments.empty()) {
    segments.push_back({0, 0, expert, slot});
  } else if (const Segment last = segments.back(); last.expert != expert || last.slot != slot) {
    segments.push_back({last.first + last.rows, 0, expert, slot});
  }
  ++segments.back().rows;
}

std::vector<Segment> SegmentsOf(const LoraArgs& lora, int64_t first_row, int64_t rows) {
  std::vector<Segment> segments;
  for (int64_t r = 0; r < rows; ++r) AppendRow(segments, 0, lora ? lora.row_slots[first_row + r] : -1);
  return segments;
}

const LoraFactors& FactorsOf(const LoraArgs& lora, int slot, int64_t experts, int expert, int part) {
  static constexpr LoraFactors kNone;
  if (!lora || slot < 0) return kNone;
  MOIETY_CHECK(slot < lora.slots, "adapter slot ", slot, " of ", lora.slots);
  const LoraFactors& factors =
      lora.table[(slot * (lora.matrices > 0 ? lora.matrices : experts) + expert) * lora.parts + part];
  MOIETY_CHECK(factors.rank <= lora.max_rank, "adapter rank ", factors.rank, " over ", lora.max_rank);
  return factors;
}

View FactorA(const LoraFactors& factors, DType dtype, int64_t in) {
  return View::Dense(const_cast<void*>(factors.a), dtype, factors.a_rows, in);
}

View FactorB(const LoraFactors& factors, DType dtype) {
  return View::Dense(const_cast<void*>(factors.b), dtype, factors.b_rows, factors.rank);
}

std::vector<const float*> PackRows(const Threads& threads, const View& x, DType weights, Scratch& scratch) {
  const View packed = scratch.Matrix(x.rows, PackedSize(x.cols));
  std::vector<const float*> rows(x.rows);
  threads.ForRows(x, [&](int64_t r) {
    PackRow(RowOf(x, r), x.cols, weights, RowOf(packed, r));
    rows[r] = RowOf(packed, r);
  });
  return rows;
}

void Shrink(const LoraFactors& factors, DType dtype, std::span<const float* const> packed_rows, int64_t in,
            const View& shrunk) {
  const View mine = shrunk.Cols(factors.a_begin, factors.a_rows);
  Multiply(packed_rows, FactorA(factors, dtype, in), false, mine);
  for (int64_t r = 0; r < mine.rows; ++r) ScaleRow(factors.scale, mine.cols, RowOf(mine, r));
}

void Expand(const LoraFactors& factors, DType dtype, const View& shrunk, const View& out) {
  thread_local Scratch packed;
  const View mine = out.Cols(factors.b_begin, factors.b_rows);
  Multiply(PackRows(Threads(1), shrunk.Cols(0, factors.rank), dtype, packed), FactorB(factors, dtype), true, mine);
  for (int64_t r = 0; factors.bias != nullptr && r < mine.rows; ++r)
    AddScaled(factors.bias, 1, mine.cols, RowOf(mine, r));
}

void Projector::Project(std::span<const float* const> packed_rows, std::span<const Segment> segments,
                        const Weight& weight, const LoraArgs& lora, bool fp8_inputs, const View& out) {
  MOIETY_CHECK(!weight.packed() || !lora.replaces, "a packed weight cannot be replaced");
  if (out.rows == 0) return;
  if (fp8_inputs && weight.format() == WeightFormat::kFp8) {
    MultiplyBase(RoundToFp8(packed_rows, weight.in()), segments, weight, lora, out);
  } else {
    MultiplyBase(packed_rows, segments, weight, lora, out);
  }
  if (lora) AddAdapters(packed_rows, segments, weight, lora, out);
}

// Rounds each group of kFp8Group inputs to FP8 and back. This works on packed rows because PackRow only reorders values
// within such a group.
std::vector<const float*> Projector::RoundToFp8(std::span<const float* const> packed_rows, int64_t in) {
  const View rounded = rounded_.Matrix(std::ssize(packed_rows), PackedSize(in));
  std::vector<const float*> rows(rounded.rows);
  threads_.ForRows(rounded, [&](int64_t r) {
    const float* x = packed_rows[r];
    for (int64_t begin = 0; begin < rounded.cols; begin += kFp8Group) {
      const int64_t end = std::min(rounded.cols, begin + kFp8Group);
      float range = kLeastActivationRange;
      for (int64_t c = begin; c < end; ++c) range = std::max(range, std::abs(x[c]));
      const float scale = range / kLargestE4m3;
      for (int64_t c = begin; c < end; ++c) RowOf(rounded, r)[c] = scale * E4m3ToFloat(FloatToE4m3(x[c] / scale));
    }
    rows[r] = RowOf(rounded, r);
  });
  return rows;
}

void Projector::MultiplyBase(std::span<const float* const> packed_rows, std::span<const Segment> segments,
                             const Weight& weight, const LoraArgs& lora, const View& out) const {
  if (out.cols == 0) return;
  const int64_t depth = std::clamp<int64_t>(weight.in(), 1, PassDepth(weight.in()));
  std::vector<Product> pieces;
  for (const auto& [rows, matrix, first] : ProductsOf(segments, weight, lora)) {
    const int64_t height = PieceSize(rows.size, kTaskInputBytes / (depth * SizeOf(DType::kF32)), kTileRows);
    for (int64_t r = rows.begin; r < rows.end(); r += height)
      pieces.push_back({{r, std::min(height, rows.end() - r)}, matrix, first});
  }
  const int64_t element_bytes = SizeOf(weight.packed() ? DType::kF32 : weight.values.dtype);
  const int64_t width = PieceSize(out.cols, kTaskWeightBytes / (depth * element_bytes), kTileCols);
  const int64_t across = CeilDiv(out.cols, width);
  const int64_t cost = CeilDiv(out.rows, std::ssize(pieces)) * width * weight.in();
  threads_.For(std::ssize(pieces) * across, cost, [&](int64_t task) {
    const auto& [rows, matrix, first] = pieces[task / across];
    const int64_t col = task % across * width;
    const int64_t cols = std::min(width, out.cols - col);
    Multiply(packed_rows.subspan(rows.begin, rows.size), PlainRows(matrix, first + col, cols), false,
             out.Rows(rows.begin, rows.size).Cols(col, cols));
  });
}

void Projector::AddAdapters(std::span<const float* const> packed_rows, std::span<const Segment> segments,
                            const Weight& weight, const LoraArgs& lora, const View& out) {
  struct Task {
    const LoraFactors* factors;
    std::span<const float* const> x;
    View shrunk;
    View out;
  };
  const View shrunk = shrunk_.Matrix(out.rows, lora.parts * lora.max_rank);
  FillZeros(shrunk);
  std::vector<Task> tasks;
  int64_t cost = 0;
  for (const Segment& segment : segments) {
    for (int part = 0; part < lora.parts; ++part) {
      const LoraFactors& factors = FactorsOf(lora, segment.slot, weight.count, segment.expert, part);
      if (factors.a_rows == 0 && factors.b_rows == 0) continue;
      const View part_shrunk = shrunk.Cols(part * lora.max_rank, lora.max_rank);
      const View part_out = out.Cols(lora.part_begin[part], out.cols - lora.part_begin[part]);
      for (int64_t r = segment.first, end = r + segment.rows; r < end; r += kAdapterTaskRows) {
        const int64_t rows = std::min(kAdapterTaskRows, end - r);
        tasks.push_back({&factors, packed_rows.subspan(r, rows), part_shrunk.Rows(r, rows), part_out.Rows(r, rows)});
      }
      cost += segment.rows * factors.rank * (weight.in() + factors.b_rows);
    }
  }
  const auto run = [&](absl::FunctionRef<void(const Task&)> stage) {
    threads_.For(std::ssize(tasks), cost / (std::ssize(tasks) + 1), [&](int64_t i) { stage(tasks[i]); });
  };
  const DType dtype = weight.float_type();
  run([&](const Task& task) { Shrink(*task.factors, dtype, task.x, weight.in(), task.shrunk); });
  if (lora.reduce != nullptr) lora.reduce->Sum(shrunk);
  run([&](const Task& task) { Expand(*task.factors, dtype, task.shrunk, task.out); });
}

}  // namespace moiety::cpu
