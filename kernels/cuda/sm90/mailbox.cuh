// Sends values to the shared memory of another block of the cluster, which waits for them at a Barrier that expects
// their bytes. That needs no memory fence, and so is quicker than plain stores and SyncCluster.
#pragma once

#include "kernels/cuda/sm90/hopper.cuh"

namespace moiety::cuda::sm90 {

// Makes a barrier wait for `bytes` of mail. One thread calls, before the cluster's MeetCluster().
__device__ __forceinline__ void ExpectMail(Barrier& barrier, int bytes) {
  barrier.Init(1);
  barrier.ArriveExpecting(bytes);
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// A barrier for all threads of the cluster, which makes nothing visible but ExpectMail.
__device__ __forceinline__ void MeetCluster() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

// The shared memory of block number `rank` of the cluster. Places in it are named by the same ones in this block.
class Mailbox {
 public:
  __device__ Mailbox(int rank, const Barrier& barrier) : rank_(rank), barrier_(Remote(&barrier)) {}

  // For a few kilobytes a block: it moves only about 8 bytes a clock.
  __device__ void Send(const float4* to, float4 values) const {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
            Remote(to)),
        "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(barrier_)
        : "memory");
  }

  __device__ void Send(const int* to, int value) const {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(Remote(to)),
                 "r"(value), "r"(barrier_)
                 : "memory");
  }

  __device__ void Send(const float* to, float value) const {
    Send(reinterpret_cast<const int*>(to), __float_as_int(value));
  }

  // Counts as an arrival at the barrier, and sends nothing.
  __device__ void Arrive() const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier_) : "memory");
  }

  // Copies from this block's shared memory, after FenceAsyncProxy(). This block must not end before the copy has
  // landed.
  __device__ void Copy(const float4* to, const float4* from, int count) const {
    asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     Remote(to)),
                 "r"(SharedAddress(from)), "r"(count * int{sizeof(float4)}), "r"(barrier_)
                 : "memory");
  }

 private:
  __device__ uint32_t Remote(const void* place) const {
    uint32_t address = SharedAddress(place);
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank_));
    return address;
  }

  int rank_;
  uint32_t barrier_;
};

}  // namespace moiety::cuda::sm90
