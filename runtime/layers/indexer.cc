#include "runtime/layers/indexer.h"

namespace moiety {
namespace {

constexpr float kIndexKeyEps = 1e-6F;

Linear IndexerLinear(Builder& builder, const std::string& module, int64_t out, int64_t in, bool plain = false) {
  return Linear(builder.DeclareWeight(
      {.target = {.stage = LoraStages::kAttention, .parts = {WholePart(module, out, in)}}, .plain = plain}));
}

}  // namespace

Indexer::Indexer(Builder& builder, const std::string& module, bool selects)
    : config_(builder.config().indexer),
      queries_(IndexerLinear(builder, module + ".wq_b", int64_t{config_.heads} * config_.head_dim,
                             builder.config().attention.query_latent_dim)),
      key_(IndexerLinear(builder, module + ".wk", config_.head_dim, builder.config().hidden)),
      head_weights_(IndexerLinear(builder, module + ".weights_proj", config_.heads, builder.config().hidden, true)),
      norm_weight_(&builder.DeclareNorm(module + ".k_norm", config_.head_dim)),
      norm_bias_(&builder.DeclareFloatVector(module + ".k_norm.bias", config_.head_dim)),
      cache_(selects ? builder.DeclareCache({.width = config_.head_dim}) : -1) {}

// The model also scales every score by one positive factor, which changes no choice.
SelectArgs Indexer::Prepare(const Step& step, Scratch& scratch, View x, View query_latent) const {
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
                                                 .rope = {step.rope.table, config_.pairing},
                                                 .cache = keys});
  return {.queries = queries, .weights = weights, .keys = keys, .selection = step.selection};
}

}  // namespace moiety
