#include "lora/folder.h"

#include <unistd.h>

#include <algorithm>

#include "core/files.h"
#include "core/text.h"

namespace moiety {
namespace {

constexpr size_t kLongestName = 256;

bool Exists(const std::string& path) { return access(path.c_str(), F_OK) == 0; }

}  // namespace

StatusOr<AdapterFiles> OpenAdapterFolder(const std::string& folder) {
  const std::string config_path = folder + "/adapter_config.json";
  if (!Exists(folder)) return absl::NotFoundError(absl::StrCat("there is no folder ", Quoted(folder)));
  if (!Exists(config_path)) {
    return absl::NotFoundError(absl::StrCat(
        Quoted(folder), " has no adapter_config.json; name the folder that PEFT's save_pretrained() wrote"));
  }
  ASSIGN_OR_RETURN(std::string config, ReadFile(config_path));
  StatusOr<TensorSet> tensors = OpenShardedSafetensors(folder, "adapter_model");
  if (absl::IsNotFound(tensors.status()) && Exists(folder + "/adapter_model.bin")) {
    return Invalid(Quoted(folder), " has adapter_model.bin, a pickle file, which is never read since it can run code; ",
                   "save the adapter as safetensors, with save_pretrained(safe_serialization=True)");
  }
  if (!tensors.ok()) return tensors.status();
  return AdapterFiles{std::move(config), *std::move(tensors)};
}

Status CheckAdapterName(const std::string& name) {
  const bool control = std::ranges::any_of(name, [](unsigned char c) { return c < ' ' || c == 0x7f; });
  if (!name.empty() && name.size() <= kLongestName && !control) return OkStatus();
  return Invalid("the adapter name ", Quoted(name), " must have 1 to ", kLongestName,
                 " bytes and no control character");
}

}  // namespace moiety
