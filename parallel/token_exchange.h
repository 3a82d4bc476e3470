// The token exchange of an MoE layer under expert parallelism: it sends each token to the ranks that hold its experts,
// and brings their results back. A route is one of a token's choices: an expert slot and its weight.
//
// A token takes up to two hops. The first goes to the rank with the same position on each other host, and the second
// from there to the ranks of that host. Results come back the same way, and are added up after each hop. A CUDA graph
// can replay any step without ExchangeStep::may_wait.
#pragma once

#include <absl/functional/function_ref.h>

#include <memory>
#include <vector>

#include "parallel/exchange_hop.h"

namespace moiety {

// The tokens that Dispatch has started on their way.
struct ExchangeHandle {
  Tokens tokens;
  ExchangeChunks chunks;
};

// Work for this rank's experts. The fields mean what they do in ExpertsArgs.
struct ExpertWork {
  Tokens tokens;
  View out;
  bool routed_only = false;
  bool each_route = false;
};

class TokenExchange {
 public:
  using RunExperts = absl::FunctionRef<void(const ExpertWork& work)>;

  // Plans the buffers, and takes no memory yet.
  TokenExchange(const ExchangeOptions& options, const Topology& topology);
  TokenExchange(const TokenExchange&) = delete;
  TokenExchange& operator=(const TokenExchange&) = delete;

  const ExchangePlan& plan() const { return plan_; }
  // The memory that it needs of ExchangeLinks::peers, and besides that.
  int64_t shared_bytes() const { return shared_memory_.bytes(); }
  int64_t private_bytes() const { return private_memory_.bytes(); }
  // How many times a layer's tokens have been cut into several chunks.
  int64_t chunked_exchanges() const { return chunked_exchanges_; }
  void ResetCount() { chunked_exchanges_ = 0; }
  // The buffers hold nothing between steps, and sleep with the KV cache.
  Status Allocate(const ExchangeLinks& links);

  // For the router: the ranks that will send this group's tokens. If tokens do not travel, none is told to stay.
  RowSenders Senders(const ExchangeChunks& chunks) const;

  // Both calls are collective, and one Combine follows each Dispatch. Work that is queued between them runs while the
  // tokens travel, and `overlaps` says whether there is any. All ranks of a data-parallel group pass the same `tokens`,
  // which must be dense. `chunks` comes from plan().Cut.
  ExchangeHandle Dispatch(const ExchangeChunks& chunks, const Tokens& tokens, bool overlaps = true);
  // Runs the experts on each chunk of tokens as it arrives, and gives all ranks of the group their tokens' results in
  // `out`. `partial` is optional: this rank's term of another tensor-parallel sum, such as a shared expert's output.
  // That sum is added to `out`, which saves it an all-reduce of its own.
  void Combine(const ExchangeHandle& handle, RunExperts run_experts, View partial, View out);

 private:
  // The rows of the group's tokens that this rank sends in a chunk, without padding.
  Range OwnRows(const ExchangeHandle& handle, int64_t chunk) const;
  void Send(const ExchangeHandle& handle, int64_t chunk, bool overlaps);
  // Takes the chunk that was sent last to its experts, and back into `out`.
  void Finish(RunExperts run_experts, View out);
  void JoinShares(int64_t share, View partial, View out) const;

  ExchangeOptions options_;
  Topology topology_;
  ExchangePlan plan_;
  ExchangeLinks links_;
  Arena shared_memory_;
  Arena private_memory_;
  Arena host_memory_;
  std::unique_ptr<ExchangeHop> between_hosts_;  // Null with one host.
  std::unique_ptr<ExchangeHop> within_host_;    // Null with one rank on each host.
  std::vector<int64_t> member_rows_;            // What each rank of this host sends on that hop, in the current chunk.
  int64_t chunked_exchanges_ = 0;
};

}  // namespace moiety
