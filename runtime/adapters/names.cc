#include "runtime/adapters/names.h"

#include "core/text.h"
#include "lora/folder.h"

namespace moiety {
namespace {

// What a name is taken to cost by itself, so that the byte limit bounds the number of copies of one version too.
constexpr int64_t kBytesPerName = 1024;
// A suggestion is sought among this many names on either side of the unknown one, in sorted order.
constexpr int kNeighboursCompared = 128;

}  // namespace

std::optional<NamedVersion> AdapterNames::Find(const std::string& name) const {
  const std::lock_guard lock(mutex_);
  const auto found = names_.find(name);
  return found == names_.end() ? std::nullopt : std::optional(found->second);
}

std::vector<std::pair<std::string, NamedVersion>> AdapterNames::List() const {
  const std::lock_guard lock(mutex_);
  return {names_.begin(), names_.end()};
}

Status AdapterNames::NotFound(const std::string& name) {
  return absl::NotFoundError(
      absl::StrCat("there is no adapter ", Quoted(name), "; name it in --lora-modules, or push it"));
}

Status AdapterNames::CheckKnown(const std::string& name) const {
  std::vector<std::string> neighbours;
  {
    const std::lock_guard lock(mutex_);
    auto next = names_.lower_bound(name);
    if (next != names_.end() && next->first == name) return OkStatus();
    int count = kNeighboursCompared;
    for (int back = 0; back < kNeighboursCompared && next != names_.begin(); ++back, ++count) --next;
    for (; count > 0 && next != names_.end(); --count, ++next) neighbours.push_back(next->first);
  }
  const std::string suggestion = DidYouMean(name, neighbours);
  if (suggestion.empty()) return NotFound(name);
  return absl::NotFoundError(absl::StrCat("there is no adapter ", Quoted(name), suggestion));
}

Status AdapterNames::CheckPush(const std::string& name, int64_t host_bytes) const {
  RETURN_IF_ERROR(CheckAdapterName(name));
  const std::lock_guard lock(mutex_);
  const auto replaced = names_.find(name);
  const bool frees_version = replaced != names_.end() && names_per_id_.at(replaced->second.id) == 1;
  return CheckGrowth(name, host_bytes - (frees_version ? replaced->second.host_bytes : 0));
}

Status AdapterNames::CheckCopy(const std::string& name, const NamedVersion& source) const {
  RETURN_IF_ERROR(CheckAdapterName(name));
  const std::lock_guard lock(mutex_);
  if (names_.contains(name)) {
    return absl::AlreadyExistsError(absl::StrCat("there is an adapter ", Quoted(name), " already; unload it first"));
  }
  return CheckGrowth(name, source.host_bytes);
}

Status AdapterNames::CheckGrowth(const std::string& name, int64_t added_bytes) const {
  if (!names_.contains(name)) {
    if (limits_.names > 0 && std::ssize(names_) >= limits_.names) {
      return absl::ResourceExhaustedError(absl::StrCat("the host cache has its ", limits_.names,
                                                       " adapters, so there is no room for ", Quoted(name),
                                                       "; unload one, or raise --max-cpu-loras"));
    }
    added_bytes += kBytesPerName;
  }
  if (limits_.bytes == 0 || added_bytes <= 0 || host_bytes_ + added_bytes <= limits_.bytes) return OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat(
      "there is no room for the adapter ", Quoted(name), ": it needs ", BytesText(added_bytes),
      " of host memory, and the ", names_.size(), " loaded adapters take ", BytesText(host_bytes_), " of the ",
      BytesText(limits_.bytes), " allowed; unload those that are no longer needed, or raise --max-cpu-lora-bytes"));
}

uint64_t AdapterNames::Set(const std::string& name, const NamedVersion& version) {
  const std::lock_guard lock(mutex_);
  if (++names_per_id_[version.id] == 1) host_bytes_ += version.host_bytes;
  const NamedVersion previous = std::exchange(names_[name], version);
  if (previous.id == 0) {
    host_bytes_ += kBytesPerName;
  } else {
    DropReference(previous);
  }
  return previous.id;
}

uint64_t AdapterNames::Erase(const std::string& name) {
  const std::lock_guard lock(mutex_);
  const auto erased = names_.extract(name);
  if (erased.empty()) return 0;
  host_bytes_ -= kBytesPerName;
  DropReference(erased.mapped());
  return erased.mapped().id;
}

void AdapterNames::DropReference(const NamedVersion& version) {
  if (--names_per_id_.at(version.id) > 0) return;
  names_per_id_.erase(version.id);
  host_bytes_ -= version.host_bytes;
}

}  // namespace moiety
