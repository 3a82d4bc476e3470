// The kernel behind small collectives among the GPUs of one host. Each launch is one round: every rank writes its data
// straight into an inbox in every peer's GPU memory, signals those peers, waits for their signals, and then reads its
// own inboxes.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>

namespace moiety {

inline constexpr int kMostPeers = 16;
inline constexpr int kMostPeerSegments = 4;
inline constexpr int kMostPeerBlocks = 32;
inline constexpr int kPeerAlignment = 16;
inline constexpr int64_t kPeerMessageBytes = 1 << 20;  // The most that one rank sends to one peer in a round.

// The header of the memory that a rank shares with its peers. Two sets of inboxes follow it, and rounds use them in
// turn. Two are enough, because a rank can be one round ahead of another but never two.
struct PeerSignals {
  uint32_t arrived[kMostPeerBlocks][kMostPeers];  // The last round whose data each peer's block has delivered.
  uint32_t round[kMostPeerBlocks];                // How many rounds each of this rank's blocks has begun.
};

constexpr int64_t PeerMemoryBytes(int ranks) { return sizeof(PeerSignals) + 2 * kPeerMessageBytes * ranks; }

// The kernel gives up later than the waits on the CPU do, because their messages say more.
constexpr uint64_t PeerDeadline(double rank_timeout_seconds) {
  return static_cast<uint64_t>(std::min(3 * rank_timeout_seconds, 1e9) * 1e9);
}

// One of the tensors that a round carries.
struct PeerSegment {
  const char* send = nullptr;
  int64_t send_step = 0;    // Rank p gets the bytes at send + p * send_step.
  char* receive = nullptr;  // Receives every rank's bytes, one after the other, or their sum.
  int64_t bytes = 0;        // From each rank. It must be an even number.
};

enum class PeerResult { kSlices, kSumF32, kSumBf16 };

// The parts of a round, in order. One launch usually does all of them.
enum PeerPhase : uint8_t { kPeerSend = 1, kPeerSignal = 2, kPeerWait = 4, kPeerReceive = 8, kWholePeerRound = 15 };

struct PeerRound {
  char* memory[kMostPeers] = {};  // Every rank's shared memory, at the address where this rank has mapped it.
  int rank = 0;
  int ranks = 0;
  int blocks = 0;  // Thread blocks. The number must be the same in every round, on every rank.
  uint64_t deadline_nanoseconds = 0;
  int phases = kWholePeerRound;  // Others only with one block.
  PeerResult result = PeerResult::kSlices;
  int segment_count = 0;
  PeerSegment segments[kMostPeerSegments];
};

class Device;

// Queues a round on `device`, with that device's tier of kernels. Sums add in rank order, in F32.
cudaError_t LaunchPeerRound(const PeerRound& round, const Device& device);

namespace cuda {
namespace sm90 {
cudaError_t LaunchPeerKernel(const PeerRound& round, cudaStream_t stream);
}
namespace portable {
cudaError_t LaunchPeerKernel(const PeerRound& round, cudaStream_t stream);
}
}  // namespace cuda

}  // namespace moiety
