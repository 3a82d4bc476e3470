// Matching an adapter's tensors to a model.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "lora/adapter.h"
#include "lora/model_targets.h"

namespace moiety {

// What became of a tensor.
struct TensorUse {
  const HostTensor* tensor = nullptr;
  std::string role;    // "A", "B", "bias", "replacement", "base copy" or "skipped".
  std::string module;  // As the released model names it; "{e}" stands for every routed expert.
  std::string layout;  // For routed experts.
  int rank = 0;
  float scale = 0;
};

// Every tensor is used, skipped as the draft head's, or refused by name. Reads no tensor's bytes, so they may be
// absent. `config` is the text of adapter_config.json. `uses`, if given, gets an entry for each tensor.
StatusOr<std::shared_ptr<Adapter>> MatchAdapter(std::string_view config, TensorSet tensors, const ModelTargets& model,
                                                std::vector<TensorUse>* uses = nullptr);

}  // namespace moiety
