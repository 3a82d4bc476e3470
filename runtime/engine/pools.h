// What the scheduler and the ranks both derive from the shapes of the page pools.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "kernels/attention_args.h"
#include "runtime/options/options.h"

namespace moiety {

// The first pool exists even if no cache uses it, since its pages count tokens and keep their routes.
inline std::vector<PoolShape> PoolsOf(const EngineLimits& limits) {
  std::vector<PoolShape> pools = {{kPageSize, 0, limits.pages}};
  pools.insert(pools.end(), limits.more_pools.begin(), limits.more_pools.end());
  return pools;
}

// A cached prefix ends at a multiple of this many tokens, where a page of every pool ends.
inline int CutTokens(const EngineLimits& limits) {
  int tokens = kPageSize;
  for (const PoolShape& pool : limits.more_pools) tokens = std::lcm(tokens, pool.page_tokens);
  return tokens;
}

// How far past its last cut a decoding sequence may need pages. Drafts count three times: those that the step in
// flight may accept, those to verify, and those to propose.
inline int TokensPastCut(const EngineLimits& limits) {
  return CutTokens(limits) + std::max(1, 3 * limits.draft_tokens);
}

// The most pages that a sequence needs in order to go on.
inline int64_t PagesToDecode(const PoolShape& pool, const EngineLimits& limits) {
  const int64_t all = CeilDiv(limits.max_model_len, pool.page_tokens);
  if (pool.window == 0) return all;
  return std::min(all, CeilDiv(pool.window - 1, pool.page_tokens) + CeilDiv(TokensPastCut(limits), pool.page_tokens));
}

// The most pages that `sequences` use in one step.
inline int64_t PagesInStep(const PoolShape& pool, const EngineLimits& limits, int64_t sequences) {
  return std::min(sequences * CeilDiv(limits.max_model_len, pool.page_tokens),
                  sequences * PagesToDecode(pool, limits) + CeilDiv(limits.max_num_batched_tokens, pool.page_tokens));
}

}  // namespace moiety
