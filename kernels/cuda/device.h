// Makes the Device of one GPU, whose queue is the context's CUDA stream.
#pragma once

#include <memory>

#include "kernels/cuda/context.h"
#include "kernels/device.h"

namespace moiety::cuda {

// `context` must outlive the result.
std::unique_ptr<Device> MakeDevice(Context& context, const cudaDeviceProp& properties);

// OK, or the context's first failure.
Status StatusOf(const Context& context);

}  // namespace moiety::cuda
