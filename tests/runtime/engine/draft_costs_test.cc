#include "runtime/engine/draft_costs.h"

#include <gtest/gtest.h>

#include "tests/runtime/engine/dice.h"

namespace moiety {
namespace {

// A device on which a draft's row costs `price` of an ordinary one, and which idles for `idle` of a step whenever the
// scheduler waits. Each sequence has one guess, whose probability is uniform between 0 and `best`.
struct Workload {
  int sequences = 64;
  double price = 0;
  double idle = 0;
  double best = 1;
};

// Tokens a second over those without drafts, as the scheduler would run it.
double Speedup(DraftCosts& costs, const Workload& work) {
  constexpr int kSteps = 3000;
  Dice dice(1);
  double tokens = 0;
  double seconds = 0;
  for (int step = 0; step < kSteps; ++step) {
    const bool waits = costs.pays();
    const bool drafting = waits && !costs.needs_plain_step();
    int drafts = 0;
    double accepted = 0;
    for (int i = 0; i < work.sequences; ++i) {
      const double probability = work.best * dice.Below(1000) / 1000;
      if (probability < costs.threshold()) continue;
      ++drafts;
      accepted += probability;
    }
    costs.Expect(work.sequences, drafts, accepted);
    if (!drafting) drafts = 0;
    const double time = 1 + work.price * drafts / work.sequences;
    const double period = time + (waits ? work.idle : 0);
    const double noise = 0.99 + dice.Below(21) / 1000.0;
    costs.Measure({work.sequences, drafts, false, time * noise, period * noise});
    tokens += 1 + (drafting ? accepted / work.sequences : 0);
    seconds += period;
  }
  return tokens / seconds;
}

// The same with the best fixed threshold, or with no drafts if that is better.
double BestSpeedup(const Workload& work) {
  double best = 1;
  for (int percent = 0; percent < 100; ++percent) {
    const double share = percent / 100.0;
    const double accepted = share * work.best * (1 - share / 2);
    best = std::max(best, (1 + accepted) / (1 + work.price * share + work.idle));
  }
  return best;
}

TEST(DraftCostsTest, DraftsGainNearlyWhatTheBestThresholdWouldAndNeverCostMuch) {
  for (const int sequences : {1, 64}) {
    for (const double price : {0.02, 0.2, 0.5, 1.0}) {
      for (const double idle : {0.02, 0.5}) {
        for (const double best : {0.0, 0.4, 1.0}) {
          const Workload work = {sequences, price, idle, best};
          DraftCosts costs;
          const double speedup = Speedup(costs, work);
          EXPECT_GT(speedup, std::max(0.98, 0.95 * BestSpeedup(work)))
              << sequences << " sequences, price " << price << ", idle " << idle << ", best " << best;
        }
      }
    }
  }
}

TEST(DraftCostsTest, DraftingResumesWhenRowsGetCheap) {
  DraftCosts costs;
  EXPECT_LT(Speedup(costs, {.price = 1}), 1);
  EXPECT_GT(Speedup(costs, {.price = 0.05}), 1.3);
}

}  // namespace
}  // namespace moiety
