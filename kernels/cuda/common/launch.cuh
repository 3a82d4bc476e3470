// Launches kernels so that each overlaps the one before it (CUDA's programmatic dependent launch). A decode step is
// many short kernels, and this lets each load its weights while its inputs are still being computed.
//
// Every kernel must follow these rules:
// - It calls LaunchDependents() early, which lets the next kernel start.
// - Each block with work, and at least one, calls WaitForInputs(). Before that, any number of earlier kernels may still
//   be running, so the block writes no global memory, and reads only weights, adapter factors and rows' adapter slots.
// - It reads activations through plain pointers, never with __restrict__ or __ldg, since the compiler may move such
//   loads above the wait.
//
// Attention also reads its batch's indices and old cache entries before its wait. The kernels that write those use
// FinishBeforeDependents() in place of LaunchDependents().
//
// In the portable tier a kernel starts when the one before it has ended, and these calls do nothing.
#pragma once

#include <cuda_runtime.h>

#include <type_traits>

#include "kernels/cuda/common/primitives.cuh"
#include "kernels/cuda/context.h"

namespace moiety::cuda::MOIETY_TIER {

__device__ __forceinline__ void LaunchDependents() {
  if constexpr (kHopper) asm volatile("griddepcontrol.launch_dependents;");
}

// Returns once all earlier kernels have finished and their writes are visible.
__device__ __forceinline__ void WaitForInputs() {
  if constexpr (kHopper) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// The last call of a kernel whose output later kernels read before their WaitForInputs(). Such a kernel must not call
// LaunchDependents(), so that the next one starts only when all its blocks have finished writing.
__device__ __forceinline__ void FinishBeforeDependents() {
  if constexpr (kHopper) __threadfence();
}

struct LaunchShape {
  dim3 grid;
  dim3 block;
  int shared_bytes = 0;  // Dynamic.
  dim3 cluster;          // Blocks in a cluster (see cluster.cuh). Each extent must divide the grid's.
};

// How many blocks cover `count` items.
inline unsigned Blocks(int64_t count, int64_t per_block = 1) {
  return static_cast<unsigned>((count + per_block - 1) / per_block);
}

// `arguments` points at each of the kernel's parameters. An empty grid or a failed context launches nothing.
void LaunchUntyped(Context& context, const char* name, const void* kernel, const LaunchShape& shape, void** arguments);

template <typename... Parameters>
void Launch(Context& context, const char* name, void (*kernel)(Parameters...), const LaunchShape& shape,
            std::type_identity_t<Parameters>... arguments) {
  void* pointers[] = {const_cast<void*>(static_cast<const void*>(&arguments))..., nullptr};
  LaunchUntyped(context, name, reinterpret_cast<const void*>(kernel), shape, pointers);
}

}  // namespace moiety::cuda::MOIETY_TIER
