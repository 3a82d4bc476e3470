// One rank's part in a push of an adapter, from the declared tensors to a version that the AdapterStore keeps.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <future>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "runtime/adapters/store.h"
#include "runtime/sync/commands.h"

namespace moiety {

using TensorList = std::shared_ptr<const std::vector<TensorSpec>>;

// The tensor lists of the last few adapter pushes. A trainer sends the same tens of thousands of names at every step,
// and can name an earlier push instead (`same_tensors_as`). Any thread may call.
class RecentTensorLists {
 public:
  StatusOr<TensorList> Find(const std::string& push_id) const;
  void Remember(const std::string& push_id, TensorList list);

 private:
  mutable std::mutex mutex_;
  std::deque<std::pair<std::string, TensorList>> lists_;
};

// Calls come one at a time, from any thread.
class AdapterStage {
 public:
  // `earlier_list` is null unless the push named an earlier one. With `refuse_early`, Declare waits for the match.
  AdapterStage(AdapterStore& store, std::string config, TensorList earlier_list, bool refuse_early);

  // The tensors come either all in one `last` order, or in any number of orders that are not `last`. In the first case
  // the adapter is matched to the model on another thread while its bytes arrive.
  StatusOr<DeclareReply> Declare(DeclareOrder order);
  // All tensors declared so far.
  std::span<const TensorSpec> specs() const { return whole_list_ ? *whole_list_ : piecemeal_specs_; }
  bool declared_at_once() const { return whole_list_ != nullptr; }
  // The list if this push declared it at once and did not take it from an earlier push; otherwise null.
  TensorList new_list() const { return list_is_earlier_ ? nullptr : whole_list_; }

  // Gives the tensors their bytes, which lie in `memory`, and checks them.
  StatusOr<StageReply> Stage(const HostLayout& layout, const std::shared_ptr<const std::byte>& memory);
  StatusOr<std::vector<uint8_t>> CompareCopies() const { return store_.CompareCopies(*adapter_); }
  StatusOr<AdapterSummary> Keep(const KeepOrder& order);

 private:
  AdapterStore& store_;
  std::string config_;
  TensorList whole_list_;
  bool list_is_earlier_;
  bool refuse_early_;
  std::vector<TensorSpec> piecemeal_specs_;
  std::shared_future<StatusOr<std::shared_ptr<Adapter>>> match_;  // Of `whole_list_`.
  std::shared_ptr<Adapter> adapter_;                              // From Stage until Keep.
};

}  // namespace moiety
