// RAII holders for what a request takes from the AdapterDirectory: an adapter version, and the adapter slot it is in.
#pragma once

#include <memory>
#include <utility>

#include "runtime/engine/adapter_directory.h"

namespace moiety {

// Owns the result of one Acquire, and calls Release when destroyed.
class AdapterLease {
 public:
  AdapterLease(AdapterDirectory& directory, const AdapterVersion& version) : directory_(directory), version_(version) {}
  AdapterLease(const AdapterLease&) = delete;
  AdapterLease& operator=(const AdapterLease&) = delete;
  ~AdapterLease() { directory_.Release(version_.id); }

  AdapterDirectory& directory() const { return directory_; }
  const AdapterVersion& version() const { return version_; }

 private:
  AdapterDirectory& directory_;
  AdapterVersion version_;
};

// Owns one ready claim from ClaimSlot, and calls ReleaseSlot when destroyed. A running sequence shares it with its
// steps in flight, so the adapter slot is not rewritten while the device may read it.
class SlotLease {
 public:
  SlotLease(std::shared_ptr<AdapterLease> adapter, int slot) : adapter_(std::move(adapter)), slot_(slot) {}
  SlotLease(const SlotLease&) = delete;
  SlotLease& operator=(const SlotLease&) = delete;
  ~SlotLease() { adapter_->directory().ReleaseSlot(adapter_->version().id); }

  const AdapterVersion& version() const { return adapter_->version(); }
  int slot() const { return slot_; }

 private:
  std::shared_ptr<AdapterLease> adapter_;
  int slot_;
};

}  // namespace moiety
