// The one place where kernels are launched, on Hopper with programmatic dependent launch. launch.cuh has the rules.
#include "kernels/cuda/common/launch.cuh"

namespace moiety::cuda::MOIETY_TIER {

void LaunchUntyped(Context& context, const char* name, const void* kernel, const LaunchShape& shape, void** arguments) {
  if (!context.ok() || shape.grid.x == 0 || shape.grid.y == 0 || shape.grid.z == 0) return;
  if (!context.Allow(name, kernel, shape.shared_bytes, kMostSharedBytes)) return;

  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {shape.cluster.x, shape.cluster.y, shape.cluster.z};
  const bool clustered = shape.cluster.x * shape.cluster.y * shape.cluster.z > 1;

  cudaLaunchConfig_t config = {};
  config.gridDim = shape.grid;
  config.blockDim = shape.block;
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = context.stream();
  config.attrs = attributes;
  config.numAttrs = !kHopper ? 0 : clustered ? 2 : 1;
  context.Check(cudaLaunchKernelExC(&config, kernel, arguments), name);
}

}  // namespace moiety::cuda::MOIETY_TIER
