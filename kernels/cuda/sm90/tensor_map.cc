#include "kernels/cuda/sm90/tensor_map.h"

#include <string>

namespace moiety::cuda::sm90 {

bool EncodeTensorMap(Context& context, const TensorShape& shape, CUtensorMap& map) {
  static const auto encode = MOIETY_DRIVER_ENTRY(cuTensorMapEncodeTiled);
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  auto type = shape.bytes ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  const cuuint32_t row_bytes = shape.box[0] * (shape.bytes ? 1 : 2);
  auto swizzle = row_bytes == 32   ? CU_TENSOR_MAP_SWIZZLE_32B
                 : row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                   : CU_TENSOR_MAP_SWIZZLE_128B;
  if (shape.opaque) {
    type = CU_TENSOR_MAP_DATA_TYPE_UINT64;
    swizzle = CU_TENSOR_MAP_SWIZZLE_NONE;
  }
  const CUresult result =
      encode == nullptr ? CUDA_ERROR_NOT_FOUND
                        : encode(&map, type, shape.sizes.size(), const_cast<void*>(shape.data), shape.sizes.data(),
                                 shape.strides.data(), shape.box.data(), steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) context.Fail("cuTensorMapEncodeTiled failed with error " + std::to_string(result));
  return result == CUDA_SUCCESS;
}

}  // namespace moiety::cuda::sm90
