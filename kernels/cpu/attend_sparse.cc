// Sparse attention on the CPU: the indexer's keys, its top-k selection, and attention over the selected entries.
//
// Each row has its own list of entries, so each is a task of its own (one for every 32 heads). A task copies its
// entries into a dense matrix and attends over that.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "kernels/cpu/attend.h"
#include "kernels/cpu/ops.h"
#include "kernels/cpu/simd.h"

namespace moiety::cpu {
namespace {

// One row's heads, each `width` wide, as a matrix.
View HeadsOfRow(const View& view, int64_t row, Range heads, int64_t width) {
  return View::Dense(RowOf(view, row) + heads.begin * width, DType::kF32, heads.size, width);
}

// The indexer's score for each of a row's `visible` entries. NaN becomes -inf, so that the scores can be sorted.
std::vector<float> ScoreEntries(const SelectArgs& args, int64_t row, int sequence, int visible) {
  thread_local Scratch query_memory;
  thread_local Scratch product_memory;
  const PagedEntries& keys = args.keys;
  const int64_t heads = args.weights.cols;
  const std::vector<const float*> queries =
      PackRows(Threads(1), HeadsOfRow(args.queries, row, {0, heads}, keys.entries.cols), DType::kF32, query_memory);
  std::vector<float> scores(visible);
  for (int first = 0; first < visible; first += keys.entries_per_page) {
    const View page = keys.entries.Rows(keys.RowOf(sequence, first), std::min(keys.entries_per_page, visible - first));
    const View products = product_memory.Matrix(heads, page.rows);
    Multiply(queries, page, false, products);
    for (int64_t head = 0; head < heads; ++head) {
      float* dots = RowOf(products, head);
      for (int64_t i = 0; i < page.rows; ++i) dots[i] = std::max(dots[i], 0.0F);
      AddScaled(dots, RowOf(args.weights, row)[head], page.rows, scores.data() + first);
    }
  }
  std::ranges::replace_if(
      scores, [](float score) { return std::isnan(score); }, -std::numeric_limits<float>::infinity());
  return scores;
}

void AttendRow(const AttentionBatch& batch, const Reach& reach, const AttendArgs& args, int64_t row, Range heads) {
  thread_local Scratch entry_memory;
  thread_local Scratch query_memory;
  thread_local Scratch score_memory;
  const int sequence = batch.sequences[row];
  const int position = batch.positions[row];
  const int count = sequence < 0 ? 0 : reach.Count(position);
  const View out = HeadsOfRow(args.out, row - args.first_row, heads, args.cache.value_dim);
  if (count == 0) return FillZeros(out);

  const View entries = entry_memory.Matrix(count, args.cache.key_dim);
  for (int i = 0; i < count; ++i) {
    std::copy_n(reach.Entry<float>(row, sequence, position, i), entries.cols, RowOf(entries, i));
  }
  const View queries = HeadsOfRow(args.queries, row - args.first_row, heads, entries.cols);
  const View weights = score_memory.Matrix(heads.size, count);
  Multiply(PackRows(Threads(1), queries, DType::kF32, query_memory), entries, false, weights);
  for (int64_t head = 0; head < heads.size; ++head) {
    ScaleRow(1 / Weigh(args, heads.begin + head, RowOf(weights, head), count), count, RowOf(weights, head));
  }
  FillZeros(out);
  AddProduct(weights, entries.Cols(0, out.cols), out);
}

}  // namespace

void AttendWithin(const Threads& threads, const AttentionBatch& batch, const Reach& reach, const AttendArgs& args) {
  constexpr int64_t kHeadsAtOnce = 32;
  const int64_t rows = args.queries.rows;
  if (rows == 0) return;
  const int64_t runs = CeilDiv(args.heads, kHeadsAtOnce);
  const int64_t count = 1 + reach.Count(batch.positions[args.first_row + rows - 1]);
  threads.For(rows * runs, 2 * count * args.queries.cols / runs, [&](int64_t task) {
    const int64_t first = task % runs * kHeadsAtOnce;
    AttendRow(batch, reach, args, args.first_row + task / runs, {first, std::min(kHeadsAtOnce, args.heads - first)});
  });
}

void GatheredAttention(Context& context, const AttentionBatch& batch, const GatheredAttentionArgs& args) {
  const int width = static_cast<int>(args.queries.cols / args.heads);
  AttendWithin(context.threads, batch, ReachOf(args),
               {.cache = {.key_dim = width, .value_dim = width},
                .heads = args.heads,
                .scale = args.scale,
                .sinks = args.sinks,
                .queries = args.queries,
                .out = args.out});
}

void AppendIndexKeys(Context& context, const AttentionBatch& batch, const IndexKeysArgs& args) {
  const int64_t dim = args.keys.cols;
  const std::vector<float> weight = Widened(args.norm_weight);
  const std::vector<float> bias = Widened(args.norm_bias);
  context.threads.ForRows(args.queries, [&](int64_t r) {
    if (batch.sequences[r] < 0) return;
    const int position = batch.positions[r];
    const float* key = RowOf(args.keys, r);
    float* entry = RowOf(args.cache.entries, args.cache.RowOf(batch.sequences[r], position));
    const float mean = std::accumulate(key, key + dim, 0.0F) / static_cast<float>(dim);
    std::transform(key, key + dim, entry, [mean](float value) { return value - mean; });
    Normalize(entry, SumOfSquares(entry, dim) / static_cast<float>(dim), args.eps, weight, entry);
    AddScaled(bias.data(), 1, dim, entry);
    Rotate(args.rope, position, entry, entry);
    float* queries = RowOf(args.queries, r);
    for (int64_t at = 0; at < args.queries.cols; at += dim) Rotate(args.rope, position, queries + at, queries + at);
  });
}

void Select(Context& context, const AttentionBatch& batch, const SelectArgs& args) {
  const int64_t top_k = args.selection.cols;
  context.threads.For(args.selection.rows, top_k * args.queries.cols, [&](int64_t r) {
    const int visible = batch.sequences[r] < 0 ? 0 : args.keys.Visible(batch.positions[r]);
    std::vector<int32_t> entries(visible);
    std::iota(entries.begin(), entries.end(), 0);
    if (visible > top_k) {
      const std::vector<float> scores = ScoreEntries(args, r, batch.sequences[r], visible);
      std::nth_element(entries.begin(), entries.begin() + top_k, entries.end(), [&](int32_t a, int32_t b) {
        return scores[a] > scores[b] || (scores[a] == scores[b] && a < b);
      });
      std::sort(entries.begin(), entries.begin() + top_k);
    }
    entries.resize(top_k, -1);
    std::ranges::copy(entries, RowOf<int32_t>(args.selection, r));
  });
}

}  // namespace moiety::cpu
