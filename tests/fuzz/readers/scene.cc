#include "tests/fuzz/readers/scene.h"

#include <absl/strings/str_join.h>

#include <filesystem>
#include <map>

#include "kernels/cpu/device.h"

namespace moiety::fuzz {
namespace {

struct Layout {
  const char* name;
  int rank;
  int ranks;
  EngineOptions options;
};

std::map<std::string, Scene> MakeScenes() {
  const Layout layouts[] = {
      {"whole", 0, 1, {.dtype = DTypeChoice::kFloat32}},
      {"tp", 3, 4, {.dtype = DTypeChoice::kBfloat16, .fully_sharded_loras = true}},
      {"ep", 1, 2, {.dtype = DTypeChoice::kBfloat16, .enable_expert_parallel = true, .num_redundant_experts = 3}},
      {"mix", 0, 2, {.dtype = DTypeChoice::kFloat32, .enable_expert_parallel = true, .mix_placement = true}},
  };
  std::map<std::string, Scene> scenes;
  for (const auto& folder : std::filesystem::directory_iterator(MOIETY_FUZZ_FOLDER "/models")) {
    for (auto [name, rank, ranks, options] : layouts) {
      options.model = folder.path().string();
      options.serving = true;
      StatusOr<ModelDescription> model = DescribeModel(options, rank, ranks, /*on_gpu=*/false);
      if (!model.ok() && options.mix_placement) continue;
      MOIETY_CHECK(model.ok(), model.status().message());
      Scene& scene = scenes[absl::StrCat(folder.path().filename().string(), " ", name)];
      scene = {options, cpu::MakeDevice(1), *std::move(model)};
      MOIETY_CHECK(scene.model.table->Allocate(*scene.device).ok(), "no memory");
    }
  }
  return scenes;
}

std::map<std::string, Scene>& Scenes() {
  static std::map<std::string, Scene> scenes = MakeScenes();
  return scenes;
}

}  // namespace

std::vector<std::string> SceneNames() {
  std::vector<std::string> names;
  for (const auto& entry : Scenes()) names.push_back(entry.first);
  return names;
}

Scene* FindScene(const std::string& name) {
  const auto found = Scenes().find(name);
  return found == Scenes().end() ? nullptr : &found->second;
}

HostTensor ReadTensor(std::istream& words) {
  HostTensor tensor;
  std::string dtype;
  words >> tensor.name >> dtype;
  tensor.dtype = ParseDType(dtype).value_or(DType::kF32);
  for (int64_t size = 0; words >> size;) tensor.shape.push_back(size);
  return tensor;
}

std::string TensorLine(const std::string& name, DType dtype, const Shape& shape) {
  return absl::StrCat(name, " ", NameOf(dtype), " ", absl::StrJoin(shape, " "), "\n");
}

std::string Repeat(const std::string& pattern, int64_t bytes) {
  std::string text = pattern.empty() ? "\x3c" : pattern;
  while (std::ssize(text) < bytes) text += text;
  text.resize(bytes);
  return text;
}

}  // namespace moiety::fuzz
