// Dense causal attention on the CPU. A task takes one tile of rows and some query heads of one KV head. It computes all
// their scores page by page, takes the softmax, and sums the values page by page.
#include "kernels/cpu/attend.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/quantise.h"
#include "kernels/cpu/simd.h"

namespace moiety::cpu {
namespace {

// How many queries (rows times heads) share one pass over the cache.
constexpr int kTileQueries = 4 * kTileRows;

// A page's keys or values as F32. FP8 codes are widened into memory that lasts until this thread's next call.
View AsFloats(const View& entries) {
  if (entries.dtype == DType::kF32) return entries;
  static const auto kFloats = [] {
    std::array<float, 256> floats = {};
    for (int code = 0; code < 256; ++code) floats[code] = E4m3ToFloat(static_cast<uint8_t>(code));
    return floats;
  }();
  thread_local Scratch memory;
  const View floats = memory.Matrix(entries.rows, entries.cols);
  for (int64_t i = 0; i < floats.elements(); ++i) floats.as<float>()[i] = kFloats[entries.as<uint8_t>()[i]];
  return floats;
}

// One task: the query heads `heads`, which all use one KV head, for the rows of a tile. Query q is head q % heads.size
// of row q / heads.size.
class TileAttention {
 public:
  TileAttention(const AttentionBatch& batch, const AttendArgs& args, Range rows, Range heads)
      : args_(args),
        rows_(rows),
        heads_(heads),
        kv_head_(static_cast<int>(heads.begin / (args.heads / args.cache.kv_heads))),
        pages_(RowOf<int32_t>(batch.page_table, batch.sequences[rows.begin])),
        position_(batch.positions[rows.begin]),
        origin_(Visible(0).begin / kPageSize * kPageSize),
        end_(position_ + rows.size) {}

  void Run() const {
    thread_local Scratch score_memory;
    thread_local Scratch sum_memory;
    const int64_t queries = rows_.size * heads_.size;
    const View scores = score_memory.Matrix(queries, RoundUp(end_ - origin_, kPageSize));
    const View sums = sum_memory.Matrix(queries, args_.cache.value_dim);
    Compare(scores);
    std::array<float, kTileQueries> totals = {};
    for (int64_t q = 0; q < queries; ++q) {
      const Range visible = Visible(q / heads_.size);
      float* row = RowOf(scores, q) + (visible.begin - origin_);
      totals[q] = Weigh(args_, heads_.begin + q % heads_.size, row, visible.size);
    }
    SumValues(scores, sums);
    for (int64_t q = 0; q < queries; ++q) {
      ScaleRow(1 / totals[q], sums.cols, RowOf(sums, q));
      std::copy_n(RowOf(sums, q), sums.cols, HeadOf(args_.out, q, sums.cols));
    }
  }

 private:
  // The positions that a row of the tile attends to.
  Range Visible(int64_t row) const {
    const int64_t end = position_ + row + 1;
    const int64_t size = args_.window > 0 ? std::min<int64_t>(args_.window, end) : end;
    return {end - size, size};
  }

  float* HeadOf(const View& view, int64_t query, int64_t dim) const {
    return RowOf(view, rows_.begin - args_.first_row + query / heads_.size) +
           (heads_.begin + query % heads_.size) * dim;
  }

  // scores[q, c] = dot(query q, the key at position origin_ + c).
  void Compare(const View& scores) const {
    thread_local Scratch memory;
    const int dim = args_.cache.key_dim;
    const View packed = memory.Matrix(scores.rows, PackedSize(dim));
    std::array<const float*, kTileQueries> queries = {};
    for (int64_t q = 0; q < scores.rows; ++q) {
      PackRow(HeadOf(args_.queries, q, args_.queries.cols / args_.heads), dim, DType::kF32, RowOf(packed, q));
      queries[q] = RowOf(packed, q);
    }
    for (int64_t start = origin_; start < end_; start += kPageSize) {
      View keys = AsFloats(args_.cache.Keys(pages_[start / kPageSize], kv_head_));
      keys.rows = std::min<int64_t>(kPageSize, end_ - start);
      Multiply(std::span(queries).first(scores.rows), keys, false, scores.Cols(start - origin_, keys.rows));
    }
  }

  // sums = weights V. A page that every row sees whole takes one product; the others are cut for each row.
  void SumValues(const View& weights, const View& sums) const {
    FillZeros(sums);
    for (int64_t start = origin_; start < end_; start += kPageSize) {
      const View values = AsFloats(args_.cache.Values(pages_[start / kPageSize], kv_head_));
      if (start >= Visible(rows_.size - 1).begin && start + kPageSize <= Visible(0).end()) {
        AddProduct(weights.Cols(start - origin_, kPageSize), values, sums);
        continue;
      }
      for (int64_t r = 0; r < rows_.size; ++r) {
        const int64_t begin = std::max(start, Visible(r).begin);
        const int64_t count = std::min(start + kPageSize, Visible(r).end()) - begin;
        if (count <= 0) continue;
        AddProduct(weights.Rows(r * heads_.size, heads_.size).Cols(begin - origin_, count),
                   values.Rows(begin - start, count), sums.Rows(r * heads_.size, heads_.size));
      }
    }
  }

  const AttendArgs& args_;
  Range rows_;
  Range heads_;
  int kv_head_;
  const int32_t* pages_;
  int64_t position_;  // Of the first row.
  int64_t origin_;    // The start of the first page that any row sees.
  int64_t end_;
};

}  // namespace

View PagedCache::Keys(int page, int kv_head) const {
  const int64_t head_size = kPageSize * (shared ? key_dim : key_dim + value_dim);
  return memory.Rows(int64_t{page} * kPageSize, 1).Cols(kv_head * head_size, head_size).Shaped(kPageSize, key_dim);
}

View PagedCache::Values(int page, int kv_head) const {
  const View keys = Keys(page, kv_head);
  return shared ? keys.Cols(0, value_dim) : keys.Rows(kPageSize, 1).Shaped(kPageSize, value_dim);
}

void Rotate(const Rope& rope, int position, const float* x, float* out) {
  const int64_t half = rope.table.cols / 2;
  const float* cosines = RowOf(rope.table, position);
  const float* sines = cosines + half;
  const int64_t step = rope.pairing == RopePairing::kAdjacent ? 2 : 1;
  const int64_t partner = rope.pairing == RopePairing::kAdjacent ? 1 : half;
  for (int64_t i = 0; i < half; ++i) {
    const float a = x[i * step];
    const float b = x[i * step + partner];
    out[i * step] = a * cosines[i] - b * sines[i];
    out[i * step + partner] = b * cosines[i] + a * sines[i];
  }
}

float Weigh(const AttendArgs& args, int64_t head, float* scores, int64_t count) {
  const float top = Largest(scores, count);
  const float sum = Exponentials(scores, count, top, args.scale, scores);
  return args.sinks ? sum + std::exp(args.sinks.as<float>()[head] - top * args.scale) : sum;
}

int PageOf(const AttentionBatch& batch, int64_t row) {
  return RowOf<int32_t>(batch.page_table, batch.sequences[row])[batch.positions[row] / kPageSize];
}

std::vector<Range> TilesOf(const AttentionBatch& batch, int heads_per_kv_head) {
  const int height = std::max(1, kTileQueries / heads_per_kv_head);
  std::vector<Range> tiles;
  tiles.reserve(batch.decode_rows);
  for (int r = 0; r < batch.decode_rows; ++r) tiles.push_back({r, 1});
  for (const PrefillSpan& span : batch.spans) {
    for (int r = 0; r < span.rows; r += height) tiles.push_back({span.first_row + r, std::min(height, span.rows - r)});
  }
  return tiles;
}

void Attend(const Threads& threads, const AttentionBatch& batch, std::span<const Range> tiles, const AttendArgs& args) {
  if (tiles.empty()) return;
  const PagedCache& cache = args.cache;
  const int group = args.heads / cache.kv_heads;
  std::vector<Range> head_runs;
  for (int first = 0; first < args.heads; first += group) {
    for (int h = 0; h < group; h += kTileQueries) head_runs.push_back({first + h, std::min(kTileQueries, group - h)});
  }
  int64_t pairs = 0;
  for (const Range& tile : tiles) {
    if (batch.sequences[tile.begin] >= 0) pairs += tile.size * (batch.positions[tile.begin] + tile.size);
  }
  const int64_t cost = pairs / std::ssize(tiles) * head_runs[0].size * 2 * (cache.key_dim + cache.value_dim);
  // Tiles vary fastest, so that consecutive tasks tend to read the same keys and values.
  threads.For(std::ssize(tiles) * std::ssize(head_runs), cost, [&](int64_t task) {
    const Range& rows = tiles[task % std::ssize(tiles)];
    const Range& heads = head_runs[task / std::ssize(tiles)];
    if (batch.sequences[rows.begin] >= 0) return TileAttention(batch, args, rows, heads).Run();
    FillZeros(args.out.Rows(rows.begin - args.first_row, 1)
                  .Cols(heads.begin * cache.value_dim, heads.size * cache.value_dim));
  });
}

}  // namespace moiety::cpu
