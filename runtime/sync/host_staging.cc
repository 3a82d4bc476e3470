#include "runtime/sync/host_staging.h"

#include <utility>

#include "core/host_memory.h"

namespace moiety {

HostStaging::HostStaging(StagingPool& pool, const PushTarget& target, bool first_rank_of_host)
    : pool_(pool),
      base_(target.base),
      unshared_(target.unshared),
      inbox_(first_rank_of_host ? std::make_shared<Inbox>() : nullptr) {}

StatusOr<HostLayout> HostStaging::Reserve(std::span<const TensorSpec> specs, const ReserveOrder& order,
                                          bool whole_adapter, int64_t promised_bytes) {
  const bool reusable = whole_adapter && unshared_;
  if (reusable) segment_ = pool_.TakeSpare(Inbox::RoomFor(specs));
  if (segment_) return inbox_->Reserve(specs, order.needed, segment_);

  int64_t bytes = promised_bytes + order.host_bytes;
  for (size_t i = 0; i < specs.size(); ++i) bytes += order.needed[i] != 0 ? specs[i].sent_bytes() : 0;
  RETURN_IF_ERROR(
      RequireHostBytes(bytes, "staging", base_ ? "push in place, or a part at a time" : "unload some adapters"));
  if (reusable) {
    ASSIGN_OR_RETURN(segment_, pool_.Create(Inbox::RoomFor(specs)));
  }
  return inbox_->Reserve(specs, order.needed, segment_);
}

StatusOr<std::shared_ptr<const std::byte>> HostStaging::Map(const HostLayout& layout) {
  if (!layout.segment) return MapSharedFile(layout.file);
  ASSIGN_OR_RETURN(segment_, pool_.Open(layout.file));
  return std::shared_ptr<const std::byte>(segment_, segment_->data());
}

void HostStaging::HandToAdapter() {
  if (segment_) std::exchange(segment_, nullptr)->SetWarm();
}

}  // namespace moiety
