// Paged attention. Common head sizes run on the tensor cores, and every other shape on plain kernels.
#pragma once

#include "kernels/attention_args.h"
#include "kernels/cuda/context.h"

namespace moiety::cuda {

void Attention(Context& context, const AttentionBatch& batch, const AttentionArgs& args);
void LatentAttention(Context& context, const AttentionBatch& batch, const LatentAttentionArgs& args);

}  // namespace moiety::cuda
