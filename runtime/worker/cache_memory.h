// A rank's caches and their page tables.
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
  // Sorts the caches into pools, and lists those in `limits`, with one page each.
  CacheMemory(std::vector<CacheSpec> specs, DType activation_dtype, EngineLimits& limits);
  CacheMemory(const CacheMemory&) = delete;
  CacheMemory& operator=(const CacheMemory&) = delete;

  Status AllocateTables(Device& device);
  // Replaces the caches, so it comes before any graph is captured.
  Status Allocate(const std::vector<PoolShape>& pools, Device& device);

  // Of a page of each pool, over all its caches.
  const std::vector<int64_t>& page_bytes() const { return page_bytes_; }
  int64_t bytes() const { return bytes_; }
  std::span<const CacheView> views() const { return views_; }
  View TableOf(int pool) const { return tables_.Cols(columns_[pool].begin, columns_[pool].size); }
  int32_t* tables() const { return tables_.as<int32_t>(); }
  // Within tables().
  int32_t PlaceOf(const PageUpdate& update) const {
    return static_cast<int32_t>(update.slot * tables_.cols + columns_[update.pool].begin + update.index);
  }

 private:
  std::vector<CacheSpec> specs_;
  DType activation_dtype_;
  std::vector<int> pool_of_;  // By cache.
  std::vector<int64_t> page_bytes_;
  Arena table_memory_;
  View tables_;  // A row for each sequence, and the pools' tables side by side.
  std::vector<Range> columns_;
  Arena memory_;
  std::vector<CacheView> views_;
  int64_t bytes_ = 0;
};

}  // namespace moiety
