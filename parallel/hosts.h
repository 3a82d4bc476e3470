// Which ranks count as one host when tensors travel: those may use each other's memory, and the token exchange sends a
// token to them only once.
#pragma once

#include "parallel/world.h"

namespace moiety {

// The value of MOIETY_RANKS_PER_HOST, which makes each run of that many ranks a host of its own, or 0 if it is not set.
StatusOr<int> RanksPerHostFromEnvironment();

// Collective. The largest n for which every run of n consecutive ranks, from rank 0 on, lies on one host, or else what
// the environment asks for. Rank r is then member r % n of host r / n.
StatusOr<int> RanksPerHost(World& world);

}  // namespace moiety
