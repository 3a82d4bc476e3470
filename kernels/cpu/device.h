// The host as a Device, for the CPU back end. It has no queue: every call has finished when it returns.
#pragma once

#include <memory>

#include "kernels/device.h"

namespace moiety::cpu {

std::unique_ptr<Device> MakeDevice(int threads);

}  // namespace moiety::cpu
