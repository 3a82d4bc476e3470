#include "eplb/groups.h"

#include <algorithm>
#include <numeric>

#include "core/view.h"
#include "eplb/descent.h"
#include "eplb/packing.h"

namespace moiety {
namespace {

// Given the node of each expert group, returns the node of each expert, as LayerProblem::homes. First, any node with no
// expert group takes one from a node that has several.
std::vector<int> HomesOf(const LayerProblem& problem, ExpertGroups groups, std::vector<int> nodes) {
  for (int node = 0; node < problem.nodes; ++node) {
    if (std::ranges::count(nodes, node) > 0) continue;
    *std::ranges::find_if(nodes, [&](int other) { return std::ranges::count(nodes, other) > 1; }) = node;
  }
  std::vector<int> homes(problem.experts(), kAnyNode);
  for (int expert = 0; expert < groups.count * groups.size; ++expert) homes[expert] = nodes[expert / groups.size];
  return homes;
}

}  // namespace

std::vector<int> CurrentHomes(const LayerProblem& problem, ExpertGroups groups, const Slots& slots) {
  std::vector<int> held(groups.count * problem.nodes);  // [expert group][node]: how many of its replicas are there.
  for (int slot = 0; slot < problem.slots; ++slot) {
    const int group = slots[slot] / groups.size;
    if (group < groups.count) ++held[group * problem.nodes + slot / (problem.slots / problem.nodes)];
  }
  // Assigns greedily, going through the (expert group, node) pairs from the most replicas held to the fewest.
  std::vector<int> pairs(held.size());
  std::iota(pairs.begin(), pairs.end(), 0);
  std::ranges::stable_sort(pairs, [&](int a, int b) { return held[a] > held[b]; });

  std::vector<int> nodes(groups.count, kAnyNode);
  std::vector<int64_t> room(problem.nodes, CeilDiv(groups.count, problem.nodes));
  for (const int pair : pairs) {
    const int group = pair / problem.nodes;
    const int node = pair % problem.nodes;
    if (nodes[group] != kAnyNode || room[node] == 0) continue;
    nodes[group] = node;
    --room[node];
  }
  return HomesOf(problem, groups, std::move(nodes));
}

// Balancing expert groups over nodes is the same problem as balancing experts over ranks, so it uses the same search:
// in the problem `outer`, each expert group plays an expert and each node a rank. Made-up expert groups with no load
// fill the places that are left over, so that every node has the same count.
std::vector<int> BalancedHomes(const LayerProblem& problem, ExpertGroups groups) {
  const int per_node = CeilDiv(groups.count, problem.nodes);
  std::vector<double> loads(per_node * problem.nodes);
  for (int expert = 0; expert < groups.count * groups.size; ++expert) {
    loads[expert / groups.size] += problem.loads[expert];
  }
  const LayerProblem outer{.loads = loads, .slots = per_node * problem.nodes, .ranks = problem.nodes};
  Slots start(outer.slots, kVacant);
  for (int group = 0; group < groups.count && !problem.homes.empty(); ++group) {
    *std::find(start.begin() + problem.homes[group * groups.size] * per_node, start.end(), kVacant) = group;
  }
  Descent descent(outer, Repair(outer, std::move(start)), 0);
  descent.Run(0);

  std::vector<int> nodes(groups.count);
  for (int slot = 0; slot < outer.slots; ++slot) {
    if (const int group = descent.slots()[slot]; group < groups.count) nodes[group] = slot / per_node;
  }
  return HomesOf(problem, groups, std::move(nodes));
}

}  // namespace moiety
