// The order of work in a block of any matrix-vector kernel. stream.cuh describes the two roles of its warps.
#pragma once

#include "kernels/cuda/common/gemm/matvec_adapters.cuh"

namespace moiety::cuda::MOIETY_TIER {

// The kernels' first parameter.
struct MatvecPlan {
  Product product;
  SpanLayout layout;
  StreamPlan stream;
  ShrinkPlan shrink;
};

// The whole block calls. It starts to load weights and then runs `fetch_inputs`, after which all threads must be able
// to read the tokens and `adapter_slots` in shared memory. Until then `adapter_slots` may be stale, since it is first
// read while earlier kernels still run. The finishers run `while_streaming` when they would otherwise idle.
template <typename Buffer, typename Stage, typename Fetch, typename Aside>
__device__ __forceinline__ void RunStage(const MatvecPlan& plan, const Stage& stage, StreamRing<Buffer>& ring,
                                         const int* adapter_slots, Fetch fetch_inputs, Aside while_streaming) {
  const StageAdapters<Buffer, Stage> adapters(stage, plan.product, plan.shrink, adapter_slots);
  if (ring.streams()) {
    ring.Fill(stage);
  } else {
    adapters.Prepare(plan.stream);
  }
  fetch_inputs();
  if (ring.streams()) return ring.Multiply(stage);
  adapters.Shrink();
  while_streaming();
  adapters.Finish(plan.stream);
}

}  // namespace moiety::cuda::MOIETY_TIER
