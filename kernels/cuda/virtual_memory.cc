// VirtualMemory on the CUDA driver's virtual memory functions, which are looked up at run time.
#include "kernels/cuda/virtual_memory.h"

#include <cuda.h>
#include <unistd.h>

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
  decltype(&cuMemExportToShareableHandle) to_descriptor = MOIETY_DRIVER_ENTRY(cuMemExportToShareableHandle);
  decltype(&cuMemImportFromShareableHandle) from_descriptor = MOIETY_DRIVER_ENTRY(cuMemImportFromShareableHandle);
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

Status Create(int gpu, int64_t bytes, CUmemAllocationHandleType sharing, CUmemGenericAllocationHandle& handle) {
  CUmemAllocationProp properties = {};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = sharing;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, gpu};
  return DriverStatus(TheDriver().create(&handle, bytes, &properties, 0), bytes);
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
  const Range piece{mapped_, RoundUp(bytes - mapped_, kGranule)};
  CUmemGenericAllocationHandle handle = 0;
  RETURN_IF_ERROR(Create(gpu_, piece.size, CU_MEM_HANDLE_TYPE_NONE, handle));
  return Map(piece, handle);
}

StatusOr<int> VirtualMemory::MapForSharing(Range piece) {
  CUmemGenericAllocationHandle handle = 0;
  RETURN_IF_ERROR(Create(gpu_, piece.size, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, handle));
  int descriptor = -1;
  const CUresult shared = TheDriver().to_descriptor(&descriptor, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
  Status status = Map(piece, handle);
  status.Update(DriverStatus(shared, piece.size));
  if (status.ok()) return descriptor;
  if (shared == CUDA_SUCCESS) close(descriptor);
  return status;
}

Status VirtualMemory::MapShared(Range piece, int descriptor) {
  CUmemGenericAllocationHandle handle = 0;
  void* const as_pointer = reinterpret_cast<void*>(intptr_t{descriptor});  // NOLINT(performance-no-int-to-ptr)
  RETURN_IF_ERROR(DriverStatus(
      TheDriver().from_descriptor(&handle, as_pointer, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR), piece.size));
  return Map(piece, handle);
}

Status VirtualMemory::Map(Range piece, uint64_t handle) {
  const Driver& driver = TheDriver();
  const CUdeviceptr address = Address(data_ + piece.begin);
  const CUresult mapping = driver.map(address, piece.size, 0, handle, 0);
  driver.release(handle);  // The mapping keeps the memory alive.
  RETURN_IF_ERROR(DriverStatus(mapping, piece.size));

  const CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, gpu_}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  if (const CUresult result = driver.set_access(address, piece.size, &access, 1); result != CUDA_SUCCESS) {
    driver.unmap(address, piece.size);
    return DriverStatus(result, piece.size);
  }
  pieces_.push_back(piece);
  mapped_ += piece.size;
  return OkStatus();
}

void VirtualMemory::Unmap() {
  for (const Range& piece : pieces_) TheDriver().unmap(Address(data_ + piece.begin), piece.size);
  pieces_.clear();
  mapped_ = 0;
}

}  // namespace moiety::cuda
