// Arguments of the two operations that move tokens between ranks: Backend::Dispatch writes each token to the buffers of
// those that hold its experts, and Backend::Combine adds up their results. The buffers may be in other GPUs' memory.
#pragma once

#include <cstdint>

#include "kernels/expert_args.h"

namespace moiety {

// A batch of tokens, one in each row, with everything that an expert needs to process them.
struct Tokens {
  View x;  // The hidden states, [rows, hidden].
  Routes routes;
  View adapters;  // I32 [rows, 1]: each token's adapter slot, or -1 for none.

  int64_t rows() const { return x.rows; }
  Tokens Rows(int64_t begin, int64_t count) const {
    return {x.Rows(begin, count),
            {routes.slots.Rows(begin, count), routes.weights.Rows(begin, count)},
            adapters.Rows(begin, count)};
  }
};

// The ranks, or hosts, that hold experts. Each has `slots_each` consecutive expert slots, and buffers that lie
// `stride_bytes` after those of the one before. A route to any other expert slot has no holder.
struct ExpertHolders {
  int count = 1;
  int first_slot = 0;
  int slots_each = 0;
  int64_t stride_bytes = 0;  // A multiple of 16, if the first holder's rows start on 16 bytes.

  // The holder of an expert slot, or -1.
  constexpr int Of(int slot) const {
    return slot >= first_slot && slot - first_slot < count * slots_each ? (slot - first_slot) / slots_each : -1;
  }
};

// Copies row r of `tokens` to row r of each holder's inbox. Every holder gets the routes and the adapter slot, but only
// the holders of those routes get the hidden state. The inbox's rows past the tokens' are marked as padding, with -1
// for their expert slots and adapter slot. Here routes need not be dense.
struct DispatchArgs {
  Tokens tokens;
  ExpertHolders holders;
  Tokens inbox;  // The first holder's.
};

// out[r] = the sum of row r of the results of each holder of one of token r's routes, in the order of the routes. No
// other result is read.
struct CombineArgs {
  View slots;  // I32 [rows, k]
  ExpertHolders holders;
  View results;  // The first holder's.
  // The results have a row for each route, r * k + j, instead of each token. `out` may have that too, and is then a
  // copy of each route's result, or zeros if it has no holder.
  bool each_route = false;
  View out;
  // Optional, dense I32 [rows, holders]: token r's number among each holder's results, where that is not r.
  View places;
};

}  // namespace moiety
