// The entry point of this folder: Backend::Recurrence on a GPU.
#pragma once

#include "kernels/cuda/context.h"
#include "kernels/recurrent_args.h"

namespace moiety::cuda::MOIETY_TIER {

void Recurrence(Context& context, const AttentionBatch& batch, const RecurrenceArgs& args);

}  // namespace moiety::cuda::MOIETY_TIER
