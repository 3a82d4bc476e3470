#include "runtime/worker/worker.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <future>
#include <set>

#include "runtime/engine/sleep_commands.h"
#include "tests/ranks/thread_world.h"
#include "tests/runtime/rank/tiny_job.h"

namespace moiety {
namespace {

using ::testing::AllOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::FloatNear;
using ::testing::HasSubstr;
using ::testing::Pointwise;
using ::testing::StartsWith;

constexpr int kSteps = 5;

std::vector<Continuation> ContinueIn(const EngineOptions& options, const std::vector<std::vector<int32_t>>& prompts,
                                     int steps = kSteps) {
  std::vector<Continuation> continuations;
  RunTinyJob(options, [&](Worker& /*worker*/, Leader& leader) {
    continuations = Continue(*leader.executor, options.data_parallel_size, prompts, steps);
  });
  return continuations;
}

void ExpectClose(const std::vector<Continuation>& actual, const std::vector<Continuation>& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) {
    EXPECT_EQ(actual[i].tokens, expected[i].tokens) << "prompt " << i;
    EXPECT_THAT(actual[i].logprobs, Pointwise(FloatNear(2e-5F), expected[i].logprobs)) << "prompt " << i;
  }
}

// There are three prompts, so with DP 2 the groups have unequal batches, and with DP 4 one of them is idle.
TEST(WorkerSteps, GiveOneRanksResultsUnderEveryLayout) {
  struct Layout {
    int tp_size;
    int dp_size;
    bool expert_parallel;
    ExchangeChoice exchange = ExchangeChoice::kAuto;
  };
  for (const TinyModel model : {TinyModel::kQwen3Moe, TinyModel::kDeepSeekV3}) {
    const std::vector<Continuation> alone = ContinueIn(TinyOptions(model, 1, 1), TinyPrompts(3));
    for (const Layout& layout : std::vector<Layout>{{4, 1, false},
                                                    {2, 2, false},
                                                    {2, 1, true},
                                                    {2, 2, true, ExchangeChoice::kAllGather},
                                                    {2, 2, true, ExchangeChoice::kAllToAll},
                                                    {1, 4, true}}) {
      SCOPED_TRACE(absl::StrCat("model ", static_cast<int>(model), ", TP ", layout.tp_size, " x DP ", layout.dp_size,
                                layout.expert_parallel ? " + EP" : ""));
      EngineOptions options = TinyOptions(model, layout.tp_size, layout.dp_size);
      options.enable_expert_parallel = layout.expert_parallel;
      options.expert_exchange = layout.exchange;
      ExpectClose(ContinueIn(options, TinyPrompts(3)), alone);
    }
  }
}

// A decode step reads the KV cache and the last sampled token from the device. A prefill of the same text needs
// neither.
TEST(WorkerSteps, DecodeWhatAPrefillOfTheSameTokensWould) {
  const EngineOptions options = TinyOptions(TinyModel::kQwen3Moe, 2, 1);
  std::vector<std::vector<int32_t>> prompts = TinyPrompts(3);
  std::vector<Continuation> decoded = ContinueIn(options, prompts);
  ASSERT_EQ(decoded.size(), prompts.size());
  for (size_t i = 0; i < prompts.size(); ++i) {
    EXPECT_EQ(std::set(decoded[i].logprobs.begin(), decoded[i].logprobs.end()).size(), size_t{kSteps});
    prompts[i].insert(prompts[i].end(), decoded[i].tokens.begin(), decoded[i].tokens.end() - 1);
    decoded[i] = {{decoded[i].tokens.back()}, {decoded[i].logprobs.back()}};
  }
  ExpectClose(ContinueIn(options, prompts, /*steps=*/1), decoded);
}

// Each rank multiplies the request by its rank, and replies with that and with the sum over all ranks.
constexpr StepCommand<float, std::vector<float>> kScaleAndSum{"test: scale and sum"};
// These fail on the ranks in the request. The others reply with their rank.
constexpr StepCommand<std::vector<int>, int> kFailBetweenSteps{"test: fail between steps"};
constexpr BackgroundCommand<std::vector<int>, int> kFailInBackground{"test: fail in the background"};
constexpr BackgroundCommand<NoRequest, int> kWaitForTest{"test: wait"};

TEST(WorkerCommands, RunOnEveryRankBetweenStepsAndMayUseCollectives) {
  const EngineOptions options = TinyOptions(TinyModel::kQwen3Moe, 2, 2);
  const std::vector<Continuation> undisturbed = ContinueIn(options, TinyPrompts(3));
  const auto add_handlers = [](Worker& worker) {
    worker.commands().Add(kScaleAndSum, [&worker](float value) {
      std::vector<float> reply(2, value * static_cast<float>(worker.world().rank()));
      worker.all_ranks().Sum(View::Dense(&reply[1], DType::kF32, 1, 1));
      return reply;
    });
  };
  const auto lead = [&](Worker& /*worker*/, Leader& leader) {
    float value = 0;
    const auto call = [&] {
      ++value;
      EXPECT_THAT(leader.executor->Call(kScaleAndSum, value).value(),
                  ElementsAre(ElementsAre(0, 6 * value), ElementsAre(value, 6 * value),
                              ElementsAre(2 * value, 6 * value), ElementsAre(3 * value, 6 * value)));
    };
    EXPECT_EQ(Continue(*leader.executor, 2, TinyPrompts(3), kSteps, call), undisturbed);
  };
  RunTinyJob(options, lead, add_handlers);
}

TEST(WorkerCommands, ReportTheFirstRankThatFailedAndLeaveTheJobRunning) {
  const auto add_handlers = [](Worker& worker) {
    const auto handler = [rank = worker.world().rank()](const std::vector<int>& failing) -> StatusOr<int> {
      if (std::ranges::count(failing, rank) > 0) return absl::DataLossError("broken");
      return rank;
    };
    worker.commands().Add(kFailBetweenSteps, handler);
    worker.commands().Add(kFailInBackground, handler);
  };
  const auto check = [](const std::function<StatusOr<std::vector<int>>(const std::vector<int>&)>& call) {
    EXPECT_EQ(call({2}).status(), absl::DataLossError("rank 2: broken"));
    EXPECT_EQ(call({1, 2}).status(), absl::DataLossError("rank 1: broken"));
    EXPECT_EQ(call({0}).status(), absl::DataLossError("rank 0: broken"));
    EXPECT_EQ(call({0, 1, 2}).status(), absl::DataLossError("broken"));
    EXPECT_THAT(call({}).value(), ElementsAre(0, 1, 2));
  };
  const auto lead = [&](Worker& /*worker*/, Leader& leader) {
    check([&](const std::vector<int>& failing) { return leader.executor->Call(kFailBetweenSteps, failing); });
    check([&](const std::vector<int>& failing) { return leader.executor->Run(kFailInBackground, failing); });
  };
  RunTinyJob(TinyOptions(TinyModel::kQwen3Moe, 1, 3), lead, add_handlers);
}

TEST(WorkerCommands, InTheBackgroundHoldUpNoStepAndWaitForTheSlowestRank) {
  std::promise<void> release;
  const std::shared_future<void> released = release.get_future().share();
  const auto add_handlers = [&](Worker& worker) {
    worker.commands().Add(kWaitForTest, [released, rank = worker.world().rank()](NoRequest) {
      if (rank == 1) released.wait_for(std::chrono::seconds(30));
      return rank;
    });
  };
  const auto lead = [&](Worker& /*worker*/, Leader& leader) {
    auto replies = leader.executor->Start(kWaitForTest);
    Continue(*leader.executor, 3, TinyPrompts(3), kSteps);
    EXPECT_FALSE(IsReady(replies));
    release.set_value();
    EXPECT_THAT(replies.get().value(), ElementsAre(0, 1, 2));
  };
  RunTinyJob(TinyOptions(TinyModel::kQwen3Moe, 1, 3), lead, add_handlers);
}

// The message with which each of three ranks fails to start, when only rank 1 has `odd` for its options.
std::vector<std::string> StartUpErrors(const EngineOptions& usual, const EngineOptions& odd) {
  std::vector<std::string> errors(3);
  RunOnThreads(3, [&](World& world) {
    const StatusOr<std::unique_ptr<Worker>> worker = Worker::Load(world.rank() == 1 ? odd : usual, world);
    errors[world.rank()] = std::string((worker.ok() ? (*worker)->Start() : worker.status()).message());
  });
  return errors;
}

TEST(WorkerStartUp, FailsOnEveryRankWithTheErrorOfOne) {
  const EngineOptions usual = TinyOptions(TinyModel::kQwen3Moe, 1, 3);
  EXPECT_THAT(StartUpErrors(usual, usual), Each(""));
  EngineOptions odd = usual;
  odd.model += "/missing";
  EXPECT_THAT(StartUpErrors(usual, odd), Each(AllOf(StartsWith("rank 1: "), HasSubstr("missing"))));
  EXPECT_THAT(StartUpErrors(usual, TinyOptions(TinyModel::kDeepSeekV3, 1, 3)),
              Each(StartsWith("rank 1 sees a different checkpoint")));
}

TEST(WorkerStartUp, NamesNoRankWhenAllFailAlike) {
  EngineOptions options = TinyOptions(TinyModel::kQwen3Moe, 1, 3);
  options.max_model_len = 64;
  options.num_gpu_blocks_override = 1;
  EXPECT_THAT(StartUpErrors(options, options), Each(StartsWith("the KV cache holds 16 tokens")));
}

void SleepAndWake(Executor& executor, SleepLevel level) {
  EXPECT_EQ(executor.Call(kSleep, level), OkStatus());
  EXPECT_EQ(executor.Call(kWake, SleepingMemory::kWeights), OkStatus());
  EXPECT_EQ(executor.Call(kWake, SleepingMemory::kKvCache), OkStatus());
}

TEST(WorkerSleep, AtLevelOneKeepsTheWeightsAndDiscardsTheKvCache) {
  RunTinyJob(TinyOptions(TinyModel::kQwen3Moe, 2, 1), [](Worker& /*worker*/, Leader& leader) {
    Executor& executor = *leader.executor;
    const LogicalWeights weights = ReadLogicalWeights(executor);
    const std::vector<Continuation> before = Continue(executor, 1, TinyPrompts(2), 2);
    SleepAndWake(executor, SleepLevel::kMoveWeightsToHost);
    EXPECT_TRUE(ReadLogicalWeights(executor) == weights);
    EXPECT_EQ(Continue(executor, 1, TinyPrompts(2), 2), before);

    // A sleep after the prefill leaves the decode step nothing to attend to.
    const auto sleep = [&] { SleepAndWake(executor, SleepLevel::kMoveWeightsToHost); };
    const std::vector<Continuation> interrupted = Continue(executor, 1, TinyPrompts(2), 2, sleep);
    EXPECT_EQ(interrupted[0].logprobs[0], before[0].logprobs[0]);
    EXPECT_NE(interrupted[0].logprobs[1], before[0].logprobs[1]);
  });
}

// Trainers push no draft head, so nothing else could bring it back.
TEST(WorkerSleep, AtLevelTwoDiscardsAllWeightsButTheDraftHead) {
  EngineOptions options = TinyOptions(TinyModel::kDeepSeekV3, 2, 1);
  options.num_speculative_tokens = 1;
  RunTinyJob(options, [](Worker& /*worker*/, Leader& leader) {
    const LogicalWeights before = ReadLogicalWeights(*leader.executor);
    SleepAndWake(*leader.executor, SleepLevel::kDiscardWeights);
    int kept = 0;
    for (const auto& [name, bytes] : ReadLogicalWeights(*leader.executor)) {
      const bool in_draft_head = name.starts_with("model.layers.3.");
      kept += in_draft_head;
      EXPECT_TRUE(bytes == (in_draft_head ? before.at(name) : std::string(bytes.size(), '\0'))) << name;
    }
    EXPECT_GT(kept, 0);
  });
}

}  // namespace
}  // namespace moiety
