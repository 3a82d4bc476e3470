// Multi-head latent attention. The down-projections and the cache are whole on every rank of the group.
#include <optional>

#include "runtime/layers/attention.h"
#include "runtime/layers/indexer.h"

namespace moiety {
namespace {

class LatentAttention final : public Attention {
 public:
  LatentAttention(Builder& builder, const std::string& module, int layer)
      : config_(builder.config().attention),
        sparse_(builder.config().indexer.top_k > 0),
        cache_width_(config_.latent_dim + builder.config().rope.width()) {
    constexpr LoraStages kStage = LoraStages::kAttention;
    const int hidden = builder.config().hidden;
    const int query_latent = config_.query_latent_dim;
    const Range heads = builder.Share(config_.heads, 1, "num_attention_heads");
    heads_ = static_cast<int>(heads.size);
    const auto by_heads = [&](const std::string& name, int64_t head_width, int64_t in) {
      return RowsPart(module + name, config_.heads * head_width, in,
                      {heads.begin * head_width, heads.size * head_width});
    };

    std::vector<MatrixShard> down;
    if (query_latent > 0) {
      down.push_back(WholePart(module + ".q_a_proj", query_latent, hidden));
      query_norm_ = &builder.DeclareNorm(module + ".q_a_layernorm", query_latent);
    }
    down.push_back(WholePart(module + ".kv_a_proj_with_mqa", cache_width_, hidden));
    down_ = Linear(builder, ShardAxis::kNone, kStage, std::move(down), config_.bias);
    latent_norm_ = &builder.DeclareNorm(module + ".kv_a_layernorm", config_.latent_dim);

    const int query_width = config_.nope_dim + builder.config().rope.width();
    query_ = Linear(builder, ShardAxis::kOutputs, kStage,
                    {query_latent > 0 ? by_heads(".q_b_proj", query_width, query_latent)
                                      : by_heads(".q_proj", query_width, hidden)});
    kv_up_ = Linear(builder, ShardAxis::kLatentUp, kStage,
                    {by_heads(".kv_b_proj", config_.nope_dim + config_.value_dim, config_.latent_dim)});
    const int64_t value = config_.value_dim;
    output_ =
        Linear(builder, ShardAxis::kInputs, kStage,
               {ColsPart(module + ".o_proj", hidden, config_.heads * value, {heads.begin * value, heads.size * value})},
               config_.bias);
    cache_ = builder.DeclareCache({.width = cache_width_});
    if (sparse_) DeclareIndexer(builder, module + ".indexer", layer);
    const ScratchNeed indexing = Indexer::ScratchOf(builder.config().indexer);
    builder.NeedScratch(query_latent + cache_width_ + heads.size * (query_width + value) + indexing.activations,
                        indexing.words);
  }

  void Forward(const Step& step, Scratch scratch, View x, View out) const override {
    const View down = down_.Forward(step, scratch, x);
    const View latent = down.Cols(config_.query_latent_dim, cache_width_);
    Norm(step, latent.Cols(0, config_.latent_dim), *latent_norm_);
    const View query_input =
        query_norm_ != nullptr ? Norm(step, down.Cols(0, config_.query_latent_dim), *query_norm_) : x;
    const View query = query_.Forward(step, scratch, query_input);
    const View heads = scratch.Take(x.rows, output_.weight().in());
    const LatentAttentionArgs args = {.q = query,
                                      .latent = latent,
                                      .heads = heads_,
                                      .nope_dim = config_.nope_dim,
                                      .value_dim = config_.value_dim,
                                      .kv_b = kv_up_.weight(),
                                      .lora = kv_up_.lora(step, step.adapters),
                                      .rope = step.rope,
                                      .scale = config_.scale,
                                      .cache = step.caches[cache_].entries,
                                      .out = heads,
                                      .selection = sparse_ ? step.selection : View{}};
    if (indexer_ && indexer_->selects()) {
      step.backend->SelectAndAttend(step.attention, indexer_->Prepare(step, scratch, x, query_input), args);
    } else {
      step.backend->LatentAttention(step.attention, args);
    }
    output_.Forward(step, heads, out);
    step.group->Sum(out);
  }

 private:
  // A draft head comes after the model's layers, and always has its own.
  void DeclareIndexer(Builder& builder, const std::string& module, int layer) {
    const ModelConfig& model = builder.config();
    const bool drafts = layer >= std::ssize(model.layers);
    if (drafts || model.layers[layer].has_indexer) {
      indexer_.emplace(builder, module, drafts || model.layers[layer].selects);
    } else if (model.indexer.unmarked) {
      builder.table().AddSkipRule({module + ".", "", "the indexers of layers that reuse a selection"});
    }
  }

  View Norm(const Step& step, View values, const Storage& weight) const {
    step.backend->Norm({.x = values, .weight = weight.weight.values, .eps = config_.latent_eps, .out = values});
    return values;
  }

  AttentionConfig config_;
  bool sparse_;
  int64_t cache_width_;
  int cache_ = 0;
  int heads_ = 0;  // On this rank.
  Linear down_;
  Linear query_;
  Linear kv_up_;
  Linear output_;
  std::optional<Indexer> indexer_;
  const Storage* query_norm_ = nullptr;
  const Storage* latent_norm_ = nullptr;
};

}  // namespace

std::unique_ptr<Attention> MakeLatentAttention(Builder& builder, const std::string& module, int layer) {
  return std::make_unique<LatentAttention>(builder, module, layer);
}

}  // namespace moiety
