#include "runtime/worker/nvidia_driver.h"

#include <dlfcn.h>

namespace moiety {

bool DriverHasGpu() {
  constexpr int kStubLibrary = 34;  // CUDA_ERROR_STUB_LIBRARY
  constexpr int kNoDevice = 100;    // CUDA_ERROR_NO_DEVICE, also if CUDA_VISIBLE_DEVICES hides them all.
  void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);  // Never closed: a driver that has started has threads.
  if (driver == nullptr) return false;
  const auto start = reinterpret_cast<int (*)(unsigned)>(dlsym(driver, "cuInit"));
  if (start == nullptr) return false;
  const int result = start(0);
  return result != kNoDevice && result != kStubLibrary;
}

}  // namespace moiety
