// The host as a device: every call has finished when it returns.
#pragma once

#include <memory>

#include "kernels/device.h"

namespace moiety::cpu {

std::unique_ptr<Device> MakeDevice(int threads);

}  // namespace moiety::cpu
