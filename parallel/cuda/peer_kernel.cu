#include "parallel/cuda/peer_kernel.h"

#include <algorithm>
#include <cstdio>

#include "kernels/cuda/common/launch.cuh"

namespace moiety::cuda::MOIETY_TIER {
namespace {

constexpr int kThreads = 256;

// A piece is the 16 bytes that one thread moves at a time. A caller's buffer may be unaligned or end within a piece, so
// these two functions handle that. Inboxes are always aligned and padded.
__device__ uint4 LoadPiece(const char* from, int64_t bytes_left) {
  if (bytes_left >= kPeerAlignment && reinterpret_cast<uintptr_t>(from) % kPeerAlignment == 0) {
    return *reinterpret_cast<const uint4*>(from);
  }
  uint32_t words[4] = {};
#pragma unroll
  for (int half = 0; half < 8; ++half) {
    if (2 * half < bytes_left)
      words[half / 2] |= uint32_t{reinterpret_cast<const uint16_t*>(from)[half]} << (half % 2 * 16);
  }
  return {words[0], words[1], words[2], words[3]};
}

__device__ void StorePiece(char* to, int64_t bytes_left, uint4 piece) {
  if (bytes_left >= kPeerAlignment && reinterpret_cast<uintptr_t>(to) % kPeerAlignment == 0) {
    *reinterpret_cast<uint4*>(to) = piece;
    return;
  }
  const uint32_t words[4] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
  for (int half = 0; half < 8; ++half) {
    if (2 * half < bytes_left) reinterpret_cast<uint16_t*>(to)[half] = words[half / 2] >> (half % 2 * 16);
  }
}

// Calls visit(segment, offset in the segment, offset in an inbox) for this thread's pieces. A piece falls to the same
// block and thread on every rank, so a block needs to wait only for the same block of each peer.
template <typename Visit>
__device__ void ForEachPiece(const PeerRound& round, Visit visit) {
  int64_t start = 0;
  for (int index = 0; index < round.segment_count; ++index) {
    const PeerSegment& segment = round.segments[index];
    for (int64_t at = (blockIdx.x * kThreads + threadIdx.x) * kPeerAlignment; at < segment.bytes;
         at += gridDim.x * kThreads * kPeerAlignment) {
      visit(segment, at, start + at);
    }
    start += (segment.bytes + kPeerAlignment - 1) / kPeerAlignment * kPeerAlignment;
  }
}

__device__ uint64_t Nanoseconds() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__device__ void Signal(const PeerRound& round, int peer, uint32_t number) {
  uint32_t* theirs = &reinterpret_cast<PeerSignals*>(round.memory[peer])->arrived[blockIdx.x][round.rank];
  asm volatile("st.release.sys.u32 [%0], %1;" ::"l"(theirs), "r"(number) : "memory");
}

__device__ void Wait(const PeerRound& round, int peer, uint32_t number) {
  const uint32_t* mine = &reinterpret_cast<PeerSignals*>(round.memory[round.rank])->arrived[blockIdx.x][peer];
  const uint64_t start = Nanoseconds();
  while (true) {
    uint32_t seen;
    asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(seen) : "l"(mine) : "memory");
    if (static_cast<int32_t>(seen - number) >= 0) return;
    if (static_cast<int64_t>(Nanoseconds() - start) > static_cast<int64_t>(round.deadline_nanoseconds)) {
      if (blockIdx.x == 0) printf("moiety: member %d of a group gave up waiting for member %d\n", round.rank, peer);
      __trap();
    }
  }
}

__device__ uint4 SumPieces(const char* first, int ranks, bool bf16) {
  float sums[8] = {};
  for (int peer = 0; peer < ranks; ++peer) {
    const uint4 piece = __ldcg(reinterpret_cast<const uint4*>(first + peer * kPeerMessageBytes));
    float terms[8] = {__uint_as_float(piece.x), __uint_as_float(piece.y), __uint_as_float(piece.z),
                      __uint_as_float(piece.w)};
    if (bf16) Unpack8(piece, terms);
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] += terms[i];
  }
  if (bf16) return Pack8(sums);
  return {__float_as_uint(sums[0]), __float_as_uint(sums[1]), __float_as_uint(sums[2]), __float_as_uint(sums[3])};
}

__global__ void __launch_bounds__(kThreads) PeerKernel(const __grid_constant__ PeerRound round) {
  const auto has = [&](int phases) { return (round.phases & phases) != 0; };
  if (!has(kPeerWait)) LaunchDependents();
  WaitForInputs();
  // The round's number goes up when it signals.
  uint32_t* counter = &reinterpret_cast<PeerSignals*>(round.memory[round.rank])->round[has(kPeerWait) ? blockIdx.x : 0];
  const uint32_t number = __ldcg(counter) + (has(kPeerSend | kPeerSignal) ? 1 : 0);
  const int64_t inboxes = sizeof(PeerSignals) + number % 2 * round.ranks * kPeerMessageBytes;

  if (has(kPeerSend)) {
    ForEachPiece(round, [&](const PeerSegment& segment, int64_t at, int64_t place) {
      for (int peer = 0; peer < round.ranks; ++peer) {
        *reinterpret_cast<uint4*>(round.memory[peer] + inboxes + round.rank * kPeerMessageBytes + place) =
            LoadPiece(segment.send + peer * segment.send_step + at, segment.bytes - at);
      }
    });
  }
  if (has(kPeerSignal)) {
    __syncthreads();
    if (threadIdx.x == 0) *counter = number;
    if (threadIdx.x < round.ranks) Signal(round, threadIdx.x, number);
  }
  if (has(kPeerWait)) {
    if (threadIdx.x < round.ranks) Wait(round, threadIdx.x, number);
    __syncthreads();
    // The next kernel may start only now. When ranks share a GPU, its waiting blocks could otherwise take the
    // multiprocessors that a peer needs to send its data.
    LaunchDependents();
  }
  if (!has(kPeerReceive)) return;

  ForEachPiece(round, [&](const PeerSegment& segment, int64_t at, int64_t place) {
    const char* first = round.memory[round.rank] + inboxes + place;
    if (round.result != PeerResult::kSlices) {
      return StorePiece(segment.receive + at, segment.bytes - at,
                        SumPieces(first, round.ranks, round.result == PeerResult::kSumBf16));
    }
    for (int peer = 0; peer < round.ranks; ++peer) {
      StorePiece(segment.receive + peer * segment.bytes + at, segment.bytes - at,
                 __ldcg(reinterpret_cast<const uint4*>(first + peer * kPeerMessageBytes)));
    }
  });
}

cudaError_t LaunchPhases(PeerRound round, int phases, int blocks, cudaStream_t stream) {
  // Like every other kernel, so that it can share a multiprocessor with them.
  static const cudaError_t prepared =
      cudaFuncSetAttribute(PeerKernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared);
  if (prepared != cudaSuccess) return prepared;
  round.phases = phases;
  cudaLaunchAttribute overlap{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{
      .gridDim = static_cast<unsigned>(blocks),
      .blockDim = (phases & (kPeerSend | kPeerReceive)) != 0 ? dim3(kThreads) : dim3(kWarpSize),
      .stream = stream,
      .attrs = &overlap,
      .numAttrs = kHopper ? 1 : 0};
  return cudaLaunchKernelEx(&config, PeerKernel, round);
}

}  // namespace

cudaError_t LaunchPeerKernel(const PeerRound& round, cudaStream_t stream) {
  constexpr int kMostPiecesEach = 2;
  int64_t bytes = 0;
  for (int index = 0; index < round.segment_count; ++index) bytes = std::max(bytes, round.segments[index].bytes);
  const int blocks = static_cast<int>(Blocks(bytes, kThreads * kPeerAlignment));
  if (round.blocks > 1 || blocks <= kMostPiecesEach) return LaunchPhases(round, round.phases, round.blocks, stream);
  // Only one block may wait, but it would take long to move this much. So others move it, before and after that one.
  cudaError_t result = LaunchPhases(round, kPeerSend, blocks, stream);
  if (result == cudaSuccess) result = LaunchPhases(round, kPeerSignal | kPeerWait, 1, stream);
  return result == cudaSuccess ? LaunchPhases(round, kPeerReceive, blocks, stream) : result;
}

}  // namespace moiety::cuda::MOIETY_TIER
