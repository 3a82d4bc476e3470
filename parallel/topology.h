// Which ranks share what. Rank r is member r % tp_size of data-parallel group r / tp_size.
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
  bool expert_parallel = false;  // Whole experts over all ranks; otherwise each is cut across its group.

  // A size of 0 means whatever the other leaves; with both 0 every rank is tensor-parallel.
  static StatusOr<Topology> Make(int rank, int ranks, int tp_size, int dp_size, bool expert_parallel);

  int ranks() const { return tp_size * dp_size; }
  int tp_rank() const { return rank % tp_size; }
  int dp_rank() const { return rank / tp_size; }
  int ep_size() const { return expert_parallel ? ranks() : 1; }
  int ep_rank() const { return expert_parallel ? rank : 0; }

  // This rank's equal share of `size`; `what` names it in the error.
  StatusOr<Range> Share(int64_t size, const std::string& what) const;
  // The same for heads, which repeat on neighbouring ranks when there are fewer of them than ranks.
  StatusOr<Range> ShareOrRepeat(int64_t heads, const std::string& what) const;
  // Shares of ceil(size / tp_size); the last ones are short or empty.
  Range ShareUnevenly(int64_t size) const;
};

}  // namespace moiety
