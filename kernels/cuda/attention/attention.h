// Paged attention. Common head sizes run on the tensor cores, and every other shape on plain kernels.
#pragma once

#include "kernels/cuda/context.h"
#include "kernels/sparse_args.h"

namespace moiety::cuda {

void Attention(Context& context, const AttentionBatch& batch, const AttentionArgs& args);
void LatentAttention(Context& context, const AttentionBatch& batch, const LatentAttentionArgs& args);
void GatheredAttention(Context& context, const AttentionBatch& batch, const GatheredAttentionArgs& args);
void AppendIndexKeys(Context& context, const AttentionBatch& batch, const IndexKeysArgs& args);
void Select(Context& context, const AttentionBatch& batch, const SelectArgs& args);

}  // namespace moiety::cuda
