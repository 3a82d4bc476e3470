// The token exchange of an MoE layer under expert parallelism: it sends each token to the ranks that hold its experts,
// and brings their results back. A route is one of a token's choices: an expert slot and its weight.
#pragma once

#include <absl/functional/function_ref.h>

#include <memory>
#include <vector>

#include "kernels/arena.h"
#include "kernels/backend.h"
#include "parallel/communicator.h"
#include "parallel/topology.h"

namespace moiety {

// A batch of tokens, one in each row, with everything that an expert needs to process them. Every view is dense.
struct Tokens {
  View x;  // The hidden states, [rows, hidden].
  Routes routes;
  View adapters;  // I32 [rows, 1]: each token's adapter slot, or -1 for none.

  Tokens Rows(int64_t begin, int64_t count) const {
    return {x.Rows(begin, count),
            {routes.slots.Rows(begin, count), routes.weights.Rows(begin, count)},
            adapters.Rows(begin, count)};
  }
};

// The facts about a step that decide the sizes of messages. They must be the same on every rank.
struct ExchangeStep {
  int64_t most_rows = 0;  // The largest number of tokens in any data-parallel group.
  // If true, an all-to-all sends buffers of the worst-case size, so that no size depends on the routes and a CUDA graph
  // can replay it. Otherwise it first waits for the ranks' row counts, and sends only the rows in use.
  bool fixed_capacity = false;
};

enum class ExchangeKind { kAuto, kAllGather, kAllToAll };

struct ExchangeOptions {
  ExchangeKind kind = ExchangeKind::kAuto;
  int64_t max_rows = 0;  // The most tokens that a data-parallel group has in a step.
  int64_t hidden = 0;
  int routes_per_row = 0;
  int slots_per_rank = 0;  // Expert slots.
  // For --deterministic. The result of each route comes back on its own, and the token's own ranks add them in top-k
  // order, so the output does not depend on which rank holds an expert.
  bool ordered = false;
  // Padding rows, which have no routes, may lie between real ones. Otherwise they all come last.
  bool padding_anywhere = false;
};

// The three communicators that a rank belongs to.
struct Communicators {
  Communicator* all = nullptr;     // Every rank of the job.
  Communicator* tensor = nullptr;  // The tensor-parallel ranks of this rank's data-parallel group.
  Communicator* data = nullptr;    // One rank from each data-parallel group: those with this rank's tp_rank.
};

class TokenExchange {
 public:
  // Runs this rank's experts. For each row of `tokens` it writes to `out` the weighted sum over the routes whose expert
  // slot is on this rank, or zeros if there is none.
  using Apply = absl::FunctionRef<void(const Tokens& tokens, View out)>;

  static StatusOr<std::unique_ptr<TokenExchange>> Create(const ExchangeOptions& options, const Topology& topology,
                                                         const Communicators& communicators, World& world,
                                                         Backend& backend);

  // Collective. All ranks of a data-parallel group pass the same `tokens`, and all get the experts' output for them in
  // `out`. `partial` is optional: this rank's term of another tensor-parallel sum, such as a shared expert's output.
  // That sum is added to `out`, which saves it an all-reduce of its own.
  void Run(const ExchangeStep& step, const Tokens& tokens, Apply apply, View partial, View out);

 private:
  TokenExchange(const ExchangeOptions& options, const Topology& topology, const Communicators& communicators,
                World& world, Backend& backend);
  Status Allocate();

  bool UsesAllToAll(bool fixed_capacity) const;
  // These three leave this rank's term of the result in `out`, which Run then sums over the tensor-parallel ranks.
  void Deliver(const ExchangeStep& step, const Tokens& tokens, Apply apply, View out);
  void ByAllGather(const ExchangeStep& step, const Tokens& tokens, Apply apply, View out);
  void ByAllToAll(const ExchangeStep& step, const Tokens& tokens, Apply apply, View out);
  // The all-to-all that sends only the rows of `packed` that are in use. It overwrites them with their results.
  void ExchangeCounted(const Tokens& packed, Apply apply);
  void Pack(const Tokens& tokens, int ranks, int64_t capacity, const Tokens& packed);

  ExchangeOptions options_;
  Topology topology_;
  Communicators communicators_;
  World& world_;
  Backend& backend_;

  Arena device_memory_;
  Tokens outgoing_;  // outgoing_.x also receives the results that come back.
  Tokens incoming_;
  View results_;
  View places_;  // I32 [rows, destinations]: where Pack put each token, or -1 if it does not go there.
  View counts_;  // I32 [from rank, to rank]: the rows to send.
  Arena host_memory_;
  View host_counts_;
  std::unique_ptr<Event> counted_;

  // Under ExchangeOptions::ordered, each route travels as a token of its own, called a single.
  Tokens singles_;
  View single_results_;
  View single_owners_;  // I32: the token that single i belongs to, which is i / routes_per_row.
  View single_rows_;    // I32: 0, 1, 2, ..., the row numbers for SumRows.
};

}  // namespace moiety
