// A model as one rank holds it: its config, its layers, and the table of their weights. Nothing is allocated yet, so
// making one needs neither a device nor MPI.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "runtime/layers/decoder.h"
#include "runtime/layers/draft_head.h"
#include "runtime/models/config_comparison.h"
#include "runtime/options/options.h"

namespace moiety {

struct Model {
  ModelConfig config;
  ServedConfig served;  // What the config of a push is compared with.
  DType weight_dtype = DType::kBF16;
  std::unique_ptr<ParameterTable> table;
  std::unique_ptr<Decoder> decoder;
  std::unique_ptr<DraftHead> draft_head;  // Null without --num-speculative-tokens.
  std::vector<CacheSpec> caches;
  TensorSet checkpoint;  // The mapped files, if OpenModel opened any. The loader takes them from here.

  // The layers with experts, not counting the draft head's.
  int moe_layers() const {
    return std::max(static_cast<int>(table->placement().layers.size()) - (draft_head ? 1 : 0), 0);
  }
};

// Declares the model in the folder `options.model`, as rank `rank` of `ranks` holds it. `on_gpu` decides what "--dtype
// auto" means. The types of the tensors in `checkpoint` decide which weights are packed; without one, the config does.
StatusOr<Model> DeclareModel(const EngineOptions& options, int rank, int ranks, bool on_gpu,
                             const TensorSet* checkpoint = nullptr);

// The same, but unless the weights are to be dummies it opens the folder's checkpoint, and checks that it fits.
StatusOr<Model> OpenModel(const EngineOptions& options, int rank, int ranks, bool on_gpu);

}  // namespace moiety
