// Matches the tensors of a PEFT adapter to the weights of a model, by their names and shapes.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "lora/adapter.h"
#include "lora/model_targets.h"

namespace moiety {

// How one of an adapter's tensors is used, for `moiety inspect`.
struct TensorUse {
  const HostTensor* tensor = nullptr;
  std::string role;    // "A", "B", "bias", "replacement", "base copy" or "skipped".
  std::string module;  // As the released model names it; "{e}" stands for every routed expert.
  std::string layout;  // How routed experts' factors are stored, such as "fused".
  int rank = 0;
  float scale = 0;
};

// Every tensor is used, skipped because it has no effect in PEFT either, or refused by name. No tensor's values are
// read, so they need not have arrived. `config` is the text of adapter_config.json. `uses`, if given, gets an entry for
// each tensor.
StatusOr<std::shared_ptr<Adapter>> MatchAdapter(std::string_view config, TensorSet tensors, const ModelTargets& model,
                                                std::vector<TensorUse>* uses = nullptr);

}  // namespace moiety
