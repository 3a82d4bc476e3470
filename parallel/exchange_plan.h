// The arithmetic of the token exchange: which rank sends which tokens, and how a step is cut into chunks that fit
// buffers of a fixed size. It depends on no route, so every rank works out the same plan without a message.
#pragma once

#include <cstdint>
#include <vector>

#include "core/view.h"
#include "parallel/topology.h"

namespace moiety {

// How many tokens the data-parallel groups have in a step. It must be the same on every rank. A group may pass fewer,
// and the rest then travel as padding.
struct ExchangeStep {
  int64_t most_rows = 0;            // No group has more.
  std::vector<int64_t> group_rows;  // A bound for each group. Optional.
  bool may_wait = false;            // Whether the CPU may wait for the device, which it cannot in a CUDA graph.
};

struct ExchangeOptions {
  int64_t max_rows = 0;  // The most tokens that a data-parallel group has in a step.
  int64_t hidden = 0;
  DType dtype = DType::kF32;  // Of hidden states.
  int routes_per_row = 0;
  int slots_per_rank = 0;  // Expert slots.
  int ranks_per_host = 1;
  // Within a host, tokens are written into the other ranks' memory. Otherwise they go in messages.
  bool peer_memory = false;
  // Tokens travel even if there is one data-parallel group, whose ranks all have them already.
  bool always_travel = false;
  // For --deterministic. The result of each route comes back on its own, and the token's own rank adds them in top-k
  // order, so the output does not depend on which rank holds an expert.
  bool ordered = false;
  // A chunk may have this many tokens even if `max_rows` is small.
  int64_t least_chunk_rows = 0;
  // Leaving a host's unrouted tokens out of its messages takes a wait for the device. It must save a rank this much.
  int64_t least_saved_bytes = 8 << 20;

  int results_per_row() const { return ordered ? routes_per_row : 1; }
};

// One step's chunks. The ranks of a tensor-parallel group divide its tokens into equal shares, and each rank sends an
// equal part of its share in every chunk.
struct ExchangeChunks {
  int64_t count = 0;
  std::vector<int64_t> shares;  // By rank.
  bool may_wait = false;        // As in ExchangeStep.

  // The rows of its share that a rank sends in a chunk.
  Range RowsOf(int rank, int64_t chunk) const;
  // How many rows of its share a rank may give to its own replica of a shared expert, while the others take turns among
  // all replicas. No replica then gets more than an even part of the rows, plus a quarter of a mean share.
  int64_t StayingRows() const;
};

class ExchangePlan {
 public:
  ExchangePlan(const ExchangeOptions& options, const Topology& topology);

  bool travels() const { return travels_; }
  int hosts() const { return hosts_; }
  // The most tokens in a chunk, from all ranks together. Any rank may get them all. The largest step has a chunk of
  // this size, so no later step needs more of the experts' scratch memory.
  int64_t chunk_rows() const { return chunk_rows_; }
  // The most tokens that one rank sends in a chunk.
  int64_t rank_rows() const { return rank_rows_; }

  // Whether it pays to send each host only its own tokens, in a chunk in which a rank sends `rows`.
  bool PacksRows(int64_t rows) const;

  // The same chunks serve every layer of the step. There are none if tokens do not travel.
  ExchangeChunks Cut(const ExchangeStep& step) const;

 private:
  Topology topology_;
  bool travels_;
  int hosts_;
  int64_t chunk_rows_;
  int64_t rank_rows_;
  double saved_bytes_each_;  // By packing, for one token, if routes are uniform.
  int64_t least_saved_bytes_;
};

}  // namespace moiety
