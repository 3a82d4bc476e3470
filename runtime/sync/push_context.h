// The parts of rank 0 that pushes, and readings of the base weights, act on.
#pragma once

#include <vector>

namespace moiety {

class AdapterRegistry;
class Balancer;
class Engine;
class ParameterTable;

struct PushContext {
  Engine& engine;
  AdapterRegistry& adapters;
  Balancer& balancer;
  const ParameterTable& parameters;
  std::vector<int> host_leaders;  // See World::host_leaders.
};

}  // namespace moiety
