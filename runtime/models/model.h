// A model as one rank sees it: read from its folder's config and declared, with no device.
#pragma once

#include <algorithm>
#include <memory>

#include "runtime/layers/decoder.h"
#include "runtime/layers/draft_head.h"
#include "runtime/options/options.h"

namespace moiety {

struct Model {
  ModelConfig config;
  DType weight_dtype = DType::kBF16;
  std::unique_ptr<ParameterTable> table;
  std::unique_ptr<Decoder> decoder;
  std::unique_ptr<DraftHead> draft_head;  // Only with --num-speculative-tokens.
  std::vector<CacheSpec> caches;
  TensorSet checkpoint;  // From OpenModel, for the loader to take.

  // Without the draft head's.
  int moe_layers() const {
    return std::max(static_cast<int>(table->placement().layers.size()) - (draft_head ? 1 : 0), 0);
  }
};

// `on_gpu` decides what "--dtype auto" means. The types in `checkpoint` decide the weights' formats; without one, the
// config does.
StatusOr<Model> DeclareModel(const EngineOptions& options, int rank, int ranks, bool on_gpu,
                             const TensorSet* checkpoint = nullptr);

// The same with the folder's checkpoint, unless weights are dummy. It must fit the model.
StatusOr<Model> OpenModel(const EngineOptions& options, int rank, int ranks, bool on_gpu);

}  // namespace moiety
