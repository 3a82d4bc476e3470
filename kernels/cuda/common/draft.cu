// Backend::Draft on a GPU: a thread for each sequence runs DraftOne, from kernels/draft_args.h. It writes the positions
// and sequence indices that attention reads early, so later kernels must not overlap it.
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/common/ops.h"

namespace moiety::cuda::MOIETY_TIER {
namespace {

constexpr int kDraftThreads = 64;

__global__ void DraftKernel(DraftArgs args) {
  WaitForInputs();
  if (const int i = blockIdx.x * kDraftThreads + threadIdx.x; i < args.count) DraftOne(args, i);
  FinishBeforeDependents();
}

}  // namespace

void Draft(Context& context, const DraftArgs& args) {
  Launch(context, "draft", DraftKernel, {Blocks(args.count, kDraftThreads), kDraftThreads}, args);
}

}  // namespace moiety::cuda::MOIETY_TIER
