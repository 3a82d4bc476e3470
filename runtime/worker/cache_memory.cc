#include "runtime/worker/cache_memory.h"

#include <algorithm>
#include <limits>

#include "runtime/engine/pools.h"

namespace moiety {

CacheMemory::CacheMemory(std::vector<CacheSpec> specs, DType activation_dtype, EngineLimits& limits)
    : specs_(std::move(specs)), activation_dtype_(activation_dtype) {
  std::vector<PoolShape> pools = {{kPageSize, 0, 1}};
  for (CacheSpec& spec : specs_) {
    if (spec.state) spec.state->drafts = limits.draft_tokens;
    MOIETY_CHECK(spec.page_tokens() % kPageSize == 0, "a cache has pages of ", spec.page_tokens(), " tokens");
    const bool slides = spec.state || spec.window < limits.max_model_len;
    const PoolShape shape = {spec.page_tokens(), slides ? spec.window : 0, 1, spec.state.has_value()};
    auto pool = std::ranges::find_if(pools, [&shape](const PoolShape& other) {
      return other.page_tokens == shape.page_tokens && other.window == shape.window &&
             other.recurrent == shape.recurrent;
    });
    if (pool == pools.end()) pool = pools.insert(pool, shape);
    pool_of_.push_back(static_cast<int>(pool - pools.begin()));
    page_bytes_.resize(pools.size());
    page_bytes_[pool_of_.back()] += spec.PageBytes(activation_dtype);
  }
  limits.pages = 1;
  limits.more_pools.assign(pools.begin() + 1, pools.end());

  for (const PoolShape& pool : pools) {
    columns_.push_back({columns_.empty() ? 0 : columns_.back().end(), CeilDiv(limits.max_model_len, pool.page_tokens)});
  }
  table_memory_.Plan(tables_, DType::kI32, limits.max_num_seqs, columns_.back().end());
  MOIETY_CHECK(tables_.elements() <= std::numeric_limits<int32_t>::max());
}

Status CacheMemory::AllocateTables(Device& device) { return table_memory_.Allocate(device, MemoryTag::kScratch); }

Status CacheMemory::Allocate(const std::vector<PoolShape>& pools, Device& device) {
  memory_ = {};
  views_.resize(specs_.size());
  bytes_ = 0;
  for (size_t cache = 0; cache < specs_.size(); ++cache) {
    const CacheSpec& spec = specs_[cache];
    CacheView& view = views_[cache];
    view.page_table = TableOf(pool_of_[cache]);
    view.drafts = spec.state ? spec.state->drafts : 0;
    memory_.Plan(view.entries, spec.dtype.value_or(activation_dtype_),
                 int64_t{pools[pool_of_[cache]].pages} * spec.entries_per_page, spec.EntryWidth(activation_dtype_));
    bytes_ += view.entries.bytes();
  }
  return memory_.Allocate(device, MemoryTag::kKvCache);
}

}  // namespace moiety
