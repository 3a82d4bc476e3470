// Clusters: a few consecutive blocks that run at the same time, and wait for each other.
//
// Hopper has them in hardware, and their blocks reach each other's shared memory. In the portable tier they meet at a
// barrier in global memory, and pass values through global memory too. Blocks start in order, so those that wait never
// keep the rest of their cluster off the GPU.
#pragma once

#include "kernels/cuda/common/launch.cuh"

namespace moiety::cuda::MOIETY_TIER {

#if MOIETY_HOPPER

// A barrier for all threads of a cluster of any size. Shared and global writes before it are visible after it.
__device__ __forceinline__ void SyncCluster() {
  asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

// The address of the same shared variable in block number `rank` of the cluster.
template <typename T>
__device__ __forceinline__ T* InBlock(T* shared, int rank) {
  return static_cast<T*>(__cluster_map_shared_rank(shared, rank));
}

#else

// For discarded branches.
__device__ void SyncCluster();
template <typename T>
__device__ T* InBlock(T* shared, int rank);

#endif

// A kernel's parameter, for clusters of kBlocks along x that work in both tiers.
class Cluster {
 public:
  static constexpr int kBlocks = 8;

#if MOIETY_HOPPER
  explicit Cluster(Context& /*context*/, void* /*mail*/ = nullptr) {}

  __device__ void Sync() const { SyncCluster(); }
  template <typename Mail>
  __device__ Mail& mail() const;
#else
  // `mail` is an array with an element for each cluster, through which its blocks may pass values.
  explicit Cluster(Context& context, void* mail = nullptr) : barriers_(context.barriers()), mail_(mail) {}

  // A barrier for all threads of the cluster. Global writes before it are visible after it.
  __device__ void Sync() const {
    constexpr uint32_t kPhase = 1U << 31;
    __syncthreads();
    if (threadIdx.x == 0) {
      // The arrivals add up to kPhase, so the last one flips that bit and leaves the others zero.
      uint32_t* barrier = barriers_ + blockIdx.x / kBlocks % Context::kCounters;
      const uint32_t arrival = blockIdx.x % kBlocks == 0 ? kPhase - (kBlocks - 1) : 1;
      uint32_t before;
      asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;"
                   : "=r"(before)
                   : "l"(barrier), "r"(arrival)
                   : "memory");
      for (uint32_t now = before + arrival, tries = 0; ((now ^ before) & kPhase) == 0; ++tries) {
        if (tries == 1 << 27) __trap();
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(now) : "l"(barrier) : "memory");
      }
    }
    __syncthreads();
  }
  template <typename Mail>
  __device__ Mail& mail() const {
    return static_cast<Mail*>(mail_)[blockIdx.x / kBlocks];
  }

 private:
  uint32_t* barriers_;
  void* mail_;
#endif
};

}  // namespace moiety::cuda::MOIETY_TIER
