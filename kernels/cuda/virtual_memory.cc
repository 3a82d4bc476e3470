// VirtualMemory on the CUDA driver's virtual memory functions, which are looked up at run time.
#include "kernels/cuda/virtual_memory.h"

#include <cuda.h>

#include "core/text.h"
#include "core/view.h"
#include "kernels/cuda/context.h"

namespace moiety::cuda {
namespace {

// Every driver that can run this build has all of these.
struct Driver {
  decltype(&cuGetErrorString) error_string = MOIETY_DRIVER_ENTRY(cuGetErrorString);
  decltype(&cuMemAddressReserve) reserve = MOIETY_DRIVER_ENTRY(cuMemAddressReserve);
  decltype(&cuMemAddressFree) unreserve = MOIETY_DRIVER_ENTRY(cuMemAddressFree);
  decltype(&cuMemCreate) create = MOIETY_DRIVER_ENTRY(cuMemCreate);
  decltype(&cuMemRelease) release = MOIETY_DRIVER_ENTRY(cuMemRelease);
  decltype(&cuMemMap) map = MOIETY_DRIVER_ENTRY(cuMemMap);
  decltype(&cuMemUnmap) unmap = MOIETY_DRIVER_ENTRY(cuMemUnmap);
  decltype(&cuMemSetAccess) set_access = MOIETY_DRIVER_ENTRY(cuMemSetAccess);
};

const Driver& TheDriver() {
  static const Driver driver;
  return driver;
}

Status DriverStatus(CUresult result, int64_t bytes) {
  if (result == CUDA_SUCCESS) return OkStatus();
  const char* reason = nullptr;
  TheDriver().error_string(result, &reason);
  return {result == CUDA_ERROR_OUT_OF_MEMORY ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kInternal,
          absl::StrCat("allocating ", BytesText(bytes), " on the GPU: ", reason != nullptr ? reason : "unknown error")};
}

CUdeviceptr Address(const char* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

}  // namespace

Status CudaStatus(int error, const char* what) {
  if (error == cudaSuccess) return OkStatus();
  cudaGetLastError();  // Clears the error, or the next library that checks for one would take it for its own.
  return {error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kInternal,
          absl::StrCat(what, ": ", cudaGetErrorString(static_cast<cudaError_t>(error)))};
}

StatusOr<std::unique_ptr<VirtualMemory>> VirtualMemory::Reserve(int gpu, int64_t bytes) {
  bytes = RoundUp(bytes, kGranule);
  CUdeviceptr address = 0;
  RETURN_IF_ERROR(DriverStatus(TheDriver().reserve(&address, bytes, kGranule, 0, 0), bytes));
  return std::unique_ptr<VirtualMemory>(new VirtualMemory(gpu, reinterpret_cast<char*>(address), bytes));
}

VirtualMemory::~VirtualMemory() {
  Unmap();
  TheDriver().unreserve(Address(data_), reserved_);
}

Status VirtualMemory::Grow(int64_t bytes) {
  if (bytes <= mapped_) return OkStatus();
  if (bytes > reserved_) return DriverStatus(CUDA_ERROR_OUT_OF_MEMORY, bytes);
  const Driver& driver = TheDriver();
  const int64_t size = RoundUp(bytes - mapped_, kGranule);
  const CUdeviceptr address = Address(data_ + mapped_);

  CUmemAllocationProp properties = {};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, gpu_};
  CUmemGenericAllocationHandle handle = 0;
  RETURN_IF_ERROR(DriverStatus(driver.create(&handle, size, &properties, 0), size));
  const CUresult mapping = driver.map(address, size, 0, handle, 0);
  driver.release(handle);  // The mapping keeps the memory alive.
  RETURN_IF_ERROR(DriverStatus(mapping, size));

  const CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  if (const CUresult result = driver.set_access(address, size, &access, 1); result != CUDA_SUCCESS) {
    driver.unmap(address, size);
    return DriverStatus(result, size);
  }
  pieces_.push_back(size);
  mapped_ += size;
  return OkStatus();
}

void VirtualMemory::Unmap() {
  for (; !pieces_.empty(); pieces_.pop_back()) {
    mapped_ -= pieces_.back();
    TheDriver().unmap(Address(data_ + mapped_), pieces_.back());
  }
}

}  // namespace moiety::cuda
