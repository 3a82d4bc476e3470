#include "runtime/weights/fingerprint.h"

#include <algorithm>
#include <functional>

#include "core/files.h"

namespace moiety {

StatusOr<std::string> Fingerprint(const std::string& folder, const TensorSet& checkpoint) {
  constexpr size_t kSampledTensors = 256;
  constexpr int64_t kSampledBytes = 4096;
  ASSIGN_OR_RETURN(std::string seen, ReadFile(folder + "/config.json"));
  const size_t step = checkpoint.tensors.size() / kSampledTensors + 1;
  for (size_t index = 0; index < checkpoint.tensors.size(); ++index) {
    const HostTensor& tensor = checkpoint.tensors[index];
    absl::StrAppend(&seen, tensor.name, NameOf(tensor.dtype), ShapeText(tensor.shape));
    if (index % step == 0)
      seen.append(reinterpret_cast<const char*>(tensor.data), std::min(tensor.bytes(), kSampledBytes));
  }
  return absl::StrCat(std::hash<std::string>()(seen));
}

}  // namespace moiety
