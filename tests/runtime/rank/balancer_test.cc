#include "runtime/balance/balancer.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <future>
#include <numeric>
#include <random>
#include <thread>

#include "runtime/balance/expert_memory.h"
#include "runtime/balance/plan_runner.h"
#include "tests/runtime/rank/tiny_job.h"

namespace moiety {
namespace {

using ::testing::Each;

using Layers = std::vector<std::vector<int32_t>>;

constexpr int kDecodeSteps = 6;
constexpr StepCommand<NoRequest, Layers> kReadPlacement{"test: read placement"};
// Stands in for a push of base weights: it negates every replica of every routed expert.
constexpr StepCommand<NoRequest> kNegateExperts{"test: negate experts"};

void AddTestHandlers(Worker& worker) {
  worker.commands().Add(kReadPlacement, [&worker](NoRequest) { return worker.parameters().placement().layers; });
  worker.commands().Add(kNegateExperts, [&worker](NoRequest) {
    ForEachShard(worker, [&](const std::string& name, View live) {
      if (name.find(".experts.") != std::string::npos) worker.backend().Scale(-1, live);
    });
    return OkStatus();
  });
}

EngineOptions BalancedOptions(TinyModel model, int tp_size, int dp_size, int redundant_experts) {
  EngineOptions options = TinyOptions(model, tp_size, dp_size);
  options.deterministic = true;
  options.enable_expert_parallel = true;
  options.enable_eplb = true;
  options.num_redundant_experts = redundant_experts;
  options.mix_placement = model == TinyModel::kDeepSeekV3;
  return options;
}

// Unlike the planner's, it may give a rank an expert twice, and move an expert within a rank.
Placement RandomPlacement(Placement placement, std::mt19937& random) {
  for (std::vector<int32_t>& layer : placement.layers) {
    for (int slot = 0; slot < placement.slots; ++slot) {
      layer[slot] = slot < placement.experts ? slot : static_cast<int32_t>(random() % placement.experts);
    }
    std::shuffle(layer.begin(), layer.end(), random);
  }
  return placement;
}

void CheckRandomMoves(const EngineOptions& options, int seed) {
  const auto lead = [&](Worker& worker, Leader& leader) {
    Executor& executor = *leader.executor;
    const int groups = options.data_parallel_size;
    const LogicalWeights weights = ReadLogicalWeights(executor);
    const std::vector<Continuation> outputs = Continue(executor, groups, TinyPrompts(3), kDecodeSteps);
    const int64_t expert_bytes = ExpertMemory(worker.parameters(), 0).expert_bytes();
    std::mt19937 random(seed);
    // Budgets that cut an expert at odd places, and the largest.
    const int64_t most = MoveBytesPerStep(options, worker.parameters());
    for (const int64_t step_bytes : {expert_bytes / 2 + 1, 2 * expert_bytes - 3, most}) {
      SCOPED_TRACE(absl::StrCat("seed ", seed, ", ", step_bytes, " bytes a step"));
      const Placement plan = RandomPlacement(worker.parameters().placement(), random);
      const int64_t moves = CountMoves(worker.parameters().placement(), plan);
      PlanRunner runner(worker, executor, plan, step_bytes);
      int64_t moved = 0;
      const auto advance = [&] { moved += runner.done() ? 0 : runner.Advance(/*wait=*/false).value(); };
      while (!runner.done()) EXPECT_EQ(Continue(executor, groups, TinyPrompts(3), kDecodeSteps, advance), outputs);
      EXPECT_EQ(moved, moves);
      EXPECT_THAT(executor.Call(kReadPlacement).value(), Each(plan.layers));
      EXPECT_TRUE(ReadLogicalWeights(executor) == weights);
    }
    EXPECT_EQ(Continue(executor, groups, TinyPrompts(3), kDecodeSteps), outputs);
  };
  RunTinyJob(options, lead, AddTestHandlers);
}

TEST(ExpertMoves, KeepOutputsAndLogicalWeights) {
  CheckRandomMoves(BalancedOptions(TinyModel::kQwen3Moe, 1, 3, /*redundant_experts=*/0), 1);
  CheckRandomMoves(BalancedOptions(TinyModel::kQwen3Moe, 2, 2, /*redundant_experts=*/4), 2);
}

TEST(ExpertMoves, CarryTheScalesOfQuantisedExperts) {
  CheckRandomMoves(BalancedOptions(TinyModel::kQwen3MoeFp8, 1, 2, /*redundant_experts=*/2), 3);
}

TEST(ExpertMoves, CarrySharedExpertsUnderMixPlacement) {
  CheckRandomMoves(BalancedOptions(TinyModel::kDeepSeekV3, 2, 2, /*redundant_experts=*/4), 4);
}

// Runs the engine's loop on rank 0, and `client` on another thread, as a gRPC handler would be.
void RunEngine(const EngineOptions& options, const std::function<void(Leader& leader)>& client) {
  const auto lead = [&](Worker& /*worker*/, Leader& leader) {
    const std::jthread thread([&] {
      client(leader);
      leader.engine->Stop();
    });
    leader.engine->Run();
  };
  RunTinyJob(options, lead, AddTestHandlers);
}

void OnStepThread(Leader& leader, const std::function<void()>& task) {
  EXPECT_EQ(leader.engine->Call([&](StepContext& /*context*/) { return task(), OkStatus(); }), OkStatus());
}

LogicalWeights WeightsOf(Leader& leader) {
  LogicalWeights weights;
  OnStepThread(leader, [&] { weights = ReadLogicalWeights(*leader.executor); });
  return weights;
}

// Prompts that repeat one token, so that a few experts get most of the load.
constexpr int kSkewedPrompts = 4;
constexpr int kSkewedLength = 30;

std::vector<Continuation> GenerateSkewed(Leader& leader, int max_tokens) {
  std::vector<Request> requests(kSkewedPrompts);
  for (int i = 0; i < kSkewedPrompts; ++i) {
    requests[i].prompt_token_ids.assign(kSkewedLength, 7);
    requests[i].prompt_token_ids.back() = i;
    requests[i].max_tokens = max_tokens;
    requests[i].seed = i;
    requests[i].ignore_eos = true;
  }
  std::vector<Continuation> continuations(kSkewedPrompts);
  const auto done = std::make_shared<std::promise<void>>();
  std::future<void> finished = done->get_future();
  int left = kSkewedPrompts;
  const auto sink = [&, done](const Output& output) {
    EXPECT_EQ(output.error, OkStatus());
    continuations[output.request] = {output.token_ids, output.logprobs};
    if (output.last && --left == 0) done->set_value();
  };
  leader.engine->Submit(std::move(requests), sink).value();
  finished.wait();
  return continuations;
}

TEST(Balancer, CountsEachRouteOnceUnderEveryLayout) {
  std::vector<Loads> counted;
  for (const int tp_size : {1, 2, 4}) {
    RunEngine(BalancedOptions(TinyModel::kQwen3Moe, tp_size, 4 / tp_size, 4), [&](Leader& leader) {
      for (int round = 0; round < 2; ++round) {
        GenerateSkewed(leader, /*max_tokens=*/1);
        counted.push_back(leader.balancer->CurrentLoads().value().loads);
        for (const std::vector<double>& layer : counted.back()) {
          EXPECT_EQ(std::accumulate(layer.begin(), layer.end(), 0.0),
                    (round + 1) * kSkewedPrompts * kSkewedLength * kTinyTopK);
        }
      }
    });
  }
  ASSERT_EQ(counted.size(), 6U);
  for (size_t i = 2; i < counted.size(); ++i) EXPECT_EQ(counted[i], counted[i % 2]);
}

TEST(Balancer, OnDemandEvensTheLoadsAndChangesNoOutput) {
  RunEngine(BalancedOptions(TinyModel::kQwen3Moe, 2, 2, 4), [](Leader& leader) {
    const LogicalWeights weights = WeightsOf(leader);
    const Placement before = leader.balancer->CurrentMap().value();
    const std::vector<Continuation> outputs = GenerateSkewed(leader, kDecodeSteps);
    const Loads loads = leader.balancer->CurrentLoads().value().loads;

    const RebalanceResult result = leader.balancer->Rebalance().value();

    const Placement after = leader.balancer->CurrentMap().value();
    EXPECT_EQ(result.experts_moved, CountMoves(before, after));
    EXPECT_EQ(result.imbalance_before, Imbalance(loads, before));
    EXPECT_EQ(result.imbalance_after, Imbalance(loads, after));
    EXPECT_LT(result.imbalance_after, result.imbalance_before - 0.1);
    EXPECT_EQ(leader.balancer->Rebalance().value().experts_moved, 0);
    EXPECT_TRUE(WeightsOf(leader) == weights);
    EXPECT_EQ(GenerateSkewed(leader, kDecodeSteps), outputs);
  });
}

TEST(Balancer, OnScheduleMovesWhileRequestsRunAndChangesNoOutput) {
  EngineOptions options = BalancedOptions(TinyModel::kQwen3Moe, 1, 4, 4);
  std::vector<Continuation> unmoved;
  RunEngine(options, [&](Leader& leader) {
    unmoved = GenerateSkewed(leader, kDecodeSteps);
    EXPECT_EQ(leader.balancer->experts_moved(), 0);
  });
  options.eplb_step_interval = 2;
  options.eplb_move_bytes = 500;
  RunEngine(options, [&](Leader& leader) {
    for (int round = 0; round < 50 && leader.balancer->experts_moved() == 0; ++round) {
      EXPECT_EQ(GenerateSkewed(leader, kDecodeSteps), unmoved);
    }
    EXPECT_GT(leader.balancer->experts_moved(), 0);
    EXPECT_EQ(GenerateSkewed(leader, kDecodeSteps), unmoved);
  });
}

// The move buffers hold old weights when the push arrives. They must not reach the new placement.
TEST(Balancer, AFreezeHoldsThePlacementAndResendsALayerThatWasPartlySent) {
  EngineOptions options = BalancedOptions(TinyModel::kQwen3Moe, 1, 4, 4);
  options.eplb_move_bytes = 64;  // A twelfth of an expert.
  RunEngine(options, [](Leader& leader) {
    GenerateSkewed(leader, /*max_tokens=*/1);
    leader.balancer->CurrentLoads().value();
    const Placement before = leader.balancer->CurrentMap().value();
    int64_t commands_at_start = 0;
    OnStepThread(leader, [&] { commands_at_start = leader.executor->step_commands(); });
    std::future<StatusOr<RebalanceResult>> result;
    const Status frozen = leader.engine->Await([&](StepContext& /*context*/) -> StatusOr<bool> {
      if (!result.valid()) result = std::async(std::launch::async, [&] { return leader.balancer->Rebalance(); });
      if (leader.executor->step_commands() < commands_at_start + 8) return false;  // A few parts have gone.
      leader.balancer->Freeze();
      RETURN_IF_ERROR(leader.executor->Call(kNegateExperts));
      return true;
    });
    EXPECT_EQ(frozen, OkStatus());
    const LogicalWeights pushed = WeightsOf(leader);
    for (int round = 0; round < 4; ++round) GenerateSkewed(leader, kDecodeSteps);
    EXPECT_EQ(leader.balancer->CurrentMap().value().layers, before.layers);

    OnStepThread(leader, [&] { leader.balancer->Thaw(); });

    EXPECT_GT(result.get().value().experts_moved, 0);
    EXPECT_TRUE(WeightsOf(leader) == pushed);
  });
}

}  // namespace
}  // namespace moiety
