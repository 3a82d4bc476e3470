// Makes the Device of one GPU, whose queue is the context's CUDA stream.
#pragma once

#include <memory>
#include <optional>

#include "kernels/cuda/context.h"
#include "kernels/cuda/twelve_bits/convert.h"
#include "kernels/device.h"

namespace moiety::cuda {

class Gpu : public Device {
 public:
  // Empty unless the view is of a matrix from AllocateTwelveBits.
  virtual std::optional<TwelveBitValues> FindTwelveBits(const View& view) const = 0;
};

// `context` must outlive the result.
std::unique_ptr<Gpu> MakeDevice(Context& context, const cudaDeviceProp& properties);

// OK, or the context's first failure.
Status StatusOf(const Context& context);

}  // namespace moiety::cuda
