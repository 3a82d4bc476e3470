// Paged attention. Common head sizes run on the tensor cores, and every other shape on plain kernels.
#pragma once

#include "kernels/cuda/context.h"
#include "kernels/sparse_args.h"

namespace moiety::cuda {

void Attention(Context& context, const AttentionBatch& batch, const AttentionArgs& args);
// `select`, if given, comes first.
void LatentAttention(Context& context, const AttentionBatch& batch, const LatentAttentionArgs& args,
                     const SelectArgs* select = nullptr);
void GatheredAttention(Context& context, const AttentionBatch& batch, const GatheredAttentionArgs& args);
void AppendIndexKeys(Context& context, const AttentionBatch& batch, const IndexKeysArgs& args);
// With `ends_beside`, the next kernels start only once all but the last of these have finished, and so need not wait
// for anything but the selection.
void Select(Context& context, const AttentionBatch& batch, const SelectArgs& args, bool ends_beside = false);

}  // namespace moiety::cuda
