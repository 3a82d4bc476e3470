// Plays all ranks of a sharded vocabulary on one device: each phase runs for every rank in turn, on buffers that they
// share, which stands in for the all-gathers.
#pragma once

#include "kernels/shard_sampling.h"
#include "tests/kernels/fixture.h"

namespace moiety::testing {

class Shards {
 public:
  Shards(Rig& rig, int ranks, int rows, int vocabulary);

  // Like Backend::Sample, with `passes` of the search. Without any, it also leaves out the survey.
  void Sample(const SampleArgs& args, int passes) const;
  void Score(const ScoreArgs& args) const;

 private:
  ShardArgs ArgsOf(int rank, ShardPhase phase, int pass) const;
  View LogitsOf(int rank, const View& logits) const;

  Backend& backend_;
  int ranks_;
  int rows_;
  int vocabulary_;
  Tensor maxima_, histograms_, summed_, searches_, summaries_, alternatives_;
};

}  // namespace moiety::testing
