// From one placement to the next: who sends what to whom, and in which step.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "eplb/placement.h"

namespace moiety {

// A run of one expert's bytes, on its way from a slot of the old placement to one of the new.
struct MovePiece {
  int32_t from_slot = 0;
  int32_t to_slot = 0;
  int64_t offset = 0;
  int64_t bytes = 0;
};

struct MoveLimits {
  int64_t expert_bytes = 0;
  int64_t step_bytes = 0;  // What a rank may send in one step, and what it may receive.
};

// Hands out the pieces of one layer's move, a step at a time.
class MoveSchedule {
 public:
  // `hosts` names each rank's host. An expert comes from the nearest replica, and among those from the least busy.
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

// The slots that hold another expert.
int64_t CountMoves(std::span<const int32_t> from, std::span<const int32_t> to);
int64_t CountMoves(const Placement& from, const Placement& to);

}  // namespace moiety
