// A warp packs or unpacks one block. Values that are not whole blocks are unpacked by a thread each.
#include "kernels/cuda/twelve_bits/convert.h"

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/twelve_bits/block.cuh"

namespace moiety::cuda {

using namespace portable;  // This file is compiled once, for every GPU.

namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kSteps = 2 * kHalfSteps;

// The blocks of the rows that a run of values meets.
struct RunBlocks {
  explicit RunBlocks(const TwelveBitValues& run)
      : cols(run.cols), skipped(run.first % (kTwelveBitRows * cols)), length(run.length) {
    blocks = run.blocks + TwelveBitBytes((run.first - skipped) / cols, cols);
    count = ((skipped + length - 1) / (kTwelveBitRows * cols) + 1) * (cols / kTwelveBitCols);
  }

  int64_t cols;
  int64_t skipped;  // Values of those rows before the run.
  int64_t length;
  char* blocks;
  int64_t count;
};

// This warp's block among those, and where this lane's row of it begins, counted from the run's first value.
struct WarpBlock {
  __device__ explicit WarpBlock(const RunBlocks& run) {
    const unsigned index = blockIdx.x * kWarps + threadIdx.x / kWarpSize;
    const auto across = static_cast<unsigned>(run.cols / kTwelveBitCols);
    block = index < run.count ? run.blocks + int64_t{index} * kTwelveBitBlockBytes : nullptr;
    row_start = (index / across * kTwelveBitRows + lane / 4) * run.cols + index % across * kTwelveBitCols - run.skipped;
  }

  const int lane = threadIdx.x % kWarpSize;
  char* block;
  int64_t row_start;
};

// A lane's values of a block, as a word of low bytes and a word of high bytes for each step.
struct LaneValues {
  uint32_t low[kSteps];
  uint32_t high[kSteps];
};

// Takes the values that the run covers from `from`, and the others from the block.
__device__ __forceinline__ LaneValues Gather(const WarpBlock& at, const Bf16* from, int64_t length) {
  const int64_t first = at.row_start + 2 * (at.lane % 4);
  const bool by_pairs = __all_sync(kAllLanes, at.row_start >= 0 && at.row_start + kTwelveBitCols <= length &&
                                                  reinterpret_cast<uintptr_t>(from + first) % 4 == 0);
  LaneValues values;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    uint32_t pairs[kHalfSteps][2];
    if (by_pairs) {
#pragma unroll
      for (int i = 0; i < 2 * kHalfSteps; ++i) {
        pairs[i / 2][i % 2] = reinterpret_cast<const uint32_t*>(from + first)[32 * half + 4 * i];
      }
    } else {
      UnpackHalf(at.block, half, at.lane, pairs);
#pragma unroll
      for (int i = 0; i < 4 * kHalfSteps; ++i) {
        const int64_t index = first + 64 * half + i / 2 * 8 + i % 2;
        uint32_t& pair = pairs[i / 4][i / 2 % 2];
        if (index >= 0 && index < length) pair = __byte_perm(pair, from[index], i % 2 == 0 ? 0x3254 : 0x5410);
      }
    }
#pragma unroll
    for (int step = 0; step < kHalfSteps; ++step) {
      values.low[half * kHalfSteps + step] = __byte_perm(pairs[step][0], pairs[step][1], 0x6420);
      values.high[half * kHalfSteps + step] = __byte_perm(pairs[step][0], pairs[step][1], 0x7531);
    }
  }
  return values;
}

// The inverse of BitsOfStep, for the steps of one half.
__device__ __forceinline__ uint2 JoinSteps(const uint32_t* words) {
  return {words[0] | __funnelshift_r(words[1], words[1], 4), words[2] | __funnelshift_r(words[3], words[3], 4)};
}

struct LaneCodes {
  uint32_t base;
  uint32_t nibbles[kSteps];
  uint32_t corrections[kSteps];
  int outliers = 0;
};

__device__ __forceinline__ LaneCodes Encode(const LaneValues& values) {
  constexpr uint32_t kSigns = 0x80808080U;
  uint32_t highest = 0;
#pragma unroll
  for (const uint32_t high : values.high) highest = __vimax3_u16x2(highest, high & ~kSigns, (high & ~kSigns) << 8);
  highest = max(highest >> 24, highest >> 8 & 0xff);
  for (const int distance : {1, 2}) highest = max(highest, __shfl_xor_sync(kAllLanes, highest, distance));

  LaneCodes codes = {.base = max(highest, 7U) - 7};
  const uint32_t bases = codes.base * 0x01010101U;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const uint32_t high = values.high[step];
    // Setting each byte's top bit first keeps it from borrowing from the next byte.
    codes.nibbles[step] = (high & kSigns) | (((high | kSigns) - bases) & 0x07070707U);
    codes.corrections[step] = (codes.nibbles[step] + bases) ^ high;
    codes.outliers += __popc((codes.corrections[step] + ~kSigns) & kSigns);
  }
  return codes;
}

// BlockHeader::outliers for a block with few enough. The whole warp must call.
__device__ __forceinline__ uint64_t ListOutliers(const LaneCodes& codes, int lane) {
  uint64_t own = 0;
#pragma unroll
  for (int i = 0; i < 4 * kSteps; ++i) {
    const uint32_t correction = codes.corrections[i / 4] >> (i % 4 * 8 + 3) & 15;
    if (correction != 0) own = own << 16 | ListedOutlier(lane, i / 4, i % 4, correction);
  }
  uint64_t list = 0;
  for (unsigned left = __ballot_sync(kAllLanes, own != 0); left != 0; left &= left - 1) {
    const int from = __ffs(left) - 1;
    for (uint64_t theirs = __shfl_sync(kAllLanes, own, from); theirs != 0; theirs >>= 16) {
      list = list << 16 | (theirs & 0xffff);
    }
  }
  return list;
}

__device__ char* TakeExtension(const ExtensionPool& pool) {
  const int index = atomicAdd(pool.used, 1);
  if (index >= pool.capacity) __trap();
  ExtensionPool::Chunk& chunk = *pool.chunks[index / ExtensionPool::kEachChunk];
  char* const returned = chunk.stack[index % ExtensionPool::kEachChunk];
  return returned != nullptr ? returned : chunk.extensions[index % ExtensionPool::kEachChunk];
}

__device__ void ReturnExtension(const ExtensionPool& pool, void* extension) {
  const int index = atomicSub(pool.used, 1) - 1;
  pool.chunks[index / ExtensionPool::kEachChunk]->stack[index % ExtensionPool::kEachChunk] =
      static_cast<char*>(extension);
}

__global__ void __launch_bounds__(kThreads)
    PackKernel(PackPass pass, const Bf16* from, RunBlocks to, ExtensionPool pool, int32_t* count) {
  const WarpBlock at(to);
  if (at.block == nullptr || (pass == PackPass::kExtend && *count == 0)) return;
  const LaneValues values = Gather(at, from, to.length);
  const LaneCodes codes = Encode(values);
  BlockHeader& stored = *reinterpret_cast<BlockHeader*>(at.block + kHalfBytes);
  BlockHeader header = {.outliers = stored.outliers};
  const int outliers = WarpSum(codes.outliers);
  const bool extends = outliers > kMostListedOutliers || (pass == PackPass::kExtend && header.extended());
  const bool lacks = extends && !header.extended();
  if (lacks && pass != PackPass::kExtend) {
    if (at.lane == 0) atomicAdd(count, 1);
    return;
  }
  if (pass == PackPass::kCount) return;

  __syncwarp();  // Every lane has read the old block.
  if (lacks) {
    if (at.lane == 0) header.outliers = BlockHeader::kExtended | reinterpret_cast<uint64_t>(TakeExtension(pool));
    header.outliers = __shfl_sync(kAllLanes, header.outliers, 0);
  } else if (!extends) {
    if (at.lane == 0 && header.extended()) ReturnExtension(pool, header.extension());
    header.outliers = outliers > 0 ? ListOutliers(codes, at.lane) : 0;
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t* low = values.low + half * kHalfSteps;
    char* const bytes = at.block + HalfOffset(half);
    reinterpret_cast<uint4*>(bytes)[at.lane] = {low[0], low[1], low[2], low[3]};
    reinterpret_cast<uint2*>(bytes + kLowBytes)[at.lane] = JoinSteps(codes.nibbles + half * kHalfSteps);
    if (extends) header.extension()[2 * at.lane + half] = JoinSteps(codes.corrections + half * kHalfSteps);
  }
  if (at.lane % 4 == 0) stored.bases[at.lane / 4] = codes.base;
  if (at.lane == 0) stored.outliers = header.outliers;
}

// The values go through shared memory, so that each lane can store 16 bytes of a row.
__global__ void __launch_bounds__(kThreads) UnpackBlocksKernel(RunBlocks from, Bf16* to) {
  constexpr int kRowWords = kTwelveBitCols / 2 + 4;  // Padded, against bank conflicts.
  __shared__ __align__(16) uint32_t shared[kWarps][kTwelveBitRows][kRowWords];
  const WarpBlock at(from);
  if (at.block == nullptr) return;
  uint32_t* const row = shared[threadIdx.x / kWarpSize][at.lane / 4];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    uint32_t pairs[kHalfSteps][2];
    UnpackHalf(at.block, half, at.lane, pairs);
#pragma unroll
    for (int i = 0; i < 2 * kHalfSteps; ++i) row[32 * half + 4 * i + at.lane % 4] = pairs[i / 2][i % 2];
  }
  __syncwarp();
#pragma unroll
  for (int chunk = at.lane % 4; chunk < kTwelveBitCols / 8; chunk += 4) {
    reinterpret_cast<uint4*>(to + at.row_start)[chunk] = reinterpret_cast<const uint4*>(row)[chunk];
  }
}

__global__ void __launch_bounds__(kThreads) UnpackValuesKernel(TwelveBitValues from, Bf16* to) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= from.runs * from.length) return;
  const int64_t value = from.first + index / from.length * from.stride + index % from.length;
  to[index] = TwelveBitValue(from.blocks, from.cols, value / from.cols, value % from.cols);
}

}  // namespace

void PackTwelveBits(cudaStream_t stream, PackPass pass, const uint16_t* from, const TwelveBitValues& to,
                    const ExtensionPool& pool, int32_t* count) {
  const RunBlocks blocks(to);
  PackKernel<<<Blocks(blocks.count, kWarps), kThreads, 0, stream>>>(pass, from, blocks, pool, count);
}

void UnpackTwelveBits(cudaStream_t stream, const TwelveBitValues& from, uint16_t* to) {
  if (from.whole_blocks() && reinterpret_cast<uintptr_t>(to) % 16 == 0) {
    const RunBlocks blocks(from);
    UnpackBlocksKernel<<<Blocks(blocks.count, kWarps), kThreads, 0, stream>>>(blocks, to);
  } else {
    UnpackValuesKernel<<<Blocks(from.runs * from.length, kThreads), kThreads, 0, stream>>>(from, to);
  }
}

cudaError_t LoadTwelveBitKernels() {
  cudaFuncAttributes unused;
  cudaFuncGetAttributes(&unused, PackKernel);
  cudaFuncGetAttributes(&unused, UnpackBlocksKernel);
  cudaFuncGetAttributes(&unused, UnpackValuesKernel);
  return cudaGetLastError();
}

}  // namespace moiety::cuda
