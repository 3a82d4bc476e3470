// A summary of what a model holds on one rank, for `moiety inspect` and for tests. It is worked out from the config
// and at most the headers of the checkpoint.
#pragma once

#include <memory>
#include <string>

#include "runtime/options/options.h"
#include "runtime/weights/parameter_table.h"

namespace moiety {

struct ModelDescription {
  std::string model_type;
  int layers = 0;
  DType weight_dtype = DType::kBF16;
  int64_t cache_bytes_per_token = 0;      // Summed over the KV caches that have no window.
  int64_t state_bytes = 0;                // Of one recurrent state of all layers.
  std::unique_ptr<ParameterTable> table;  // Not allocated, so its regions have no memory.
};

// Needs no device and no MPI. The arguments are those of DeclareModel.
StatusOr<ModelDescription> DescribeModel(const EngineOptions& options, int rank, int ranks, bool on_gpu,
                                         const TensorSet* checkpoint = nullptr);

}  // namespace moiety
