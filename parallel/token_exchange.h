// Takes tokens to the ranks that hold their experts, and brings the results back.
#pragma once

#include <absl/functional/function_ref.h>

#include <memory>
#include <vector>

#include "kernels/arena.h"
#include "kernels/backend.h"
#include "parallel/communicator.h"
#include "parallel/topology.h"

namespace moiety {

// Rows, and all that travels with them. Every view is dense.
struct Tokens {
  View x;
  Routes routes;
  View adapters;  // I32 [rows, 1]

  Tokens Rows(int64_t begin, int64_t count) const {
    return {x.Rows(begin, count),
            {routes.slots.Rows(begin, count), routes.weights.Rows(begin, count)},
            adapters.Rows(begin, count)};
  }
};

// What every rank knows about a step.
struct ExchangeStep {
  int64_t most_rows = 0;  // In any data-parallel group.
  // Send whole buffers, so that nothing depends on the routes and a graph can replay it. Otherwise an all-to-all
  // waits for its counts.
  bool fixed_capacity = false;
};

enum class ExchangeKind { kAuto, kAllGather, kAllToAll };

struct ExchangeOptions {
  ExchangeKind kind = ExchangeKind::kAuto;
  int64_t max_rows = 0;
  int64_t hidden = 0;
  int routes_per_row = 0;
  int slots_per_rank = 0;
  // Each route's result comes back alone and the owner adds them in order, so that the placement changes no bit.
  bool ordered = false;
  bool padding_anywhere = false;  // Otherwise rows without routes come last.
};

// The communicators of a rank.
struct Communicators {
  Communicator* all = nullptr;
  Communicator* tensor = nullptr;  // Its data-parallel group.
  Communicator* data = nullptr;    // The ranks with its place in each group.
};

class TokenExchange {
 public:
  // Writes the weighted sum over this rank's experts for the tokens that reached it.
  using Apply = absl::FunctionRef<void(const Tokens& tokens, View out)>;

  static StatusOr<std::unique_ptr<TokenExchange>> Create(const ExchangeOptions& options, const Topology& topology,
                                                         const Communicators& groups, World& world, Backend& backend);

  // `tokens` are the same on every rank of a group. `out` becomes their experts' output plus the sum of
  // `partial` (optional) over the group, which spares that sum its own collective.
  void Run(const ExchangeStep& step, const Tokens& tokens, Apply apply, View partial, View out);

 private:
  TokenExchange(const ExchangeOptions& options, const Topology& topology, const Communicators& groups, World& world,
                Backend& backend);
  Status Allocate();

  bool UsesAllToAll(bool fixed_capacity) const;
  // These leave partial sums over the group in `out`.
  void Deliver(const ExchangeStep& step, const Tokens& tokens, Apply apply, View out);
  void ByAllGather(const ExchangeStep& step, const Tokens& tokens, Apply apply, View out);
  void ByAllToAll(const ExchangeStep& step, const Tokens& tokens, Apply apply, View out);
  // Sends only the packed rows in use. Their results replace them.
  void ExchangeCounted(const Tokens& packed, Apply apply);
  void Pack(const Tokens& tokens, int ranks, int64_t capacity, const Tokens& packed);

  ExchangeOptions options_;
  Topology topology_;
  Communicators groups_;
  World& world_;
  Backend& backend_;

  Arena device_memory_;
  Tokens outgoing_;  // Its x also takes the results that come back.
  Tokens incoming_;
  View results_;
  View places_;
  View counts_;  // I32 [from rank, to rank]
  Arena host_memory_;
  View host_counts_;
  std::unique_ptr<Event> counted_;

  // If ordered: a row for each route.
  Tokens singles_;
  View single_results_;
  View single_owners_;  // i / routes_per_row
  View single_rows_;    // i
};

}  // namespace moiety
