// The device memory of a rank's KV cache: one buffer for each cache that a layer declared, and the page tables. The
// scheduler's KvCache decides which sequence uses which page.
#pragma once

#include <span>
#include <vector>

#include "kernels/arena.h"
#include "runtime/engine/step_plan.h"
#include "runtime/layers/cache.h"
#include "runtime/options/options.h"

namespace moiety {

class CacheMemory {
 public:
  // Groups the caches into pools by sliding window and page size. It lists the pools in `limits` with one page each,
  // which is enough for the warm-up step.
  CacheMemory(std::vector<CacheSpec> specs, DType activation_dtype, EngineLimits& limits);
  CacheMemory(const CacheMemory&) = delete;
  CacheMemory& operator=(const CacheMemory&) = delete;

  Status AllocateTables(Device& device);
  // Allocates the caches, replacing any earlier ones. Their addresses change, so graphs must be captured afterwards.
  Status Allocate(const std::vector<PoolShape>& pools, Device& device);

  // For each pool, the bytes of one page, summed over the pool's caches.
  const std::vector<int64_t>& page_bytes() const { return page_bytes_; }
  int64_t bytes() const { return bytes_; }
  std::span<const CacheView> views() const { return views_; }
  View TableOf(int pool) const { return tables_.Cols(columns_[pool].begin, columns_[pool].size); }
  int32_t* tables() const { return tables_.as<int32_t>(); }
  // The offset in tables() of the entry that `update` sets.
  int32_t PlaceOf(const PageUpdate& update) const {
    return static_cast<int32_t>(update.sequence_index * tables_.cols + columns_[update.pool].begin + update.index);
  }

 private:
  std::vector<CacheSpec> specs_;
  DType activation_dtype_;
  std::vector<int> pool_of_;  // The pool of each cache.
  std::vector<int64_t> page_bytes_;
  Arena table_memory_;
  View tables_;                 // A row for each sequence index, with the pools' page tables side by side.
  std::vector<Range> columns_;  // Each pool's columns of `tables_`.
  Arena memory_;
  std::vector<CacheView> views_;
  int64_t bytes_ = 0;
};

}  // namespace moiety
