// The host memory in which the bytes of one push arrive. A host's first rank makes it, and all its ranks map it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "runtime/sync/commands.h"
#include "runtime/sync/inbox.h"
#include "runtime/sync/staging_pool.h"

namespace moiety {

// One rank's view of that memory. Any thread may use the inbox; the other calls come one at a time.
class HostStaging {
 public:
  HostStaging(StagingPool& pool, const PushTarget& target, bool first_rank_of_host);

  // Null except on a host's first rank.
  const std::shared_ptr<Inbox>& inbox() const { return inbox_; }

  // For a host's first rank. Makes room for those of `specs` that the host needs, or refuses if the host is short of
  // memory. `promised_bytes` is what the open pushes have reserved and not yet filled.
  StatusOr<HostLayout> Reserve(std::span<const TensorSpec> specs, const ReserveOrder& order, bool whole_adapter,
                               int64_t promised_bytes);
  // Maps a sealed batch for reading.
  StatusOr<std::shared_ptr<const std::byte>> Map(const HostLayout& layout);
  // The memory now belongs to an adapter that the rank keeps. A later push may reuse it once that adapter is gone.
  void HandToAdapter();

 private:
  StagingPool& pool_;
  bool base_;
  bool unshared_;
  std::shared_ptr<Inbox> inbox_;
  std::shared_ptr<Segment> segment_;  // Set if the bytes arrive in reusable memory.
};

}  // namespace moiety
