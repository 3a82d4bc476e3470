#include "runtime/worker/cluster.h"

#include <algorithm>

#include "core/wire.h"

namespace moiety {
namespace {

enum class OrderKind : uint8_t { kLaunch, kCollect, kCall, kStop };

struct CallOrder {
  std::string command;
  std::string argument;

  static auto Fields(auto& self) { return std::tie(self.command, self.argument); }
};

struct CallReply {
  absl::StatusCode code = absl::StatusCode::kOk;
  std::string text;  // The reply, or the error's message.

  static auto Fields(auto& self) { return std::tie(self.code, self.text); }
};

std::vector<std::string> GatherResults(const RankContext& context) {
  return context.world.Gather(context.topology.tp_rank() == 0 ? wire::Encode(context.runner.Collect()) : "");
}

std::vector<std::string> GatherReplies(const RankContext& context, const CallOrder& order) {
  const auto command = context.commands.find(order.command);
  MOIETY_CHECK(command != context.commands.end(), "no command ", order.command);
  StatusOr<std::string> reply = command->second(order.argument);
  const absl::StatusCode code = reply.status().code();
  return context.world.Gather(
      wire::Encode(CallReply{code, reply.ok() ? *std::move(reply) : std::string(reply.status().message())}));
}

class Leader final : public Executor {
 public:
  explicit Leader(const RankContext& context) : context_(context) {}
  ~Leader() override { Send(OrderKind::kStop); }

  void Launch(const StepPlan& plan) override {
    Send(OrderKind::kLaunch, plan);
    context_.runner.Launch(plan);
  }

  StepResult Collect() override {
    StepResult result;
    if (context_.topology.dp_size == 1) {
      result.groups.push_back(context_.runner.Collect());
      return result;
    }
    Send(OrderKind::kCollect);
    const std::vector<std::string> results = GatherResults(context_);
    for (size_t rank = 0; rank < results.size(); rank += context_.topology.tp_size) {
      result.groups.push_back(wire::Decode<GroupResult>(results[rank]));
    }
    return result;
  }

  StatusOr<std::vector<std::string>> Call(const std::string& command, const std::string& argument) override {
    const CallOrder order{command, argument};
    Send(OrderKind::kCall, order);
    const std::vector<std::string> encoded = GatherReplies(context_, order);
    std::vector<std::string> replies;
    for (const std::string& message : encoded) {
      auto reply = wire::Decode<CallReply>(message);
      if (reply.code != absl::StatusCode::kOk) {
        const Status error(reply.code, reply.text);
        return std::ranges::count(encoded, message) == std::ssize(encoded)
                   ? error
                   : WithContext(error, absl::StrCat("rank ", replies.size()));
      }
      replies.push_back(std::move(reply.text));
    }
    return replies;
  }

 private:
  template <typename... Body>
  void Send(OrderKind kind, const Body&... body) {
    if (context_.world.size() == 1) return;
    std::string message = wire::Encode(kind);
    (wire::Write(body, message), ...);
    context_.world.Broadcast(message);
  }

  RankContext context_;
};

}  // namespace

std::unique_ptr<Executor> LeadRanks(const RankContext& context) { return std::make_unique<Leader>(context); }

void FollowOrders(const RankContext& context) {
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
        GatherResults(context);
        break;
      case OrderKind::kCall:
        GatherReplies(context, wire::Decode<CallOrder>(body));
        break;
      case OrderKind::kStop:
        return;
    }
  }
}

}  // namespace moiety
