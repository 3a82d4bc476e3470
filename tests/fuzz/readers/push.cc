// An input is a line for the scene, "staged" or "in_place", and then a line for each thing that a sender does:
//   bytes PATTERN                               Sets the values of what it sends from now on.
//   tensor NAME DTYPE SIZE...                   Declares a tensor.
//   delta CHANGED NAME DTYPE SIZE...            Declares a delta.
//   chunk (TENSOR OFFSET SIZE REPEATS STRIDE WHOLE_TENSORS)...
//   handover BYTES (the same)...                A chunk in so much device memory.
//   send FIRST STEP                             Sends the last tensor whole; a delta with those indices.
//   flush
// The push is committed after the last line.
#include <xxhash.h>

#include <algorithm>
#include <cstring>

#include "runtime/sync/base_stage.h"
#include "runtime/sync/inbox.h"
#include "tests/fuzz/readers/readers.h"
#include "tests/fuzz/readers/scene.h"

namespace moiety::fuzz {
namespace {

constexpr int64_t kMostSentBytes = 1 << 20;

class Sender {
 public:
  Sender(Scene& scene, bool in_place)
      : table_(*scene.model.table),
        device_(*scene.device),
        stage_(table_, device_, in_place ? BaseWrite::kInPlace : BaseWrite::kStaged, /*device_bytes=*/1 << 30) {}

  Status Run(std::istream& lines) {
    for (std::string line; std::getline(lines, line);) {
      std::istringstream words(line);
      std::string verb;
      words >> verb;
      if (verb == "bytes") std::getline(words.ignore(), pattern_);
      if (verb == "tensor" || verb == "delta") RETURN_IF_ERROR(Declare(words, verb == "delta"));
      if (verb == "chunk" || verb == "handover") RETURN_IF_ERROR(SendExtents(words, verb == "handover"));
      if (verb == "send") RETURN_IF_ERROR(SendLast(words));
      if (verb == "flush") RETURN_IF_ERROR(Flush());
    }
    RETURN_IF_ERROR(Flush());
    RETURN_IF_ERROR(stage_.RequireComplete(/*partial=*/true));
    return stage_.Apply();
  }

  void ZeroWhatWasDeclared() {
    for (const View& live : declared_) device_.Zero(live);
  }

 private:
  Status Declare(std::istream& words, bool delta) {
    int64_t changed = 0;
    if (delta) words >> changed;
    const HostTensor tensor = ReadTensor(words);
    const TensorSpec spec = {tensor.name, tensor.dtype, tensor.shape, delta, changed};
    RETURN_IF_ERROR(CheckSpec(spec));
    ASSIGN_OR_RETURN(const Needs needs, stage_.Declare({&spec, 1}));
    ASSIGN_OR_RETURN(const Resolution resolution, table_.Resolve(spec.name, spec.dtype, spec.shape));
    for (const Piece& piece : resolution.pieces) {
      for (const Region& region : table_.Regions(piece.parameter, piece.expert)) declared_.push_back(region.live);
    }
    specs_.push_back(spec);
    last_needed_ = needs.needed[0] != 0;
    ++tensors_;
    return inbox_.Reserve({&spec, 1}, needs.needed).status();
  }

  Status Send(std::vector<Extent> extents, const std::string& data) {
    return inbox_.Accept({std::move(extents), XXH3_64bits(data.data(), data.size()), /*written=*/false, {data}});
  }

  Status SendExtents(std::istream& words, bool handover) {
    uint16_t handed_bytes = 0;
    if (handover) words >> handed_bytes;
    std::vector<Extent> extents;
    double bytes = 0;
    uint32_t tensor = 0;
    uint32_t whole = 0;
    for (Extent extent; words >> tensor >> extent.offset >> extent.size >> extent.repeats >> extent.stride >> whole;) {
      extent.whole_tensors = whole;
      extent.tensor = tensor;
      extents.push_back(extent);
      bytes += static_cast<double>(extent.size) * (static_cast<double>(extent.repeats) + 1);
    }
    if (handover) {
      const std::string values = Repeat(pattern_, handed_bytes);
      std::vector<char> exact(values.begin(), values.end());
      return inbox_.Accept({.extents = extents, .handover = Handover{&device_, exact.data(), handed_bytes}});
    }
    return Send(extents, Repeat(pattern_, static_cast<int64_t>(std::clamp<double>(bytes, 0, kMostSentBytes))));
  }

  Status SendLast(std::istream& words) {
    if (specs_.empty() || !last_needed_ || specs_.back().sent_bytes() == 0) return OkStatus();
    const TensorSpec& spec = specs_.back();
    std::string data = Repeat(pattern_, spec.sent_bytes());
    uint32_t index = 0;
    uint32_t step = 1;
    words >> index >> step;
    for (int64_t change = 0; change < spec.changed; ++change, index += step) {
      std::memcpy(data.data() + change * sizeof(index), &index, sizeof(index));
    }
    return Send({{tensors_ - 1, 0, spec.sent_bytes()}}, data);
  }

  Status Flush() {
    ASSIGN_OR_RETURN(const HostLayout layout, inbox_.Seal());
    const std::vector<TensorSpec> specs = std::exchange(specs_, {});
    stage_.EndBatch();
    if (specs.empty()) return OkStatus();
    ASSIGN_OR_RETURN(const std::shared_ptr<const std::byte> memory, MapSharedFile(layout.file));
    std::vector<std::vector<std::byte>> copies(specs.size());  // A sanitizer sees no overrun within one mapping.
    std::vector<Arrival> arrivals;
    for (size_t i = 0; i < specs.size(); ++i) {
      arrivals.push_back({&specs[i]});
      if (layout.offsets[i] == kNotNeeded) continue;
      copies[i].resize(std::max<int64_t>(specs[i].sent_bytes(), 1));
      std::copy_n(memory.get() + layout.offsets[i], specs[i].sent_bytes(), copies[i].data());
      arrivals.back().data = copies[i].data();
    }
    return stage_.Stage(arrivals, {}).status();
  }

  const ParameterTable& table_;
  Device& device_;
  BaseStage stage_;
  Inbox inbox_;
  std::string pattern_;
  std::vector<TensorSpec> specs_;  // Since the last flush.
  std::vector<View> declared_;
  int64_t tensors_ = 0;
  bool last_needed_ = false;
};

bool AllZeros(const View& view) {
  const auto* bytes = view.as<char>();
  return view.bytes() == 0 || (bytes[0] == 0 && std::memcmp(bytes, bytes + 1, view.bytes() - 1) == 0);
}

bool TryPush(const std::string& input) {
  std::istringstream lines(input);
  std::string name;
  std::string mode;
  std::getline(std::getline(lines, name), mode);
  Scene* scene = FindScene(name);
  if (scene == nullptr) return false;
  Sender sender(*scene, mode == "in_place");
  const bool accepted = sender.Run(lines).ok();
  if (accepted || mode == "in_place") sender.ZeroWhatWasDeclared();
  for (const Storage& storage : scene->model.table->storages()) {
    MOIETY_CHECK(AllZeros(storage.weight.values) && AllZeros(storage.weight.scales),
                 "a push changed weights that it must leave alone");
  }
  return accepted;
}

// Each parameter outside the first layer: whole, and as a delta or as floats to quantise.
std::vector<std::string> PushSeeds() {
  std::vector<std::string> seeds;
  const auto line = [](const Parameter& of) { return TensorLine(of.NameOf(0), of.dtype(), of.shape); };
  for (const std::string& name : SceneNames()) {
    const std::vector<Parameter>& parameters = FindScene(name)->model.table->parameters();
    for (const Parameter& parameter : parameters) {
      if (parameter.name.find(".0.") != std::string::npos) continue;
      const std::string start = name + (seeds.size() % 3 == 0 ? "\nin_place" : "\nstaged") + "\nbytes \ntensor ";
      if (parameter.role == Role::kFloats) {
        seeds.push_back(start + line(parameter) + "send\n");
        seeds.push_back(name + "\nstaged\ndelta 2 " + line(parameter) + "send 0 1\nflush\n");
      } else if (parameter.role == Role::kCodes) {
        seeds.push_back(start + line(parameter) + "send\ntensor " + line(parameters[parameter.partner]) + "send\n");
        const int64_t in = parameter.total_inputs();
        seeds.push_back(start + TensorLine(parameter.NameOf(0), DType::kBF16, {parameter.total_rows(), in}) + "send\n");
      }
    }
  }
  return seeds;
}

}  // namespace

Reader PushReader() { return {"push", TryPush, PushSeeds}; }

}  // namespace moiety::fuzz
