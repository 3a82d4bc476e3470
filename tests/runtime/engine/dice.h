// Seeded choices for the engine's property tests.
#pragma once

#include <random>

#include "runtime/engine/pools.h"

namespace moiety {

class Dice {
 public:
  explicit Dice(int seed) : bits_(seed) {}
  int Below(int bound) { return static_cast<int>(bits_() % bound); }
  bool OneIn(int times) { return Below(times) == 0; }

 private:
  std::mt19937 bits_;
};

// Pools with and without windows, from the least that is allowed to plenty.
inline void AddRandomPools(Dice& dice, EngineLimits& limits) {
  for (int i = dice.Below(4); i > 0; --i) {
    const int page_tokens = dice.OneIn(3) ? kPageSize << dice.Below(3) : kPageSize;
    limits.more_pools.push_back({page_tokens, dice.OneIn(5) ? 0 : 1 + dice.Below(dice.OneIn(2) ? 10 : 60)});
  }
  for (PoolShape& pool : limits.more_pools) {
    pool.pages = static_cast<int>(PagesToDecode(pool, limits)) + dice.Below(dice.OneIn(2) ? 4 : 60);
  }
}

// Its pages are as short as the drafts allow, so that small tests pass many.
inline void AddRandomStates(Dice& dice, EngineLimits& limits) {
  const auto tokens = static_cast<int>(RoundUp(9 + 3 * limits.draft_tokens, kPageSize));
  limits.more_pools.push_back({tokens, 2, kLeastStates + dice.Below(dice.OneIn(2) ? 4 : 40), /*recurrent=*/true});
  for (PoolShape& pool : limits.more_pools)
    pool.pages = std::max(pool.pages, static_cast<int>(PagesToDecode(pool, limits)));
}

}  // namespace moiety
