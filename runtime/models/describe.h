// What a model holds on one rank, worked out from its config and at most its checkpoint's headers.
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
  int64_t cache_bytes_per_token = 0;      // Over all caches without a window.
  std::unique_ptr<ParameterTable> table;  // Not allocated, so its regions have no memory.
};

// Needs no device and no MPI. The arguments are those of DeclareModel.
StatusOr<ModelDescription> DescribeModel(const EngineOptions& options, int rank, int ranks, bool on_gpu,
                                         const TensorSet* checkpoint = nullptr);

}  // namespace moiety
