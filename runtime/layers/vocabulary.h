// The embedding and the head, each cut across the tensor-parallel group by vocabulary.
#pragma once

#include "runtime/layers/builder.h"
#include "runtime/layers/step.h"

namespace moiety {

class Vocabulary {
 public:
  explicit Vocabulary(Builder& builder);

  void Embed(const Step& step, View out) const;

  // F32 values that Logits needs for each row.
  int64_t workspace_per_row() const;
  // F32 [rows, vocabulary] within the dense `workspace`, the same on every rank of the group.
  View Logits(const Step& step, View hidden, View adapters, View workspace) const;

 private:
  Topology topology_;
  int vocab_;
  int64_t share_stride_;  // The largest share, padded so that rows stay aligned.
  float embedding_scale_;
  float logit_scale_;
  const Storage* embedding_ = nullptr;
  const Storage* head_ = nullptr;
  const LoraTarget* embedding_target_ = nullptr;
  const LoraTarget* head_target_ = nullptr;
};

}  // namespace moiety
