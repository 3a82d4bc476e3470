// How memory is shared among the page pools.
#pragma once

#include <cstdint>
#include <vector>

#include "runtime/options/options.h"

namespace moiety {

// `page_bytes` has an entry for each of PoolsOf(limits).
int64_t BytesOfPools(const EngineLimits& limits, const std::vector<int64_t>& page_bytes);

// Gives the first pool `pages`, and the others what as many tokens need in them.
void SetPages(int64_t pages, EngineLimits& limits);

// Gives the pools the most tokens that `bytes` allow, up to `most_pages` of the first. There may be too few for one
// sequence of max_model_len, or none.
void FitPages(int64_t bytes, const std::vector<int64_t>& page_bytes, int64_t most_pages, EngineLimits& limits);

}  // namespace moiety
