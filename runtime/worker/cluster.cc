#include "runtime/worker/cluster.h"

#include <cmath>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "core/wire.h"
#include "parallel/wait.h"
#include "runtime/worker/background.h"

namespace moiety {
namespace {

// The first byte of each broadcast.
enum class OrderKind : uint8_t { kLaunch, kCollect, kStepCommand, kStop };

struct StepCommandOrder {
  std::string name;
  std::string request;
};

// The ranks of a tensor-parallel group all have the same result, so only the first sends it.
std::vector<std::string> GatherStepResults(const RankContext& context) {
  return context.world.Gather(context.topology.tp_rank() == 0 ? wire::Encode(context.runner.Collect()) : "");
}

// A step command may wait for the device, and so for a collective that is stuck.
Watchdog CommandWatchdog(World& world) {
  return {world, world.size() > 1 ? kTimeoutsForLivingPeer * world.timeout_seconds() : HUGE_VAL,
          absl::StrCat("rank ", world.rank(), " did not finish a push, a sleep or a move of experts in ",
                       kTimeoutsForLivingPeer, " times --rank-timeout")};
}

std::vector<std::string> RunStepCommand(const RankContext& context, const StepCommandOrder& order, Watchdog& watchdog) {
  const Watchdog::Scope watched(watchdog);
  return context.world.Gather(wire::Encode(context.commands.Run(order.name, order.request)));
}

class ClusterExecutor final : public Executor {
 public:
  explicit ClusterExecutor(const RankContext& context)
      : context_(context), background_(context.world, context.commands) {}
  ~ClusterExecutor() override { Broadcast(OrderKind::kStop); }

  void Launch(const StepPlan& plan) override {
    Broadcast(OrderKind::kLaunch, plan);
    context_.runner.Launch(plan);
  }

  StepResult Collect() override {
    StepResult result;
    if (context_.topology.dp_size == 1) {
      result.groups.push_back(context_.runner.Collect());
      return result;
    }
    Broadcast(OrderKind::kCollect);
    const std::vector<std::string> results = GatherStepResults(context_);
    for (size_t rank = 0; rank < results.size(); rank += context_.topology.tp_size) {
      result.groups.push_back(wire::Decode<GroupResult>(results[rank]));
    }
    return result;
  }

 private:
  EncodedReplies CallEncoded(const char* name, std::string request) override {
    const StepCommandOrder order{name, std::move(request)};
    Broadcast(OrderKind::kStepCommand, order);
    std::vector<EncodedReply> replies;
    for (const std::string& bytes : RunStepCommand(context_, order, watchdog_)) {
      replies.push_back(wire::Decode<EncodedReply>(bytes));
    }
    return CombineReplies(std::move(replies));
  }

  void StartEncoded(const char* name, std::string request, Completion done) override {
    background_.Start(name, std::move(request), std::move(done));
  }

  template <typename... Body>
  void Broadcast(OrderKind kind, const Body&... body) {
    if (context_.world.size() == 1) return;
    std::string message = wire::Encode(kind);
    (wire::Write(body, message), ...);
    context_.world.Broadcast(message);
  }

  RankContext context_;
  BackgroundDispatcher background_;
  Watchdog watchdog_ = CommandWatchdog(context_.world);
};

}  // namespace

std::unique_ptr<Executor> LeadRanks(const RankContext& context) { return std::make_unique<ClusterExecutor>(context); }

void FollowOrders(const RankContext& context) {
  const std::jthread background([&context] { ServeBackgroundCommands(context.world, context.commands); });
  Watchdog watchdog = CommandWatchdog(context.world);
  for (std::string message;;) {
    context.world.Broadcast(message);
    std::string_view body = message;
    OrderKind kind{};
    wire::Read(body, kind);
    switch (kind) {
      case OrderKind::kLaunch:
        context.runner.Launch(wire::Decode<StepPlan>(body));
        break;
      case OrderKind::kCollect:
        GatherStepResults(context);
        break;
      case OrderKind::kStepCommand:
        RunStepCommand(context, wire::Decode<StepCommandOrder>(body), watchdog);
        break;
      case OrderKind::kStop:
        return;
    }
  }
}

}  // namespace moiety
