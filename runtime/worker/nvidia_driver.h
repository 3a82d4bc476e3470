// Asks the NVIDIA driver itself about GPUs, which a build without CUDA, or for a newer driver, can also do.
#pragma once

namespace moiety {

// Whether this process has been given a GPU, even one that does not work.
bool DriverHasGpu();

}  // namespace moiety
