// Samples and scores from the logits of one rank. Under tensor parallelism those are one shard of the vocabulary, and
// the ranks exchange a few numbers for each row instead of the logits (see kernels/shard_sampling.h).
#pragma once

#include "kernels/arena.h"
#include "parallel/communicator.h"
#include "runtime/engine/step_plan.h"

namespace moiety {

// What the rows of a step ask for that takes further collectives, or larger ones.
struct SamplingNeeds {
  bool truncation = false;  // Top-k, top-p or min-p.
  int search_passes = 0;    // See FloorSearch.
  int alternatives = 0;

  static SamplingNeeds Of(const GroupPlan& plan);
  // Enough for any step.
  static SamplingNeeds All();
  bool any() const { return truncation || alternatives > 0; }
};

class Sampler {
 public:
  // `shard` is this rank's tokens of the `vocabulary`, which the ranks of `group` divide.
  Sampler(Backend& backend, Communicator& group, Range shard, int vocabulary)
      : backend_(backend), group_(group), shard_(shard), vocabulary_(vocabulary) {}

  void Plan(int64_t most_rows, Arena& arena);

  // Backend::Sample and Backend::Score over the whole vocabulary. Every rank of the group calls, with its own shard of
  // the logits, and gets the same results.
  void Sample(const SampleArgs& args, const SamplingNeeds& needs) const;
  void Score(const ScoreArgs& args) const;

 private:
  ShardArgs ArgsFor(int64_t rows, int64_t alternatives) const;
  void GatherSummaries(const ShardArgs& shard) const;

  Backend& backend_;
  Communicator& group_;
  Range shard_;
  int vocabulary_;
  // The memory behind the pointers of ShardArgs.
  View maxima_;
  View histograms_;
  View searches_;
  View summaries_;
  View alternatives_;
};

}  // namespace moiety
