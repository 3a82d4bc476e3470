#include "core/safetensors.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <set>

#include "core/json.h"
#include "core/text.h"

namespace moiety {
namespace {

constexpr uint64_t kLargestHeader = 100'000'000;  // The format's own limit.

StatusOr<std::vector<int64_t>> Sizes(const Json& entry, const char* key) {
  const auto found = entry.find(key);
  if (found == entry.end() || !found->is_array()) return Invalid("has no list \"", key, "\"");
  std::vector<int64_t> sizes;
  for (const Json& size : *found) {
    if (!size.is_number_unsigned() || size.get<int64_t>() < 0)
      return Invalid("\"", key, "\" holds something that is not a size");
    sizes.push_back(size.get<int64_t>());
  }
  return sizes;
}

StatusOr<HostTensor> ParseEntry(const std::string& name, const Json& entry, std::string_view body) {
  if (!entry.is_object() || !entry.contains("dtype") || !entry["dtype"].is_string()) return Invalid("has no \"dtype\"");
  const auto dtype_name = entry["dtype"].get<std::string>();
  const std::optional<DType> dtype = ParseDType(dtype_name);
  if (!dtype) return Invalid("has the unsupported type ", Quoted(dtype_name));
  ASSIGN_OR_RETURN(Shape shape, Sizes(entry, "shape"));
  ASSIGN_OR_RETURN(const std::vector<int64_t> offsets, Sizes(entry, "data_offsets"));
  ASSIGN_OR_RETURN(const int64_t bytes, ByteSize(*dtype, shape));
  if (offsets.size() != 2 || offsets[1] - offsets[0] != bytes) {
    return Invalid(dtype_name, " ", ShapeText(shape), " needs ", bytes, " bytes, but its offsets are ",
                   ShapeText(offsets));
  }
  if (offsets[1] > std::ssize(body)) {
    return Invalid("is truncated: the file ends ", offsets[1] - std::ssize(body), " bytes before the tensor does");
  }
  return HostTensor{name, *dtype, std::move(shape), reinterpret_cast<const std::byte*>(body.data()) + offsets[0]};
}

StatusOr<std::set<std::string>> ListedShards(const std::string& index_path) {
  ASSIGN_OR_RETURN(const Json index, ReadJsonFile(index_path));
  if (!index.is_object() || !index.contains("weight_map") || !index["weight_map"].is_object()) {
    return Invalid(index_path, " has no \"weight_map\"");
  }
  std::set<std::string> shards;
  for (const auto& [name, shard] : index["weight_map"].items()) {
    if (!shard.is_string()) return Invalid(index_path, " names no file for ", Quoted(name));
    shards.insert(shard.get<std::string>());
  }
  return shards;
}

}  // namespace

std::string ShapeText(const Shape& shape) { return absl::StrCat("[", absl::StrJoin(shape, ", "), "]"); }

StatusOr<int64_t> ByteSize(DType dtype, const Shape& shape) {
  int64_t bytes = SizeOf(dtype);
  for (const int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes))
      return Invalid("has the impossible shape ", ShapeText(shape));
  }
  return bytes;
}

int64_t HostTensor::elements() const {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

StatusOr<std::vector<HostTensor>> ParseSafetensors(std::string_view file) {
  if (file.starts_with("version https://git-lfs")) return Invalid("is a Git LFS pointer; run `git lfs pull`");
  uint64_t header_bytes = 0;
  if (file.size() < sizeof(header_bytes)) return Invalid("is truncated: it has only ", file.size(), " bytes");
  std::memcpy(&header_bytes, file.data(), sizeof(header_bytes));
  file.remove_prefix(sizeof(header_bytes));
  if (header_bytes > kLargestHeader)
    return Invalid("is not a safetensors file: its header would be ", header_bytes, " bytes");
  if (header_bytes > file.size()) return Invalid("is truncated inside its header");
  ASSIGN_OR_RETURN(const Json header, ParseJson(file.substr(0, header_bytes)));
  if (!header.is_object()) return Invalid("is not a safetensors file: its header is not an object");

  std::vector<HostTensor> tensors;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    StatusOr<HostTensor> tensor = ParseEntry(name, entry, file.substr(header_bytes));
    if (!tensor.ok()) return Invalid("tensor ", Quoted(name), " ", tensor.status().message());
    tensors.push_back(*std::move(tensor));
  }
  std::ranges::sort(tensors, {}, [](const HostTensor& tensor) { return std::pair(tensor.data, tensor.bytes()); });
  for (size_t i = 1; i < tensors.size(); ++i) {
    if (tensors[i].data < tensors[i - 1].data + tensors[i - 1].bytes()) {
      return Invalid("tensors ", Quoted(tensors[i - 1].name), " and ", Quoted(tensors[i].name), " overlap");
    }
  }
  return tensors;
}

StatusOr<TensorSet> OpenSafetensors(const std::string& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return ErrnoError("cannot open " + path);
  const absl::Cleanup closer = [file] { close(file); };
  struct stat info {};
  if (fstat(file, &info) != 0) return ErrnoError("cannot read " + path);
  if (!S_ISREG(info.st_mode)) return Invalid(path, " is not a file");
  const auto size = static_cast<size_t>(info.st_size);
  if (size == 0) return Invalid(path, " is empty");
  void* data = mmap(nullptr, size, PROT_READ, MAP_SHARED, file, 0);
  if (data == MAP_FAILED) return ErrnoError("cannot map " + path);
  const std::shared_ptr<const void> mapping(data, [size](void* start) { munmap(start, size); });
  StatusOr<std::vector<HostTensor>> tensors = ParseSafetensors({static_cast<const char*>(data), size});
  if (!tensors.ok()) return WithContext(tensors.status(), path);
  return TensorSet{*std::move(tensors), {mapping}};
}

StatusOr<TensorSet> OpenShardedSafetensors(const std::string& folder, const std::string& stem) {
  const std::string single = absl::StrCat(folder, "/", stem, ".safetensors");
  const std::string index = single + ".index.json";
  std::error_code ignored;
  // If a folder has both a single file and an index, transformers reads the single file, and so do we.
  if (std::filesystem::exists(single, ignored)) return OpenSafetensors(single);
  if (!std::filesystem::exists(index, ignored)) {
    return absl::NotFoundError(absl::StrCat(
        folder, " has neither ", stem,
        ".safetensors nor its index. Pickled files (.bin, .pt) are never read; save the weights as safetensors"));
  }
  ASSIGN_OR_RETURN(const std::set<std::string> shards, ListedShards(index));
  TensorSet all;
  for (const std::string& shard : shards) {
    ASSIGN_OR_RETURN(TensorSet set, OpenSafetensors(absl::StrCat(folder, "/", shard)));
    std::ranges::move(set.tensors, std::back_inserter(all.tensors));
    std::ranges::move(set.owners, std::back_inserter(all.owners));
  }
  return all;
}

}  // namespace moiety
