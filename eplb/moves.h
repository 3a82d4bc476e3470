// Schedules the transfers that take a layer from one placement to the next: which rank sends which bytes to which, in
// which engine step.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "eplb/placement.h"

namespace moiety {

// A range of one expert's bytes, to be copied from an expert slot of the old placement to one of the new placement.
struct MovePiece {
  int32_t from_slot = 0;
  int32_t to_slot = 0;
  int64_t offset = 0;
  int64_t bytes = 0;
};

struct MoveLimits {
  int64_t expert_bytes = 0;
  int64_t step_bytes = 0;  // The most that a rank may send in one step, and also the most that it may receive.
};

// Splits one layer's move into pieces, and hands out as many in each step as MoveLimits allows.
class MoveSchedule {
 public:
  // `from` and `to` are the layer in the two placements, and `hosts` identifies each rank's host. An expert is copied
  // from its nearest replica (same rank, then same host), and among those from the rank with the fewest experts to
  // send.
  MoveSchedule(std::span<const int32_t> from, std::span<const int32_t> to, std::span<const int> hosts,
               MoveLimits limits);

  bool done() const { return left_.empty(); }
  std::vector<MovePiece> NextStep();

 private:
  int ranks_;
  int per_rank_;
  int64_t step_bytes_;
  std::vector<MovePiece> left_;
};

// The number of expert slots whose expert differs between the two placements.
int64_t CountMoves(std::span<const int32_t> from, std::span<const int32_t> to);
int64_t CountMoves(const Placement& from, const Placement& to);

}  // namespace moiety
