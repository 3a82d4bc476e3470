#include "runtime/layers/indexer.h"

#include <algorithm>

namespace moiety {
namespace {

constexpr float kIndexKeyEps = 1e-6F;

Linear IndexerLinear(Builder& builder, const SparseConfig& sparse, MatrixShard matrix, bool never_packed = false) {
  return AttentionLinear(
      builder,
      {.weight = {.parts = {std::move(matrix)}}, .never_packed = never_packed, .trainer_may_lack = !sparse.selects});
}

}  // namespace

int DeclareSelection(Builder& builder, const IndexerConfig& config) {
  return builder.DeclareRowBuffer({"selection", DType::kI32, std::min(config.top_k, builder.config().max_positions)});
}

Indexer::Indexer(Builder& builder, const std::string& module, const MlaConfig& attention, const SparseConfig& sparse)
    : config_(sparse.indexer),
      queries_(IndexerLinear(
          builder, sparse,
          WholePart(module + ".wq_b", int64_t{config_.heads} * config_.head_dim, attention.query_latent_dim))),
      key_(IndexerLinear(builder, sparse, WholePart(module + ".wk", config_.head_dim, builder.config().hidden))),
      head_weights_(IndexerLinear(builder, sparse,
                                  WholePart(module + ".weights_proj", config_.heads, builder.config().hidden),
                                  /*never_packed=*/true)),
      norm_weight_(&builder.DeclareNorm(module + ".k_norm", config_.head_dim)),
      norm_bias_(&builder.DeclareFloatVector(module + ".k_norm.bias", config_.head_dim)),
      rope_(builder.DeclareRope(attention.rope)),
      cache_(sparse.selects ? builder.DeclareCache({.width = config_.head_dim}) : -1) {}

// The reference model also multiplies all scores by a positive constant. That changes no selection, so it is left out.
SelectArgs Indexer::Prepare(const Step& step, Scratch& scratch, View x, View query_latent, View selection) const {
  const PagedEntries keys = {step.caches[cache_].entries, step.caches[cache_].page_table};
  const View weights = scratch.Take(x.rows, config_.heads, DType::kF32);
  head_weights_.Forward(step, x, weights);
  const View key = key_.Forward(step, scratch, x);
  const View queries = queries_.Forward(step, scratch, query_latent);
  step.backend->AppendIndexKeys(step.attention, {.keys = key,
                                                 .queries = queries,
                                                 .norm_weight = norm_weight_->weight.values,
                                                 .norm_bias = norm_bias_->weight.values,
                                                 .eps = kIndexKeyEps,
                                                 .rope = {step.buffers->rope(rope_).table, config_.pairing},
                                                 .cache = keys});
  return {.queries = queries, .weights = weights, .keys = keys, .selection = selection};
}

}  // namespace moiety
