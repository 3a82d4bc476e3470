// The indexer of sparse latent attention. It is whole on every rank, and all choose the same tokens.
#pragma once

#include <string>

#include "runtime/layers/linear.h"

namespace moiety {

class Indexer {
 public:
  // One that never `selects` only declares its weights.
  Indexer(Builder& builder, const std::string& module, bool selects);

  bool selects() const { return cache_ >= 0; }
  // Caches the step's keys, and returns what will fill step.selection. Only if it selects.
  SelectArgs Prepare(const Step& step, Scratch& scratch, View x, View query_latent) const;

  // For each row.
  static ScratchNeed ScratchOf(const IndexerConfig& config) {
    return {int64_t{config.heads + 1} * config.head_dim, config.heads};
  }

 private:
  IndexerConfig config_;
  Linear queries_;
  Linear key_;
  Linear head_weights_;
  const Storage* norm_weight_;
  const Storage* norm_bias_;
  int cache_;  // -1 if it never selects.
};

}  // namespace moiety
