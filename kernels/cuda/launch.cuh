// Launching kernels so that each overlaps the one before (programmatic dependent launch).
//
// Every kernel calls LaunchDependents() early, and every block calls WaitForInputs(). Before its wait a block writes
// nothing and reads only weights and adapter factors: any number of earlier kernels may still be running. Activations
// are read through plain pointers, never __restrict__ or __ldg, since the compiler may hoist such loads over the wait.
// Attention also reads its batch's indices and old cache entries early; see FinishBeforeDependents.
#pragma once

#include <cuda_runtime.h>

#include <type_traits>

#include "kernels/cuda/context.h"
#include "kernels/cuda/primitives.cuh"

namespace moiety::cuda {

__device__ __forceinline__ void LaunchDependents() { asm volatile("griddepcontrol.launch_dependents;"); }

// Returns once all earlier kernels have finished and their writes are visible.
__device__ __forceinline__ void WaitForInputs() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Ends a kernel that writes what later ones read before their wait. It must not call LaunchDependents(), so that they
// start only once all its blocks have waited, written and come here.
__device__ __forceinline__ void FinishBeforeDependents() { __threadfence(); }

struct LaunchShape {
  dim3 grid;
  dim3 block;
  int shared_bytes = 0;  // Dynamic.
  dim3 cluster;          // Divides the grid.
};

// A grid's extent.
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

}  // namespace moiety::cuda
