// Backend::Attention and Backend::LatentAttention on the CPU. This file prepares the queries and appends to the cache,
// and attend.h does the attention itself.
#include <algorithm>

#include "core/quantise.h"
#include "kernels/cpu/attend.h"
#include "kernels/cpu/ops.h"
#include "kernels/cpu/simd.h"

namespace moiety::cpu {
namespace {

// The two products with kv_b, adapters included, in the "absorbed" form of latent attention. It never expands cached
// latents into keys and values. Instead Absorb maps each query into the latent space through the key half of kv_b,
// attention runs there, and Release maps the result out through the value half.
class LatentProjections {
 public:
  LatentProjections(const AttentionBatch& batch, const LatentAttentionArgs& args, Range rows)
      : batch_(batch),
        args_(args),
        rows_(rows),
        dtype_(args.kv_b.float_type()),
        segments_(SegmentsOf(args.lora, rows.begin, rows.size)) {}

  // Writes one head's queries, [rows, latent + rope width]: the absorbed part, then the part with RoPE applied.
  void Absorb(int64_t head, const View& queries) const {
    thread_local Scratch memory;
    const int64_t width = args_.nope_dim + args_.rope.table.cols;
    const View q = args_.q.Rows(rows_.begin, rows_.size).Cols(head * width, args_.nope_dim);
    const View absorbed = queries.Cols(0, args_.kv_b.in());
    FillZeros(absorbed);
    AddProduct(q, WeightRows(KeyRow(head), args_.nope_dim), absorbed);
    for (const Segment& segment : segments_) {
      const LoraFactors& factors = FactorsOf(args_.lora, segment.slot);
      if (factors.b_rows == 0) continue;
      const View shrunk = memory.Matrix(segment.rows, factors.rank);
      FillZeros(shrunk);
      AddProduct(q.Rows(segment.first, segment.rows), FactorB(factors, dtype_).Rows(KeyRow(head), q.cols), shrunk);
      ScaleRow(factors.scale, shrunk.elements(), shrunk.as<float>());
      AddProduct(shrunk.Cols(factors.a_begin, factors.a_rows), FactorA(factors, dtype_, absorbed.cols),
                 absorbed.Rows(segment.first, segment.rows));
    }
    for (int64_t r = 0; r < rows_.size; ++r) {
      if (batch_.sequences[rows_.begin + r] < 0) continue;
      Rotate(args_.rope, batch_.positions[rows_.begin + r], RowOf(q, r) + q.cols, RowOf(queries, r) + absorbed.cols);
    }
  }

  // Writes one head's columns of args.out, from its attention results `latents` [rows, latent].
  void Release(int64_t head, const View& latents) const {
    thread_local Scratch packed_memory;
    thread_local Scratch shrunk_memory;
    const int64_t first = KeyRow(head) + args_.nope_dim;
    const View out = args_.out.Rows(rows_.begin, rows_.size).Cols(head * args_.value_dim, args_.value_dim);
    const View weights = WeightRows(first, out.cols);
    std::vector<const float*> packed = PackRows(Threads(1), latents, weights.dtype, packed_memory);
    Multiply(packed, weights, false, out);
    if (weights.dtype != dtype_ && args_.lora) packed = PackRows(Threads(1), latents, dtype_, packed_memory);
    for (const Segment& segment : segments_) {
      LoraFactors factors = FactorsOf(args_.lora, segment.slot);
      if (factors.b_rows == 0) continue;
      factors.b = FactorB(factors, dtype_).Rows(first, out.cols).data;
      factors.b_rows = args_.value_dim;
      const View shrunk = shrunk_memory.Matrix(segment.rows, factors.rank);
      FillZeros(shrunk);
      Shrink(factors, dtype_, std::span(packed).subspan(segment.first, segment.rows), latents.cols, shrunk);
      Expand(factors, dtype_, shrunk, out.Rows(segment.first, segment.rows));
    }
  }

 private:
  int64_t KeyRow(int64_t head) const { return head * (args_.nope_dim + args_.value_dim); }

  // Rows of kv_b as F32 or BF16. Quantised rows are expanded into memory that lasts until this thread's next call.
  View WeightRows(int64_t first, int64_t count) const {
    if (!args_.kv_b.packed()) return args_.kv_b.values.Rows(first, count);
    thread_local Scratch memory;
    const View rows = memory.Matrix(count, args_.kv_b.in());
    for (int64_t r = 0; r < count; ++r) DequantiseRow(args_.kv_b, first + r, RowOf(rows, r));
    return rows;
  }

  const AttentionBatch& batch_;
  const LatentAttentionArgs& args_;
  Range rows_;
  DType dtype_;
  std::vector<Segment> segments_;
};

void AttendInLatentSpace(Context& context, const AttentionBatch& batch, const LatentAttentionArgs& args,
                         const PagedCache& cache, std::span<const Range> tiles) {
  const Range rows = {tiles.front().begin, tiles.back().end() - tiles.front().begin};
  const View queries = context.scratch[0].Matrix(rows.size, args.heads * cache.key_dim);
  const View latents = context.scratch[1].Matrix(rows.size, args.heads * cache.value_dim);
  const LatentProjections projections(batch, args, rows);
  context.threads.For(args.heads, rows.size * args.nope_dim * cache.value_dim, [&](int64_t head) {
    projections.Absorb(head, queries.Cols(head * cache.key_dim, cache.key_dim));
  });
  const AttendArgs attend = {.cache = cache,
                             .heads = args.heads,
                             .scale = args.scale,
                             .first_row = rows.begin,
                             .queries = queries,
                             .out = latents};
  if (args.selection) {
    AttendWithin(context.threads, batch, ReachOf(batch, args), attend);
  } else {
    Attend(context.threads, batch, tiles, attend);
  }
  context.threads.For(args.heads, rows.size * args.value_dim * cache.value_dim, [&](int64_t head) {
    projections.Release(head, latents.Cols(head * cache.value_dim, cache.value_dim));
  });
}

}  // namespace

void Attention(Context& context, const AttentionBatch& batch, const AttentionArgs& args) {
  const int dim = args.head_dim;
  const PagedCache cache = {.memory = args.cache, .kv_heads = args.kv_heads, .key_dim = dim, .value_dim = dim};
  const std::vector<float> q_norm = args.q_norm ? NormFactors(args.q_norm, args.norm_offset) : std::vector<float>();
  const std::vector<float> k_norm = args.k_norm ? NormFactors(args.k_norm, args.norm_offset) : std::vector<float>();
  context.threads.ForRows(args.qkv, [&](int64_t r) {
    if (batch.sequences[r] < 0) return;
    const int position = batch.positions[r];
    const int page = PageOf(batch, r);
    for (int h = 0; h < args.heads + 2 * args.kv_heads; ++h) {
      float* x = RowOf(args.qkv, r) + args.ColumnOf(h);
      const bool is_value = h >= args.heads + args.kv_heads;
      if (args.q_norm && !is_value) {
        Normalize(x, SumOfSquares(x, dim) / static_cast<float>(dim), args.eps, h < args.heads ? q_norm : k_norm, x);
      }
      for (int i = 0; args.clip > 0 && i < dim; ++i) x[i] = std::clamp(x[i], -args.clip, args.clip);
      if (args.rope.table && !is_value) Rotate(args.rope, position, x, x);
      if (h < args.heads) continue;
      const int kv_head = (h - args.heads) % args.kv_heads;
      const View entries = is_value ? cache.Values(page, kv_head) : cache.Keys(page, kv_head);
      if (entries.dtype == DType::kF32) {
        std::copy_n(x, dim, RowOf(entries, position % kPageSize));
      } else {
        std::transform(x, x + dim, RowOf<uint8_t>(entries, position % kPageSize), FloatToE4m3);
      }
    }
  });
  Attend(context.threads, batch, TilesOf(batch, args.heads / args.kv_heads),
         {.cache = cache,
          .heads = args.heads,
          .scale = args.scale,
          .sinks = args.sinks,
          .window = args.window,
          .queries = args.qkv.Cols(0, args.ColumnOf(args.heads)),
          .out = args.out});
  if (!args.gated) return;
  context.threads.For(args.out.rows, 16 * args.out.cols, [&](int64_t r) {
    for (int h = 0; batch.sequences[r] >= 0 && h < args.heads; ++h) {
      const float* gate = RowOf(args.qkv, r) + args.ColumnOf(h) + dim;
      for (int i = 0; i < dim; ++i) RowOf(args.out, r)[h * dim + i] *= Sigmoid(gate[i]);
    }
  });
}

void LatentAttention(Context& context, const AttentionBatch& batch, const LatentAttentionArgs& args) {
  const int latent_dim = static_cast<int>(args.kv_b.in());
  const PagedCache cache = {args.cache, 1, static_cast<int>(args.latent.cols), latent_dim, /*shared=*/true};
  context.threads.ForRows(args.latent, [&](int64_t r) {
    if (batch.sequences[r] < 0) return;
    float* entry = RowOf(cache.Keys(PageOf(batch, r), 0), batch.positions[r] % kPageSize);
    std::copy_n(RowOf(args.latent, r), latent_dim, entry);
    Rotate(args.rope, batch.positions[r], RowOf(args.latent, r) + latent_dim, entry + latent_dim);
  });
  // Absorbed queries are large, so the tiles are taken in batches, to bound the scratch memory.
  constexpr size_t kTilesAtOnce = 48;
  const std::vector<Range> tiles = TilesOf(batch, args.heads);
  for (size_t first = 0; first < tiles.size(); first += kTilesAtOnce) {
    AttendInLatentSpace(context, batch, args, cache,
                        std::span(tiles).subspan(first, std::min(kTilesAtOnce, tiles.size() - first)));
  }
}

}  // namespace moiety::cpu
