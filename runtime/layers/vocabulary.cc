#include "runtime/layers/vocabulary.h"

#include <algorithm>

#include "parallel/split_product.h"

namespace moiety {
namespace {

constexpr int kRowAlignment = 8;

}  // namespace

Vocabulary::Vocabulary(Builder& builder)
    : topology_(builder.topology()),
      vocab_(builder.config().vocab),
      share_stride_(RoundUp(CeilDiv(vocab_, topology_.tp_size), kRowAlignment)),
      embedding_scale_(builder.config().embedding_scale),
      logit_scale_(builder.config().logit_scale) {
  const int hidden = builder.config().hidden;
  const bool tied = builder.config().tied_embeddings;
  const DecoderNames& names = builder.config().names;
  ParameterTable& table = builder.table();
  const Range mine = shard();
  // Shards may differ in size. If the last one would be empty, Share records the error.
  if (CeilDiv(vocab_, topology_.tp_size) * (topology_.tp_size - 1) >= vocab_) builder.Share(vocab_, 1, "vocab_size");

  embedding_ = &table.AddStorage(builder.dtype(), mine.size, hidden);
  Parameter parameter{.name = names.embedding + ".weight",
                      .shape = {vocab_, hidden},
                      .rows = mine,
                      .cols = {0, hidden},
                      .primary = topology_.dp_rank() == 0,
                      .storage = embedding_,
                      .purpose = tied ? Purpose::kProjection : Purpose::kEmbedding};
  const int embedding = table.Add(parameter);
  if (tied) {
    head_ = embedding_;
    table.AddSpelling(embedding, names.head + ".weight", /*tied=*/true);
  } else {
    head_ = &table.AddStorage({.weight = embedding_->weight, .compressible = true});
    parameter.name = names.head + ".weight";
    parameter.storage = head_;
    parameter.purpose = Purpose::kProjection;
    table.Add(std::move(parameter));
  }
  embedding_target_ = &table.AddLoraTarget(
      {.base = {ShardAxis::kEmbedding, {ColsPart(names.embedding, hidden, vocab_, mine)}}, .replaceable = true});
  head_target_ = &table.AddLoraTarget(
      {.base = {ShardAxis::kOutputs, {RowsPart(names.head, vocab_, hidden, mine)}}, .replaceable = true});
}

void Vocabulary::Embed(const Step& step, View out) const {
  step.backend->Embed({.tokens = step.tokens.as<int32_t>(),
                       .table = embedding_->weight,
                       .first_token = static_cast<int32_t>(shard().begin),
                       .scale = embedding_scale_,
                       .lora = LoraFor(*embedding_target_, step, step.adapters),
                       .out = out});
  step.group->Sum(out);
}

View Vocabulary::Logits(const Step& step, View hidden, View adapters, View workspace, const SplitProduct* split) const {
  const Weight& head = head_->weight;
  const LoraArgs lora = LoraFor(*head_target_, step, adapters);
  View logits = workspace.Shaped(hidden.rows, share_stride_).Cols(0, head.out());
  if (split != nullptr && !lora && hidden.rows <= split->max_rows()) {
    const auto multiply = [&](View x, Range tokens, View out) {
      const int64_t count = std::min(tokens.size, head.out() - tokens.begin);
      if (count > 0)
        step.backend->Linear({.x = x, .weight = head.Rows(tokens.begin, count), .out = out.Cols(0, count)});
    };
    logits = split->Run(hidden, multiply).Cols(0, head.out());
  } else {
    step.backend->Linear({.x = hidden, .weight = head, .lora = lora, .out = logits});
  }
  if (logit_scale_ != 1) step.backend->Scale(logit_scale_, logits);
  return logits;
}

}  // namespace moiety
