// Reads the live base weights on all ranks while generation goes on. For any thread of rank 0 but the step thread.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "core/safetensors.h"
#include "runtime/engine/engine.h"
#include "runtime/sync/push_context.h"

namespace moiety {

// Calls `read`, which may run background commands that read the weights with Device::Transfer. Until it returns, no
// commit, sleep or expert move changes them. Fails if the weights are asleep or not whole.
Status ReadBaseWeights(const PushContext& context, const std::function<Status(const BaseStatus& base)>& read);

struct WeightChecksums {
  struct Tensor {
    std::string name;
    DType dtype = DType::kF32;
    Shape shape;
    uint64_t checksum = 0;
  };
  int64_t version = 0;
  std::vector<Tensor> tensors;
};

// The checksums of the weights with these released names, or of all weights if `names` is empty.
StatusOr<WeightChecksums> ReadChecksums(const PushContext& context, const std::vector<std::string>& names);

}  // namespace moiety
