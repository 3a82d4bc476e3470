// The CUDA Importer. One kernel does all imports of a call, with a warp for each tile, on a stream of its own.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "kernels/cuda/virtual_memory.h"
#include "kernels/import_tile.h"
#include "kernels/importer.h"

namespace moiety::cuda {
namespace {

constexpr int kWarps = 4;
constexpr unsigned kAllLanes = 0xffffffff;

struct Warp {
  static constexpr int kLanes = 32;
  __device__ static int Lane() { return threadIdx.x % kLanes; }
  // Floats that are not negative have the order of their bits.
  __device__ static float Max(float value) {
    return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(value)));
  }
  __device__ static float FromHalf(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
  __device__ static uint16_t ToBf16(float value) { return __bfloat16_as_ushort(__float2bfloat16_rn(value)); }
};

struct ImportJob {
  Import import;
  int64_t first_tile = 0;  // Counted through all jobs.
  ImportResult result;
};

__global__ void __launch_bounds__(kWarps* Warp::kLanes) ImportKernel(ImportJob* jobs, int count, int64_t tiles) {
  const int64_t tile = int64_t{blockIdx.x} * kWarps + threadIdx.x / Warp::kLanes;
  if (tile >= tiles) return;
  int first = 0;
  for (int end = count; end - first > 1;) {
    const int middle = (first + end) / 2;
    (jobs[middle].first_tile <= tile ? first : end) = middle;
  }
  ImportJob& job = jobs[first];
  TileImport<Warp> lane(job.import);
  lane.Run(tile - job.first_tile);

  const ImportResult result = lane.result();
  if (result.source_not_finite) job.result.source_not_finite = true;
  if (result.bad_value) job.result.bad_value = true;
  if (result.differs) job.result.differs = true;
  const unsigned changed = __reduce_add_sync(kAllLanes, static_cast<unsigned>(result.changed_codes));
  if (changed > 0 && Warp::Lane() == 0) {
    atomicAdd(reinterpret_cast<unsigned long long*>(&job.result.changed_codes), changed);
  }
}

class CudaImporter final : public Importer {
 public:
  explicit CudaImporter(Device& device) : device_(device) {}

  StatusOr<SharedBuffer> AllocateShared(int64_t bytes) override {
    bytes = RoundUp(bytes, VirtualMemory::kGranule);  // A smaller allocation would share its handle with others.
    ASSIGN_OR_RETURN(Buffer memory, device_.Allocate(bytes, MemoryTag::kScratch));
    cudaIpcMemHandle_t handle = {};
    RETURN_IF_ERROR(CudaStatus(cudaIpcGetMemHandle(&handle, memory.get()), "sharing GPU memory"));
    return SharedBuffer{std::move(memory), bytes, std::string(handle.reserved, sizeof(handle.reserved))};
  }

  StatusOr<Buffer> MapShared(const std::string& handle) override {
    ASSIGN_OR_RETURN(ForeignMemory foreign, device_.OpenForeign(handle));
    return std::move(foreign.mapping);
  }

  StatusOr<std::vector<ImportResult>> Run(std::span<const Import> imports) override {
    std::vector<ImportJob> jobs;
    int64_t tiles = 0;
    for (const Import& import : imports) {
      jobs.push_back({import, tiles});
      tiles += ImportTiles(import).count();
    }
    if (tiles > 0) RETURN_IF_ERROR(RunJobs(jobs, tiles));
    std::vector<ImportResult> results;
    for (const ImportJob& job : jobs) results.push_back(job.result);
    return results;
  }

 private:
  static Status Checked(cudaError_t result) { return CudaStatus(result, "converting weights on the GPU"); }

  Status RunJobs(std::vector<ImportJob>& jobs, int64_t tiles) {
    const View on_host = View::Dense(jobs.data(), DType::kU8, 1, std::ssize(jobs) * sizeof(ImportJob));
    if (on_host.cols > table_bytes_) {
      ASSIGN_OR_RETURN(table_, device_.Allocate(2 * on_host.cols, MemoryTag::kScratch));
      table_bytes_ = 2 * on_host.cols;
    }
    const View on_device = View::Dense(table_.get(), DType::kU8, 1, on_host.cols);
    RETURN_IF_ERROR(device_.Transfer(on_host, on_device));  // This also makes the GPU the thread's current one.

    cudaLaunchConfig_t launch = {.gridDim = static_cast<unsigned>(CeilDiv(tiles, kWarps)),
                                 .blockDim = kWarps * Warp::kLanes};
    RETURN_IF_ERROR(Checked(cudaStreamCreateWithFlags(&launch.stream, cudaStreamNonBlocking)));
    Status status = Checked(
        cudaLaunchKernelEx(&launch, ImportKernel, on_device.as<ImportJob>(), static_cast<int>(jobs.size()), tiles));
    status.Update(Checked(cudaStreamSynchronize(launch.stream)));
    cudaStreamDestroy(launch.stream);
    RETURN_IF_ERROR(status);
    return device_.Transfer(on_device, on_host);
  }

  Device& device_;
  Buffer table_;  // Of ImportJob.
  int64_t table_bytes_ = 0;
};

}  // namespace
}  // namespace moiety::cuda

std::unique_ptr<moiety::Importer> moiety::MakeCudaImporter(Device& device) {
  return std::make_unique<cuda::CudaImporter>(device);
}
