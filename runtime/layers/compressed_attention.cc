// Attention over a window of tokens and over entries that each stand for a block of earlier ones. One vector is both
// key and value for all heads. Ranks divide the heads by whole output groups; the caches and the indexer are whole on
// each.
#include <algorithm>
#include <optional>

#include "runtime/layers/attention.h"
#include "runtime/layers/compressor.h"

namespace moiety {
namespace {

// Chooses the entries that each row reads, by keys from a compressor of its own.
class EntryIndexer {
 public:
  EntryIndexer(Builder& builder, const std::string& module)
      : config_(builder.config().indexer),
        keys_(builder, module + ".compressor", Compressor::kFineRatio, config_.head_dim),
        query_(builder, ShardAxis::kNone, LoraStages::kAttention,
               {WholePart(module + ".wq_b", int64_t{config_.heads} * config_.head_dim,
                          builder.config().attention.query_latent_dim)}),
        weights_(builder.DeclareWeight(
            {.target = {.stage = LoraStages::kAttention,
                        .parts = {WholePart(module + ".weights_proj", config_.heads, builder.config().hidden)}},
             .plain = true})) {}

  ScratchNeed scratch_per_row() const {
    return {std::max(keys_.scratch_per_row(), query_.weight().out()), config_.heads};
  }

  View Select(const Step& step, Scratch scratch, View x, View query_latent) const {
    const PagedEntries keys = keys_.Forward(step, scratch, x);
    const View weights = scratch.Take(x.rows, config_.heads, DType::kF32);
    weights_.Forward(step, x, weights);
    const View queries = query_.Forward(step, scratch, query_latent);
    step.backend->RotateHeads(step.attention,
                              {.x = queries, .head_dim = config_.head_dim, .rope = step.compressed_rope});
    step.backend->Select(step.attention,
                         {.queries = queries, .weights = weights, .keys = keys, .selection = step.selection});
    return step.selection;
  }

 private:
  IndexerConfig config_;
  Compressor keys_;
  Linear query_;
  Linear weights_;
};

// Each group of heads goes through its own rows of wo_a, and all of them together through wo_b.
class GroupedOutput {
 public:
  GroupedOutput(Builder& builder, const std::string& module, Range groups)
      : groups_(groups.size), rank_(builder.config().attention.output_rank) {
    const AttentionConfig& config = builder.config().attention;
    const int64_t group_width = int64_t{config.heads} / config.output_groups * config.head_dim;
    const int64_t total = config.output_groups * rank_;
    const Range mine = {groups.begin * rank_, groups.size * rank_};
    LoraTarget target{.cut = ShardAxis::kLatentUp,
                      .stage = LoraStages::kAttention,
                      .parts = {RowsPart(module + ".wo_a", total, group_width, mine)}};
    target.groups = static_cast<int>(groups.size);
    by_group_ = Linear(builder.DeclareWeight({.target = std::move(target)}));
    whole_ = Linear(builder, ShardAxis::kInputs, LoraStages::kAttention,
                    {ColsPart(module + ".wo_b", builder.config().hidden, total, mine)});
  }

  int64_t scratch_per_row() const { return groups_ * rank_; }

  // `out` is a partial sum.
  void Forward(const Step& step, Scratch scratch, View heads, View out) const {
    const View narrow = scratch.Take(heads.rows, groups_ * rank_);
    const int64_t width = by_group_.weight().in();
    for (int64_t group = 0; group < groups_; ++group) {
      LoraArgs lora = by_group_.lora(step, step.adapters);
      if (lora) {
        lora.table += group * lora.slots;
        lora.part_begin[1] = static_cast<int32_t>(rank_);
      }
      step.backend->Linear({.x = heads.Cols(group * width, width),
                            .weight = by_group_.weight().Rows(group * rank_, rank_),
                            .lora = lora,
                            .out = narrow.Cols(group * rank_, rank_)});
    }
    whole_.Forward(step, narrow, out);
  }

 private:
  int64_t groups_;  // On this rank.
  int64_t rank_;
  Linear by_group_;
  Linear whole_;
};

class CompressedAttention final : public Attention {
 public:
  CompressedAttention(Builder& builder, const std::string& module, const LayerConfig& layer)
      : config_(builder.config().attention), eps_(builder.config().eps), window_(layer.window) {
    const int hidden = builder.config().hidden;
    const int64_t dim = config_.head_dim;
    const int64_t latent = config_.query_latent_dim;
    const Range groups = builder.Share(config_.output_groups, 1, "o_groups");
    const int64_t group_heads = config_.heads / config_.output_groups;
    const Range heads = {groups.begin * group_heads, groups.size * group_heads};

    LoraTarget down{.stage = LoraStages::kAttention,
                    .parts = {WholePart(module + ".wq_a", latent, hidden), WholePart(module + ".wkv", dim, hidden)}};
    down.fused_modules = {module + ".fused_wqa_wkv"};
    down_ = Linear(builder.DeclareWeight({.target = std::move(down)}));
    query_norm_ = &builder.DeclareNorm(module + ".q_norm", latent);
    key_norm_ = &builder.DeclareNorm(module + ".kv_norm", dim);
    query_ = Linear(builder, ShardAxis::kOutputs, LoraStages::kAttention,
                    {RowsPart(module + ".wq_b", config_.heads * dim, latent, {heads.begin * dim, heads.size * dim})});
    sinks_ = &builder.DeclareFloatVector(module + ".attn_sink", config_.heads, heads);
    cache_ = builder.DeclareCache({.width = dim, .window = window_});
    if (layer.compress_ratio > 0) compressor_.emplace(builder, module + ".compressor", layer.compress_ratio, dim);
    if (layer.compress_ratio == Compressor::kFineRatio) indexer_.emplace(builder, module + ".indexer");
    output_.emplace(builder, module, groups);

    const ScratchNeed index = indexer_ ? indexer_->scratch_per_row() : ScratchNeed{};
    const int64_t passing = std::max({compressor_ ? compressor_->scratch_per_row() : 0, index.activations,
                                      heads.size * dim + output_->scratch_per_row()});
    builder.NeedScratch(latent + dim + passing, index.words);
  }

  void Forward(const Step& step, Scratch scratch, View x, View out) const override {
    Backend& backend = *step.backend;
    const int dim = config_.head_dim;
    const Rope& rope = compressor_ ? step.compressed_rope : step.rope;
    const PagedEntries recent = {step.caches[cache_].entries, step.caches[cache_].page_table};

    const View down = down_.Forward(step, scratch, x);
    const View latent = down.Cols(0, config_.query_latent_dim);
    backend.Norm({.x = latent, .weight = query_norm_->weight.values, .eps = eps_, .out = latent});
    backend.RotateHeads(step.attention, {.x = down.Cols(latent.cols, dim),
                                         .head_dim = dim,
                                         .eps = eps_,
                                         .weight = key_norm_->weight.values,
                                         .rope = rope,
                                         .cache = recent});
    const PagedEntries past = compressor_ ? compressor_->Forward(step, scratch, x) : PagedEntries{};
    const View selection = indexer_ ? indexer_->Select(step, scratch, x, latent) : View{};

    const View heads = query_.Forward(step, scratch, latent);
    backend.RotateHeads(step.attention, {.x = heads, .head_dim = dim, .eps = eps_, .rope = rope});
    backend.GatheredAttention(step.attention, {.queries = heads,
                                               .heads = static_cast<int>(heads.cols / dim),
                                               .scale = config_.scale,
                                               .sinks = sinks_->weight.values,
                                               .window = window_,
                                               .recent = recent,
                                               .past = past,
                                               .selection = selection,
                                               .out = heads});
    // Values carry their keys' rotation, which this makes relative to the query.
    backend.RotateHeads(step.attention, {.x = heads, .head_dim = dim, .rope = rope, .backwards = true});
    output_->Forward(step, scratch, heads, out);
    step.group->Sum(out);
  }

 private:
  AttentionConfig config_;
  float eps_;
  int window_;
  int cache_ = 0;
  Linear down_;
  Linear query_;
  const Storage* query_norm_ = nullptr;
  const Storage* key_norm_ = nullptr;
  const Storage* sinks_ = nullptr;
  std::optional<Compressor> compressor_;
  std::optional<EntryIndexer> indexer_;
  std::optional<GroupedOutput> output_;
};

}  // namespace

std::unique_ptr<Attention> MakeCompressedAttention(Builder& builder, const std::string& module,
                                                   const LayerConfig& layer) {
  return std::make_unique<CompressedAttention>(builder, module, layer);
}

}  // namespace moiety
