// The parallel layout of a job, and one rank's place in it.
//
// The ranks form dp_size data-parallel groups, each with its own requests and KV cache. The tp_size ranks of one such
// group shard each weight among them (tensor parallelism). Rank r is member r % tp_size of data-parallel group r /
// tp_size.
#pragma once

#include <cstdint>
#include <string>

#include "core/status.h"
#include "core/view.h"

namespace moiety {

struct Topology {
  int rank = 0;
  int tp_size = 1;
  int dp_size = 1;
  // If true, whole experts are spread over all ranks of the job. Otherwise each data-parallel group has every expert,
  // sharded like any other weight.
  bool expert_parallel = false;

  // Checks the sizes against the number of ranks. A size of 0 is derived from the other one; if both are 0, all ranks
  // are tensor-parallel.
  static StatusOr<Topology> Make(int rank, int ranks, int tp_size, int dp_size, bool expert_parallel);

  int ranks() const { return tp_size * dp_size; }
  int tp_rank() const { return rank % tp_size; }
  int dp_rank() const { return rank / tp_size; }
  int ep_size() const { return expert_parallel ? ranks() : 1; }
  int ep_rank() const { return expert_parallel ? rank : 0; }

  // This rank's shard of a dimension of length `size`. If tp_size does not divide it, the error calls it `what`.
  StatusOr<Range> Share(int64_t size, const std::string& what) const;
  // Like Share, for KV heads: if there are fewer heads than ranks, neighbouring ranks hold the same head.
  StatusOr<Range> ShareOrRepeat(int64_t heads, const std::string& what) const;
  // Like Share, for any size: shards have ceil(size / tp_size) elements, and the last ones are short or empty.
  Range ShareUnevenly(int64_t size) const;
};

}  // namespace moiety
