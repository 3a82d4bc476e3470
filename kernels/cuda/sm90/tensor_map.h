// Describes a tensor in global memory to Hopper's bulk copy engine (TMA).
#pragma once

#include <cuda.h>

#include <span>

#include "kernels/cuda/context.h"

namespace moiety::cuda::sm90 {

// Axes run from the innermost outwards. A copy moves one `box`, and fills what lies outside the tensor with zeros.
struct TensorShape {
  const void* data = nullptr;
  bool bytes = false;  // The elements are single bytes. Otherwise they are BF16.
  std::span<const cuuint64_t> sizes;
  std::span<const cuuint64_t> strides;  // In bytes, of every axis but the innermost.
  std::span<const cuuint32_t> box;      // Its rows are 32, 64 or 128 bytes long, and are swizzled in shared memory.
  bool opaque = false;                  // The elements are 8 bytes each, and a box has any width and is not swizzled.
};

// Fails the context and returns false if the driver refuses the shape.
bool EncodeTensorMap(Context& context, const TensorShape& shape, CUtensorMap& map);

}  // namespace moiety::cuda::sm90
