// Local search on one layer: each step takes load off the busiest rank, with the best gain per expert sent.
#pragma once

#include <limits>
#include <span>
#include <vector>

#include "eplb/layer_problem.h"

namespace moiety {

// A step either swaps two experts or hands a spare replica's slot to another expert. It lowers the busiest rank and
// raises none to its level, so the search ends. Among such steps it takes the one that most lowers the sum of squares
// of the ranks' loads above `level`. Valid slots (see Repair) stay valid.
class Descent {
 public:
  // `problem` must outlive this.
  Descent(const LayerProblem& problem, Slots slots, double level);

  // False if there is no step to take.
  bool Step();
  // Steps until the peak is at most `goal`, or there is no step.
  void Run(double goal);

  const Slots& slots() const { return slots_; }
  int busiest() const { return busiest_; }
  double peak() const { return rank_loads_[busiest_]; }
  int replicas(int expert) const { return starts_[expert + 1] - starts_[expert]; }
  bool Holds(int rank, int expert) const;

 private:
  struct Move {
    double gain = -std::numeric_limits<double>::infinity();  // Per expert sent.
    int slot = -1;
    int other_slot = -1;  // To swap with, or -1 if `slot` goes to `expert`.
    int expert = -1;
  };

  void Recount();
  std::span<const int> Holders(int expert) const {
    return std::span(holders_).subspan(starts_[expert], replicas(expert));
  }
  // By how much the objective falls if `rank` gains `change`.
  double Gain(int rank, double change) const;
  void FindSwap(int rank, Move& best) const;
  void FindHandOver(Move& best);
  bool HandOverHelps(int slot, int expert);

  const LayerProblem* problem_;
  Slots slots_;
  double level_;
  int per_rank_;
  int busiest_ = 0;
  double ceiling_ = 0;  // Just under the peak, so that rounding is never taken for a gain.
  std::vector<double> rank_loads_;
  std::vector<double> slot_loads_;
  std::vector<int> starts_;      // By expert, into holders_.
  std::vector<int> holders_;     // The rank of each replica.
  std::vector<double> changes_;  // By rank; zero between calls.
};

}  // namespace moiety
