#include "eplb/packing.h"

#include <algorithm>
#include <queue>
#include <tuple>

#include "core/status.h"

namespace moiety {
namespace {

struct Replica {
  int expert = 0;
  int node = 0;
};

std::span<int32_t> SlotsOf(const LayerProblem& problem, Slots& slots, int rank) {
  return std::span(slots).subspan(rank * problem.slots_per_rank(), problem.slots_per_rank());
}

bool Holds(std::span<const int32_t> slots, int expert) { return std::ranges::find(slots, expert) != slots.end(); }

std::vector<int> CountReplicas(const LayerProblem& problem, const Slots& slots) {
  std::vector<int> replicas(problem.experts());
  for (const int32_t expert : slots) {
    if (expert != kVacant) ++replicas[expert];
  }
  return replicas;
}

// If any replica is away from its home node, vacates every expert slot except one at home for each expert that has a
// home. Every node then has room for the experts that it lacks.
void VacateStrays(const LayerProblem& problem, Slots& slots) {
  const auto at_home = [&](int slot) {
    return slots[slot] == kVacant || problem.Allows(slots[slot], slot / problem.slots_per_rank());
  };
  bool strays = false;
  for (int slot = 0; slot < problem.slots; ++slot) strays |= !at_home(slot);
  if (!strays) return;
  std::vector<bool> kept(problem.experts());
  for (int slot = 0; slot < problem.slots; ++slot) {
    const int expert = slots[slot];
    if (expert == kVacant) continue;
    if (!at_home(slot) || kept[expert] || problem.home(expert) == kAnyNode) {
      slots[slot] = kVacant;
    } else {
      kept[expert] = true;
    }
  }
}

// Decides which experts get new replicas in the vacant expert slots, and on which nodes. Adds them to the counts in
// `replicas`.
std::vector<Replica> ChooseReplicas(const LayerProblem& problem, const Slots& slots, std::vector<int>& replicas) {
  const int per_node = problem.slots / problem.nodes;
  std::vector<int> room(problem.nodes);
  std::vector<std::vector<int>> on_node(problem.nodes, std::vector<int>(problem.experts()));
  for (int slot = 0; slot < problem.slots; ++slot) {
    ++(slots[slot] == kVacant ? room[slot / per_node] : on_node[slot / per_node][slots[slot]]);
  }
  // An expert's priority for the next vacancy. Experts with no replica come first, and among them those with a home
  // node. Experts with enough replicas for every rank that may hold them come last. Otherwise the load per replica
  // decides.
  const auto claim = [&](int expert) {
    const bool tied = problem.home(expert) != kAnyNode;
    const int count = replicas[expert];
    const int urgency = count == 0 ? 1 + tied : -count / (tied ? problem.ranks_per_node() : problem.ranks);
    return std::tuple(urgency, problem.loads[expert] / std::max(count, 1), -count, -expert);
  };
  std::priority_queue<decltype(claim(0))> claims;
  for (int expert = 0; expert < problem.experts(); ++expert) claims.push(claim(expert));

  std::vector<Replica> chosen;
  for (auto left = std::ranges::count(slots, kVacant); left > 0;) {
    MOIETY_CHECK(!claims.empty(), "a node has no expert to hold");
    const int expert = -std::get<3>(claims.top());
    claims.pop();
    int node = -1;
    for (int n = 0; n < problem.nodes; ++n) {
      if (room[n] == 0 || !problem.Allows(expert, n * problem.ranks_per_node())) continue;
      if (node < 0 || on_node[n][expert] < on_node[node][expert]) node = n;
    }
    if (node < 0) continue;
    chosen.push_back({expert, node});
    --left;
    --room[node];
    ++on_node[node][expert];
    ++replicas[expert];
    claims.push(claim(expert));
  }
  return chosen;
}

void FillVacancies(const LayerProblem& problem, Slots& slots) {
  if (!Holds(slots, kVacant)) return;
  std::vector<int> replicas = CountReplicas(problem, slots);
  std::vector<Replica> chosen = ChooseReplicas(problem, slots, replicas);
  std::vector<double> shares(problem.experts());
  for (int expert = 0; expert < problem.experts(); ++expert) shares[expert] = problem.loads[expert] / replicas[expert];
  std::ranges::stable_sort(chosen, [&](Replica a, Replica b) { return shares[a.expert] > shares[b.expert]; });

  std::vector<double> loads(problem.ranks);
  std::vector<int> room(problem.ranks);
  for (int slot = 0; slot < problem.slots; ++slot) {
    const int rank = slot / problem.slots_per_rank();
    if (slots[slot] == kVacant) {
      ++room[rank];
    } else {
      loads[rank] += shares[slots[slot]];
    }
  }
  const int node_ranks = problem.ranks_per_node();
  for (const auto [expert, node] : chosen) {
    int best = -1;
    bool best_repeats = true;
    for (int rank = node * node_ranks; rank < (node + 1) * node_ranks; ++rank) {
      if (room[rank] == 0 || (!best_repeats && loads[rank] >= loads[best])) continue;
      const bool repeats = replicas[expert] > 1 && Holds(SlotsOf(problem, slots, rank), expert);
      if (best >= 0 && repeats) continue;
      best = rank;
      best_repeats = repeats;
    }
    *std::ranges::find(SlotsOf(problem, slots, best), kVacant) = expert;
    loads[best] += shares[expert];
    --room[best];
  }
}

// Where a rank holds an expert twice, replaces the repeat with the expert of the highest load per replica that the rank
// lacks, if there is one.
void ReplaceRepeats(const LayerProblem& problem, Slots& slots) {
  std::vector<int> replicas = CountReplicas(problem, slots);
  std::vector<int> here(problem.experts());
  const auto heat = [&](int expert) { return std::pair(problem.loads[expert] / replicas[expert], -replicas[expert]); };
  for (int rank = 0; rank < problem.ranks; ++rank) {
    const std::span<int32_t> held = SlotsOf(problem, slots, rank);
    for (const int32_t expert : held) ++here[expert];
    for (auto slot = held.rbegin(); slot != held.rend(); ++slot) {
      if (here[*slot] == 1) continue;
      int best = -1;
      for (int expert = 0; expert < problem.experts(); ++expert) {
        if (here[expert] == 0 && problem.Allows(expert, rank) && (best < 0 || heat(expert) > heat(best))) best = expert;
      }
      if (best < 0) break;
      --here[*slot];
      --replicas[*slot];
      *slot = best;
      ++here[best];
      ++replicas[best];
    }
    for (const int32_t expert : held) here[expert] = 0;
  }
}

}  // namespace

Slots Repair(const LayerProblem& problem, Slots slots) {
  VacateStrays(problem, slots);
  FillVacancies(problem, slots);
  ReplaceRepeats(problem, slots);
  return slots;
}

Slots MatchRanks(const LayerProblem& problem, const Slots& plan, const Slots& current) {
  const int per_rank = problem.slots_per_rank();
  std::vector<std::vector<int>> holders(problem.experts());
  for (int slot = 0; slot < problem.slots; ++slot) holders[current[slot]].push_back(slot / per_rank);
  std::vector<std::tuple<int, int, int>> pairs;  // (-experts in common, rank in `plan`, rank in `current`)
  std::vector<int> common;
  for (int planned = 0; planned < problem.ranks; ++planned) {
    common.assign(problem.ranks, 0);
    for (int i = 0; i < per_rank; ++i) {
      for (const int rank : holders[plan[planned * per_rank + i]]) ++common[rank];
    }
    const int first = planned - planned % problem.ranks_per_node();
    for (int rank = first; rank < first + problem.ranks_per_node(); ++rank) {
      if (common[rank] > 0) pairs.emplace_back(-common[rank], planned, rank);
    }
  }
  std::ranges::sort(pairs);

  Slots matched(problem.slots, kVacant);
  std::vector<bool> placed(problem.ranks);
  const auto place = [&](int planned, int rank) {
    std::copy_n(plan.begin() + planned * per_rank, per_rank, matched.begin() + rank * per_rank);
    placed[planned] = true;
  };
  for (const auto& [unused, planned, rank] : pairs) {
    if (!placed[planned] && matched[rank * per_rank] == kVacant) place(planned, rank);
  }
  // Pair up the remaining ranks in order. Each node has equally many left in both placements, so no expert changes
  // node.
  for (int planned = 0, rank = 0; planned < problem.ranks; ++planned) {
    if (placed[planned]) continue;
    while (matched[rank * per_rank] != kVacant) ++rank;
    place(planned, rank);
  }
  return matched;
}

Slots KeepSlots(Slots plan, const Slots& current, int slots_per_rank) {
  for (size_t slot = 0; slot < plan.size(); ++slot) {
    const size_t first = slot - slot % slots_per_rank;
    for (size_t other = first; other < first + slots_per_rank && plan[slot] != current[slot]; ++other) {
      if (plan[other] == current[slot] && plan[other] != current[other]) std::swap(plan[slot], plan[other]);
    }
  }
  return plan;
}

}  // namespace moiety
