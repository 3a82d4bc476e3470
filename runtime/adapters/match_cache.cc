#include "runtime/adapters/match_cache.h"

#include <algorithm>

namespace moiety {
namespace {

bool SameSpec(const HostTensor& a, const HostTensor& b) {
  return a.dtype == b.dtype && a.shape == b.shape && a.name == b.name;
}

// A copy of `like` that points into `tensors`, which are in the same order as its own.
std::shared_ptr<Adapter> Rebind(const Adapter& like, TensorSet tensors) {
  auto adapter = std::make_shared<Adapter>();
  // A field that Adapter gains stops this from compiling.
  auto& [source, targets, copies, warnings] = *adapter;
  source = std::move(tensors);
  targets = like.targets;
  copies = like.copies;
  warnings = like.warnings;

  const auto rebind = [from = like.source.tensors.data(), to = source.tensors.data()](const HostTensor*& tensor) {
    if (tensor != nullptr) tensor = to + (tensor - from);
  };
  const auto rebind_pair = [&rebind](Pair& pair) {
    for (Matrix* matrix : {&pair.a, &pair.b, &pair.bias}) rebind(matrix->tensor);
  };
  for (auto& [parts, replacement] : targets) {
    rebind(replacement);
    for (PartFactors& part : parts) {
      std::ranges::for_each(part.pairs, rebind_pair);
      rebind_pair(part.shared);
    }
  }
  for (BaseCopy& copy : copies) rebind(copy.tensor);
  return adapter;
}

}  // namespace

std::shared_ptr<Adapter> MatchCache::Find(const std::string& config, TensorSet& tensors) const {
  const std::lock_guard lock(mutex_);
  if (!last_ || config != config_ || !std::ranges::equal(tensors.tensors, last_->source.tensors, SameSpec)) {
    return nullptr;
  }
  return Rebind(*last_, std::move(tensors));
}

void MatchCache::Remember(const std::string& config, const Adapter& adapter) {
  TensorSet manifest{.tensors = adapter.source.tensors};
  for (HostTensor& tensor : manifest.tensors) tensor.data = nullptr;
  std::shared_ptr<const Adapter> blank = Rebind(adapter, std::move(manifest));
  const std::lock_guard lock(mutex_);
  config_ = config;
  last_.swap(blank);
}

}  // namespace moiety
