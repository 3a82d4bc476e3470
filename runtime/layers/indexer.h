// The indexer of sparse latent attention, which selects the cached tokens that each token attends to. Every rank holds
// all of it, so all ranks of a tensor-parallel group select the same tokens.
#pragma once

#include <string>

#include "runtime/layers/linear.h"

namespace moiety {

// Declares the I32 row buffer that holds each row's selected entries. A later layer may reuse an earlier one's.
int DeclareSelection(Builder& builder, const IndexerConfig& config);

class Indexer {
 public:
  // In a layer that does not select, it only declares its weights, so that they load.
  Indexer(Builder& builder, const std::string& module, const MlaConfig& attention, const SparseConfig& sparse);

  bool selects() const { return cache_ >= 0; }
  // Caches the keys of the step's tokens, and returns the arguments with which the back end fills `selection`. Call it
  // only if the indexer selects. The arguments point into `scratch`.
  SelectArgs Prepare(const Step& step, Scratch& scratch, View x, View query_latent, View selection) const;

  static ScratchNeed ScratchPerRow(const IndexerConfig& config) {
    return {int64_t{config.heads + 1} * config.head_dim, config.heads};
  }

 private:
  IndexerConfig config_;
  Linear queries_;
  Linear key_;
  Linear head_weights_;
  const Storage* norm_weight_;
  const Storage* norm_bias_;
  int rope_;   // The attention's table, which the indexer applies with its own pairing of channels.
  int cache_;  // -1 if the indexer does not select.
};

}  // namespace moiety
