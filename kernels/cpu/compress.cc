// Backend::RotateHeads and Backend::Compress on the CPU, with a task for each row. kernels/compress_args.h has the
// formulas.
#include <algorithm>
#include <cmath>

#include "kernels/compress_args.h"
#include "kernels/cpu/ops.h"
#include "kernels/cpu/simd.h"

namespace moiety::cpu {
namespace {

// Applies RoPE to the last rope.table.cols of the `width` channels of `x`, pairing adjacent channels.
void RotateEnd(const Rope& rope, int position, bool backwards, float* x, int64_t width) {
  const int64_t pairs = rope.table.cols / 2;
  const float* cosines = RowOf(rope.table, position);
  x += width - 2 * pairs;
  for (int64_t i = 0; i < pairs; ++i, x += 2) {
    const float sine = backwards ? -cosines[pairs + i] : cosines[pairs + i];
    const float first = x[0];
    x[0] = first * cosines[i] - x[1] * sine;
    x[1] = x[1] * cosines[i] + first * sine;
  }
}

// Writes the softmax-weighted mean of the block of tokens that ends at `position`. The first pass finds each channel's
// largest logit, and the second takes the sums.
void PoolBlock(const CompressArgs& args, int sequence, int position, float* entry) {
  thread_local Scratch memory;
  const int64_t width = args.pooled.entries.cols;
  const int ratio = args.pooled.tokens_per_entry;
  const auto for_each_token = [&](const auto& visit) {
    for (int token = std::max(0, position + 1 - args.pooled_tokens()); token <= position; ++token) {
      const int64_t half = args.overlaps() && token > position - ratio ? width : 0;
      const float* a = RowOf(args.recent.entries, args.recent.RowOf(sequence, token)) + half;
      const float* z = a + args.position_bias.cols;
      const float* bias = RowOf(args.position_bias, token % ratio) + half;
      for (int64_t c = 0; c < width; ++c) visit(c, a[c], z[c] + bias[c]);
    }
  };
  const View work = memory.Matrix(2, width);
  float* tops = RowOf(work, 0);
  float* totals = RowOf(work, 1);
  std::fill_n(tops, width, -INFINITY);
  std::fill_n(totals, width, 0.0F);
  std::fill_n(entry, width, 0.0F);
  for_each_token([&](int64_t c, float /*a*/, float z) { tops[c] = std::max(tops[c], z); });
  for_each_token([&](int64_t c, float a, float z) {
    const float share = std::exp(z - tops[c]);
    totals[c] += share;
    entry[c] += share * a;
  });
  for (int64_t c = 0; c < width; ++c) entry[c] /= totals[c];
}

}  // namespace

void RotateHeads(Context& context, const AttentionBatch& batch, const RotateHeadsArgs& args) {
  const int dim = args.head_dim;
  const std::vector<float> weight = args.weight ? Widened(args.weight) : std::vector<float>(dim, 1);
  context.threads.ForRows(args.x, [&](int64_t r) {
    if (batch.sequences[r] < 0) return;
    float* heads = RowOf(args.x, r);
    if (args.cache.entries) {
      heads = RowOf(args.cache.entries, args.cache.RowOf(batch.sequences[r], batch.positions[r]));
      std::copy_n(RowOf(args.x, r), dim, heads);
    }
    for (float* head = heads; head < heads + args.x.cols; head += dim) {
      if (args.eps > 0) Normalize(head, SumOfSquares(head, dim) / static_cast<float>(dim), args.eps, weight, head);
      RotateEnd(args.rope, batch.positions[r], args.backwards, head, dim);
    }
  });
}

void Compress(Context& context, const AttentionBatch& batch, const CompressArgs& args) {
  context.threads.ForRows(args.x, [&](int64_t r) {
    if (batch.sequences[r] < 0) return;
    const int row = args.recent.RowOf(batch.sequences[r], batch.positions[r]);
    std::copy_n(RowOf(args.x, r), args.x.cols, RowOf(args.recent.entries, row));
  });
  const std::vector<float> weight = Widened(args.weight);
  const int64_t width = args.pooled.entries.cols;
  const int ratio = args.pooled.tokens_per_entry;
  context.threads.For(args.x.rows, 32 * args.x.cols, [&](int64_t r) {
    const int position = batch.positions[r];
    if (batch.sequences[r] < 0 || (position + 1) % ratio != 0) return;
    float* entry = RowOf(args.pooled.entries, args.pooled.RowOf(batch.sequences[r], position / ratio));
    PoolBlock(args, batch.sequences[r], position, entry);
    Normalize(entry, SumOfSquares(entry, width) / static_cast<float>(width), args.eps, weight, entry);
    RotateEnd(args.rope, position + 1 - ratio, false, entry, width);
  });
}

}  // namespace moiety::cpu
