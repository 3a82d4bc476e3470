#include "runtime/engine/slot_broker.h"

namespace moiety {

void SlotBroker::BeginStep() {
  refused_.clear();
  priority_id_ = std::exchange(next_priority_id_, 0);
}

bool SlotBroker::Obtain(Sequence& sequence) {
  Job& job = *sequence.job;
  if (!job.adapter || sequence.adapter_slot) return true;
  const uint64_t id = job.adapter->version().id;
  if (priority_id_ != 0 && id != priority_id_ && !job.started) return false;
  if (refused_.contains(id)) return false;

  const StatusOr<SlotClaim> claim = job.adapter->directory().ClaimSlot(id);
  if (!claim.ok()) {
    failures_.emplace_back(job.key, claim.status());
    return false;
  }
  if (claim->state == SlotClaim::State::kReady) {
    sequence.adapter_slot = std::make_shared<SlotLease>(job.adapter, claim->slot);
    job.steps_without_slot = 0;
    return true;
  }
  refused_.insert(id);
  const bool starving = claim->state == SlotClaim::State::kNoFreeSlot && ++job.steps_without_slot > kSlotPatience;
  // Priority lasts until the load has ended. Otherwise two adapters could evict each other for ever.
  if (id == priority_id_ || (starving && next_priority_id_ == 0)) next_priority_id_ = id;
  return false;
}

}  // namespace moiety
