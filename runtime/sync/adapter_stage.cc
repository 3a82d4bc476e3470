#include "runtime/sync/adapter_stage.h"

#include <algorithm>
#include <iterator>

#include "core/text.h"

namespace moiety {
namespace {

constexpr size_t kRememberedLists = 8;

TensorSet WithoutBytes(std::span<const TensorSpec> specs) {
  TensorSet manifest;
  manifest.tensors.reserve(specs.size());
  for (const TensorSpec& spec : specs) manifest.tensors.push_back({spec.name, spec.dtype, spec.shape});
  return manifest;
}

}  // namespace

StatusOr<TensorList> RecentTensorLists::Find(const std::string& push_id) const {
  const std::lock_guard lock(mutex_);
  for (const auto& [id, list] : lists_) {
    if (id == push_id) return list;
  }
  return absl::NotFoundError(absl::StrCat("the tensors of the push ", Quoted(push_id), " are not known; list them"));
}

void RecentTensorLists::Remember(const std::string& push_id, TensorList list) {
  const std::lock_guard lock(mutex_);
  lists_.emplace_back(push_id, std::move(list));
  if (lists_.size() > kRememberedLists) lists_.pop_front();
}

AdapterStage::AdapterStage(AdapterStore& store, std::string config, TensorList earlier_list, bool refuse_early)
    : store_(store),
      config_(std::move(config)),
      whole_list_(std::move(earlier_list)),
      list_is_earlier_(whole_list_ != nullptr),
      refuse_early_(refuse_early) {}

StatusOr<DeclareReply> AdapterStage::Declare(DeclareOrder order) {
  if (match_.valid()) return Invalid("tensors are declared after a BeginPush without more_tensors");
  DeclareReply reply;
  if (!order.last) {
    reply.needs.needed.assign(order.specs.size(), 1);
    std::ranges::move(order.specs, std::back_inserter(piecemeal_specs_));
    return reply;
  }
  if (!list_is_earlier_) whole_list_ = std::make_shared<const std::vector<TensorSpec>>(std::move(order.specs));
  match_ = std::async(std::launch::async, [&store = store_, config = config_, specs = whole_list_] {
    return store.Match(config, WithoutBytes(*specs));
  });
  // A list that no push has used yet is worth refusing before its bytes are sent.
  if (refuse_early_ && !list_is_earlier_) RETURN_IF_ERROR(match_.get().status());
  reply.needs.needed.assign(whole_list_->size(), 1);
  for (const TensorSpec& spec : *whole_list_) reply.adapter_bytes += spec.sent_bytes();
  return reply;
}

StatusOr<StageReply> AdapterStage::Stage(const HostLayout& layout, const std::shared_ptr<const std::byte>& memory) {
  const auto match = std::exchange(match_, {});
  StatusOr<std::shared_ptr<Adapter>> matched =
      match.valid() ? match.get() : store_.Match(config_, WithoutBytes(specs()));
  ASSIGN_OR_RETURN(adapter_, std::move(matched));
  TensorSet& source = adapter_->source;
  MOIETY_CHECK(source.tensors.size() == layout.offsets.size(), "a host and its rank disagree about an adapter");
  source.owners = {memory};
  for (size_t i = 0; i < source.tensors.size(); ++i) source.tensors[i].data = memory.get() + layout.offsets[i];
  if (!layout.finite) RETURN_IF_ERROR(store_.CheckFinite(*adapter_));
  return StageReply{.first_base_copy = adapter_->copies.empty() ? "" : adapter_->copies.front().tensor->name};
}

StatusOr<AdapterSummary> AdapterStage::Keep(const KeepOrder& order) {
  RETURN_IF_ERROR(store_.Keep(order.adapter_id, std::move(adapter_), order.copies_differ));
  return store_.SummaryOf(order.adapter_id);
}

}  // namespace moiety
