// The token embedding and the language-model head. The ranks of a tensor-parallel group divide both by token id.
#pragma once

#include "runtime/layers/builder.h"
#include "runtime/layers/step.h"

namespace moiety {

class SplitProduct;

class Vocabulary {
 public:
  explicit Vocabulary(Builder& builder);

  // This rank's tokens.
  Range shard() const { return topology_.ShareUnevenly(vocab_); }

  void Embed(const Step& step, View out) const;

  // How many F32 values of `workspace` Logits needs for each row.
  int64_t workspace_per_row() const { return share_stride_; }
  // Returns F32 [rows, shard().size], within the dense `workspace`. `adapters` holds the adapter slot of each row of
  // `hidden`. If `split` is given, it may compute the logits instead, in its own memory.
  View Logits(const Step& step, View hidden, View adapters, View workspace, const SplitProduct* split) const;

 private:
  Topology topology_;
  int vocab_;
  int64_t share_stride_;  // The largest shard, padded so that rows stay aligned.
  float embedding_scale_;
  float logit_scale_;
  const Storage* embedding_ = nullptr;
  const Storage* head_ = nullptr;
  const LoraTarget* embedding_target_ = nullptr;
  const LoraTarget* head_target_ = nullptr;
};

}  // namespace moiety
