// Lets a cluster of thread blocks work together on one row of logits, for sampling and scoring.
//
// Each of the cluster's kRowBlocks blocks copies one slice of the row into its shared memory, where later passes read
// it. Reductions go over a warp, then a block, then the cluster. The slices depend only on the size of the vocabulary,
// so the order of every sum is the same in any batch.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cstring>

#include "core/view.h"
#include "kernels/cuda/common/cluster.cuh"
#include "kernels/token_ranking.h"

namespace moiety::cuda::MOIETY_TIER {

inline constexpr int kRowBlocks = Cluster::kBlocks;
inline constexpr int kRowThreads = 512;

// The best candidate and a sum, so that one reduction finds both.
struct Tally {
  RankedToken best;
  float sum = 0;

  __device__ void Merge(const Tally& other) {
    best.Merge(other.best);
    sum += other.sum;
  }
};

// What the blocks of a row pass each other in the portable tier. Successive exchanges take the two halves in turn.
struct RowMail {
  uint4 reduced[2][kRowBlocks];
  uint64_t histograms[2][kRowBlocks][FloorSearch::kBins];
};

// Where the blocks keep their slices of `slice` tokens: in shared memory, or in the global memory at `spill` if the
// vocabulary is too large for that.
struct RowStorage {
  int slice;
  float* spill;
  Cluster cluster;

  RowStorage(Context& context, Scratch& scratch, const View& logits)
      : slice(RoundUp(CeilDiv(logits.cols, kRowBlocks), kWarpSize)),
        cluster(context, kHopper ? nullptr : scratch.Take<RowMail>(logits.rows)) {
    constexpr int kStaticBytes = 8 << 10;
    constexpr int kMostShared = std::min(48 << 10, (kMostSharedBytes - kStaticBytes) / 4);
    spill = slice > kMostShared ? scratch.Take<float>(logits.rows * kRowBlocks * slice) : nullptr;
  }
  LaunchShape Shape(int64_t rows) const {
    return {Blocks(rows * kRowBlocks), kRowThreads, spill != nullptr ? 0 : slice * 4, kRowBlocks};
  }
};

// One thread's view of the row. It owns every kRowThreads-th token of its block's slice, and keeps a working value for
// each. No thread touches another's values. rank() is the block's number within the cluster.
class ClusterRow {
 public:
  // Call before WaitForInputs. `first_token` is the token of the first column of `logits`.
  __device__ ClusterRow(const View& logits, const RowStorage& storage, int first_token = 0)
      : logits_(static_cast<const float*>(logits.data) + row() * logits.stride - first_token),
        first_(first_token + rank() * storage.slice),
        count_(min(storage.slice, static_cast<int>(logits.cols) - rank() * storage.slice)),
        cluster_(storage.cluster) {
    extern __shared__ float shared_slice[];
    values_ =
        storage.spill != nullptr ? storage.spill + static_cast<int64_t>(blockIdx.x) * storage.slice : shared_slice;
    if constexpr (kHopper)
      cluster_.Sync();  // Reduce writes to other blocks' shared memory, so they must all have started.
  }

  __device__ static int row() { return blockIdx.x / kRowBlocks; }
  __device__ static int rank() { return blockIdx.x % kRowBlocks; }
  __device__ static bool leads() { return rank() == 0 && threadIdx.x == 0; }
  __device__ const Cluster& cluster() const { return cluster_; }
  __device__ float logit(int token) const { return logits_[token]; }
  __device__ float value(int token) const { return values_[token - first_]; }
  __device__ bool Owns(int token) const {
    return token >= first_ && token - first_ < count_ && (token - first_) % kRowThreads == threadIdx.x;
  }

  // Sets each token's value to its logit, and visits those as ForEach does. It may also visit -inf for tokens past the
  // end of the slice.
  template <typename Visit>
  __device__ __forceinline__ void Load(const Visit& visit) {
    constexpr int kInFlight = 20;
    for (int base = threadIdx.x; base < count_; base += kInFlight * kRowThreads) {
      float loaded[kInFlight];
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        const int i = base + j * kRowThreads;
        loaded[j] = i < count_ ? logits_[first_ + i] : -INFINITY;
      }
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        const int i = base + j * kRowThreads;
        if (i < count_) values_[i] = loaded[j];
        visit(first_ + i, loaded[j]);
      }
    }
  }
  __device__ __forceinline__ void Load() {
    Load([](int /*token*/, float /*logit*/) {});
  }

  // Calls visit(token, value) for this thread's tokens, in ascending order.
  template <typename Visit>
  __device__ __forceinline__ void ForEach(const Visit& visit) const {
#pragma unroll 4
    for (int i = threadIdx.x; i < count_; i += kRowThreads) visit(first_ + i, values_[i]);
  }

  // Replaces each value by change(token, value).
  template <typename Change>
  __device__ __forceinline__ void Update(const Change& change) {
    ForEach([&](int token, float value) { values_[token - first_] = change(token, value); });
  }

  // Replaces the value of a token that this thread owns.
  __device__ __forceinline__ void Set(int token, float value) { values_[token - first_] = value; }

  // Merges every thread's `value` in a fixed order. All threads of the cluster call, and all get the result.
  template <typename T>
  __device__ T Reduce(T value) {
    constexpr int kWarps = kRowThreads / kWarpSize;
    __shared__ __align__(16) char of_warps[kWarps * sizeof(T)];
    // Two buffers take turns, since a fast block may already be writing the next reduction's value.
    __shared__ __align__(16) char of_blocks[2][kRowBlocks * sizeof(T)];
    T* warps = reinterpret_cast<T*>(of_warps);
    T* blocks = reinterpret_cast<T*>(of_blocks[rounds_ % 2]);
    static_assert(sizeof(T) <= sizeof(uint4));
    if constexpr (!kHopper) blocks = reinterpret_cast<T*>(cluster_.mail<RowMail>().reduced[rounds_ % 2]);
    ++rounds_;
    MergeLanes<kWarpSize>(value);
    if (threadIdx.x % kWarpSize == 0) warps[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    if (threadIdx.x < kWarpSize) {
      value = warps[threadIdx.x % kWarps];
      MergeLanes<kWarps>(value);
      if constexpr (kHopper) {
        if (threadIdx.x < kRowBlocks) *InBlock(blocks + rank(), threadIdx.x) = value;
      } else {
        if (threadIdx.x == 0) blocks[rank()] = value;
      }
    }
    cluster_.Sync();
    value = blocks[0];
#pragma unroll
    for (int i = 1; i < kRowBlocks; ++i) value.Merge(blocks[i]);
    return value;
  }

 private:
  template <int kLanes, typename T>
  __device__ __forceinline__ static void MergeLanes(T& value) {
#pragma unroll
    for (int step = kLanes / 2; step > 0; step /= 2) {
      uint32_t words[sizeof(T) / 4];
      memcpy(words, &value, sizeof(T));
#pragma unroll
      for (uint32_t& word : words) word = __shfl_xor_sync(kAllLanes, word, step);
      T other;
      memcpy(static_cast<void*>(&other), words, sizeof(T));
      value.Merge(other);
    }
  }

  const float* logits_;
  float* values_;
  int first_;
  int count_;
  int rounds_ = 0;
  Cluster cluster_;
};

// This thread's best token among those that rank below `last`. NaN counts as -inf, so the result is a real token id
// even for such a row.
__device__ __forceinline__ RankedToken BestAfter(const ClusterRow& row, const RankedToken& last = {INFINITY, -1}) {
  RankedToken best;
  row.ForEach([&](int token, float value) {
    if (const RankedToken next = {fmaxf(value, -INFINITY), token}; last.Beats(next)) best.Merge(next);
  });
  return best;
}

// Has the cluster's first thread call report(place, candidate) for the `count` best tokens, best first. They are found
// one at a time: each thread offers its best remaining token, and only the thread that won has to search again. All
// threads of the cluster call, each with its BestAfter(row) as `own`.
template <typename Report>
__device__ __forceinline__ void ReportBest(ClusterRow& row, RankedToken own, int count, const Report& report) {
  for (int place = 0; place < count; ++place) {
    const RankedToken best = row.Reduce(own);
    if (row.leads()) report(place, best);
    if (own.token == best.token && place + 1 < count) own = BestAfter(row, best);
  }
}

}  // namespace moiety::cuda::MOIETY_TIER
