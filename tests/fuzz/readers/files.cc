#include <cmath>
#include <cstring>

#include "core/safetensors.h"
#include "eplb/expert_map.h"
#include "eplb/loads_file.h"
#include "tests/fuzz/readers/readers.h"

namespace moiety::fuzz {
namespace {

// An input that starts with a brace gets its header's length, up to the first line end, put before it.
bool TrySafetensors(const std::string& input) {
  const uint64_t length = input.starts_with('{') ? std::min(input.find('\n'), input.size()) : 0;
  std::vector<char> file((length > 0 ? sizeof(length) : 0) + input.size());
  if (length > 0) std::memcpy(file.data(), &length, sizeof(length));
  std::copy_backward(input.begin(), input.end(), file.end());
  const StatusOr<std::vector<HostTensor>> tensors = ParseSafetensors({file.data(), file.size()});
  if (!tensors.ok()) return false;
  const auto* start = reinterpret_cast<const std::byte*>(file.data());
  int64_t taken = sizeof(length);
  for (const HostTensor& tensor : *tensors) {
    MOIETY_CHECK(tensor.data - start >= taken && tensor.bytes() >= 0, tensor.name, " overlaps");
    taken = tensor.data - start + tensor.bytes();
    MOIETY_CHECK(taken <= std::ssize(file), tensor.name, " ends after the file");
    if (!IsPlainFloat(tensor.dtype) || !AllFinite(tensor.data, tensor.dtype, tensor.elements())) continue;
    std::vector<uint16_t> stored(tensor.elements() + 1);
    Convert(tensor.data, tensor.dtype, stored.data(), DType::kBF16, tensor.elements());
  }
  return true;
}

std::vector<std::string> SafetensorsSeeds() {
  const std::string header =
      R"({"__metadata__":{"format":"pt"},"a":{"dtype":"F32","shape":[2,3],"data_offsets":[0,24]},)"
      R"("b":{"dtype":"F16","shape":[],"data_offsets":[24,26]},"c":{"dtype":"U8","shape":[0,9],"data_offsets":[26,26]}})";
  return {header + "\n" + std::string(25, 'x'), std::string("\2\0\0\0\0\0\0\0{}", 10)};
}

// The first byte's bits choose the shape that the map must have.
bool TryExpertMap(const std::string& input) {
  if (input.empty()) return false;
  const auto bit = [&input](int number) { return input[0] >> number & 1; };
  const PlacementShape shape = {.experts = 3 + bit(0),
                                .shared_experts = bit(1),
                                .slots = 4,
                                .ranks = 1 + bit(2),
                                .moe_layers = {bit(3) == 1, true}};
  const StatusOr<Placement> map = ParseExpertMap(input.substr(1), shape);
  if (!map.ok()) return false;
  MOIETY_CHECK(std::ssize(map->layers) == 1 + bit(3), "a layer is missing");
  for (const std::vector<int32_t>& slots : map->layers) {
    int held = 0;
    for (const int32_t expert : slots) held |= 1 << expert;
    MOIETY_CHECK(std::ssize(slots) == shape.slots && held == (1 << shape.experts) - 1, "an expert is missing");
  }
  MOIETY_CHECK(ParseExpertMap(FormatExpertMap(*map), shape).value().layers == map->layers, "it reads back otherwise");
  return true;
}

std::vector<std::string> ExpertMapSeeds() {
  return {"\x0d" + FormatExpertMap({.experts = 4, .slots = 4, .ranks = 2, .layers = {{3, 1, 0, 2}, {0, 1, 2, 3}}}),
          "\x04{\"physical_to_logical_map\": [[0, 1, 2, 0], [2, 2, 1, 0]]}"};
}

bool TryLoads(const std::string& input) {
  const StatusOr<LoadsFile> file = ParseLoads(input);
  if (!file.ok()) return false;
  MOIETY_CHECK(!file->loads.empty(), "no layer");
  for (const std::vector<double>& layer : file->loads) {
    MOIETY_CHECK(!layer.empty() && layer.size() == file->loads[0].size(), "the layers differ in length");
    for (const double load : layer) MOIETY_CHECK(load >= 0 && std::isfinite(load), "a load of ", load);
  }
  return true;
}

std::vector<std::string> LoadsSeeds() {
  return {"5,0,7\n1,2e3,4.5\n", "\xef\xbb\xbfx0,x1\r\n\"12\",3\r\n\r\n8,9\r\n",
          R"({"logical_count": [[[0, 0], [4, 9]], [[0, 0], [1, 2]]]})"};
}

}  // namespace

Reader SafetensorsReader() { return {"safetensors", TrySafetensors, SafetensorsSeeds}; }
Reader ExpertMapReader() { return {"expert_map", TryExpertMap, ExpertMapSeeds}; }
Reader LoadsReader() { return {"loads", TryLoads, LoadsSeeds}; }

}  // namespace moiety::fuzz
