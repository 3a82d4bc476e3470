#include "runtime/batch/content_hash.h"

#include <absl/strings/str_format.h>
#include <xxhash.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <span>
#include <string_view>

#include "core/json.h"
#include "core/parallel_for.h"
#include "core/safetensors.h"
#include "core/wire.h"
#include "lora/folder.h"
#include "runtime/models/model_folder.h"

namespace moiety {
namespace {

constexpr int64_t kSampleStride = int64_t{1} << 20;
constexpr int64_t kSampleBytes = 4096;
constexpr int kHashThreads = 8;  // They mostly wait for the file system, so they need not have a core each.

std::string Hex(uint64_t hash) { return absl::StrFormat("%016x", hash); }

uint64_t HashText(std::string_view text) { return XXH3_64bits(text.data(), text.size()); }

uint64_t HashTensor(const HostTensor& tensor, bool whole) {
  uint64_t hash = HashText(absl::StrCat(tensor.name, " ", NameOf(tensor.dtype), " ", ShapeText(tensor.shape)));
  const int64_t bytes = tensor.bytes();
  for (int64_t at = 0; at < bytes; at += kSampleStride) {
    hash = XXH3_64bits_withSeed(tensor.data + at, std::min(bytes - at, whole ? kSampleStride : kSampleBytes), hash);
  }
  return hash;
}

// A sum, so that the order of the tensors does not matter.
StatusOr<uint64_t> HashTensors(std::span<const HostTensor> tensors,
                               const std::function<bool(const HostTensor&)>& whole) {
  std::atomic<uint64_t> sum = 0;
  RETURN_IF_ERROR(ParallelFor(std::ssize(tensors), {kHashThreads}, [&](int /*thread*/, int64_t index) {
    sum += HashTensor(tensors[index], whole(tensors[index]));
    return OkStatus();
  }));
  return sum.load();
}

StatusOr<uint64_t> HashShareOfCheckpoint(const std::string& folder, int vocab_size, const World& world) {
  ASSIGN_OR_RETURN(const TensorSet checkpoint, OpenShardedSafetensors(folder, "model"));
  const size_t begin = checkpoint.tensors.size() * world.rank() / world.size();
  const size_t end = checkpoint.tensors.size() * (world.rank() + 1) / world.size();
  return HashTensors(std::span(checkpoint.tensors).subspan(begin, end - begin), [vocab_size](const HostTensor& tensor) {
    return tensor.bytes() <= kSampleStride || std::ranges::count(tensor.shape, vocab_size) > 0;
  });
}

uint64_t HashConfig(Json config) {
  if (!config.is_object()) return HashText(config.dump());
  for (const char* key :
       {"_name_or_path", "transformers_version", "base_model_name_or_path", "revision", "peft_version"}) {
    config.erase(key);
  }
  // PEFT holds these in Python sets, and saves them in any order.
  for (const char* key : {"target_modules", "exclude_modules"}) {
    if (const auto list = config.find(key); list != config.end() && list->is_array())
      std::sort(list->begin(), list->end());
  }
  return HashText(config.dump());
}

}  // namespace

StatusOr<std::string> HashCheckpoint(const std::string& folder, int vocab_size, World& world) {
  const StatusOr<uint64_t> share = HashShareOfCheckpoint(folder, vocab_size, world);
  RETURN_IF_ERROR(world.Agree(share.status()));
  uint64_t sum = 0;
  for (const std::string& theirs : world.AllGather(wire::Encode(*share))) sum += wire::Decode<uint64_t>(theirs);
  return Hex(sum);
}

StatusOr<std::string> HashModelConfig(const std::string& folder) {
  ASSIGN_OR_RETURN(Json config, ReadConfigFile(folder + "/config.json"));
  return Hex(HashConfig(std::move(config)));
}

StatusOr<std::string> HashAdapter(const std::string& folder) {
  ASSIGN_OR_RETURN(const AdapterFiles files, OpenAdapterFolder(folder));
  ASSIGN_OR_RETURN(Json config, ParseJson(files.config));
  ASSIGN_OR_RETURN(const uint64_t tensors, HashTensors(files.tensors.tensors, [](const HostTensor&) { return true; }));
  return Hex(tensors + HashConfig(std::move(config)));
}

}  // namespace moiety
