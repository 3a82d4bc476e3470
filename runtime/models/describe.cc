#include "runtime/models/describe.h"

#include "runtime/models/model.h"
#include "runtime/options/drafts.h"

namespace moiety {

StatusOr<ModelDescription> DescribeModel(const EngineOptions& options, int rank, int ranks, bool on_gpu,
                                         const TensorSet* checkpoint) {
  ASSIGN_OR_RETURN(Model model, DeclareModel(options, rank, ranks, on_gpu, checkpoint));
  int64_t cache_bytes = 0;
  int64_t state_bytes = 0;
  for (CacheSpec& cache : model.caches) {
    if (cache.state) cache.state->drafts = options.num_speculative_tokens + SuffixTokens(options, on_gpu);
    const int64_t page_bytes = cache.PageBytes(on_gpu ? DType::kBF16 : DType::kF32);
    if (cache.window == 0) cache_bytes += CeilDiv(page_bytes, cache.page_tokens());
    if (cache.state) state_bytes += page_bytes;
  }
  return ModelDescription{.model_type = model.config.model_type,
                          .layers = static_cast<int>(model.config.layers.size()),
                          .weight_dtype = model.weight_dtype,
                          .cache_bytes_per_token = cache_bytes,
                          .state_bytes = state_bytes,
                          .table = std::move(model.table)};
}

}  // namespace moiety
