#include "runtime/engine/slot_broker.h"

namespace moiety {

void SlotBroker::BeginStep() {
  refused_.clear();
  favoured_ = std::exchange(next_favoured_, 0);
}

bool SlotBroker::Obtain(Sequence& sequence) {
  Job& job = *sequence.job;
  if (!job.adapter || sequence.adapter_slot) return true;
  const uint64_t id = job.adapter->version().id;
  if (favoured_ != 0 && id != favoured_ && !job.started) return false;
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
  const bool impatient = claim->state == SlotClaim::State::kNoFreeSlot && ++job.steps_without_slot > kSlotPatience;
  // The favour lasts through the load, or two adapters could evict each other for ever.
  if (id == favoured_ || (impatient && next_favoured_ == 0)) next_favoured_ = id;
  return false;
}

}  // namespace moiety
