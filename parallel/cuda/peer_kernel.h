// One round of traffic through peer memory: every rank writes into every inbox, signals, waits, and reads its own.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace moiety {

inline constexpr int kMostPeers = 16;
inline constexpr int kMostPeerSegments = 4;
inline constexpr int kMostPeerBlocks = 32;
inline constexpr int kPeerAlignment = 16;
inline constexpr int64_t kPeerMessageBytes = 1 << 20;  // From one rank to another, in a round.

// The start of a rank's peer memory. Two sets of inboxes follow, used in turn: a rank can be one round ahead of
// another, but never two.
struct PeerSignals {
  uint32_t arrived[kMostPeerBlocks][kMostPeers];  // The last round whose data each peer's block has delivered.
  uint32_t round[kMostPeerBlocks];
};

constexpr int64_t PeerMemoryBytes(int ranks) { return sizeof(PeerSignals) + 2 * kPeerMessageBytes * ranks; }

struct PeerSegment {
  const char* send = nullptr;
  int64_t send_step = 0;    // Rank p gets the bytes at send + p * send_step.
  char* receive = nullptr;  // The ranks' bytes one after the other, or their sum.
  int64_t bytes = 0;        // Even.
};

enum class PeerResult { kSlices, kSumF32, kSumBf16 };

struct PeerRound {
  char* memory[kMostPeers] = {};  // Every rank's, as this one maps it.
  int rank = 0;
  int ranks = 0;
  int blocks = 0;  // The same in every round, on every rank.
  uint64_t deadline_nanoseconds = 0;
  PeerResult result = PeerResult::kSlices;
  int segment_count = 0;
  PeerSegment segments[kMostPeerSegments];
};

// Sums add in rank order, in F32.
cudaError_t LaunchPeerRound(const PeerRound& round, cudaStream_t stream);

}  // namespace moiety
