#include "runtime/engine/engine.h"

#include <gmock/gmock.h>

#include <atomic>
#include <future>
#include <thread>

#include "tests/runtime/engine/fake_model.h"

namespace moiety {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

class EngineTest : public ::testing::Test {
 protected:
  EngineTest() {
    engine_.AddHook([this](StepContext&) { return ++hook_calls_ < 5; });
    engine_.AddSleepHook([this](SleepLevel) { ++sleep_hook_calls_; });
    engine_.AddSleepGuard([this] { return may_sleep_ ? OkStatus() : Invalid("not now"); });
    engine_.AddSleepHook([this](SleepLevel) { ++sleep_hook_calls_; });
    thread_ = std::thread([this] { engine_.Run(); });
  }
  ~EngineTest() override {
    engine_.Stop();
    thread_.join();
  }

  static Request Short(int n = 1) { return {.id = "x", .prompt_token_ids = {1, 2, 3}, .max_tokens = 20, .n = n}; }

  // Its last output.
  std::future<Output> Submit(const Request& request) {
    const auto last = std::make_shared<std::promise<Output>>();
    const StatusOr<uint64_t> ticket = engine_.Submit({request}, [last](Output output) {
      if (output.last) last->set_value(std::move(output));
    });
    if (!ticket.ok()) last->set_value({.error = ticket.status()});
    return last->get_future();
  }

  EngineLimits limits_ = {1, 64, 4, 32, 16, 50};
  fake::Adapters adapters_{0};
  fake::Model model_{limits_, adapters_};
  Engine engine_{limits_, {.max_queued_requests = 8}, model_};
  std::atomic<int> hook_calls_ = 0;
  std::atomic<bool> may_sleep_ = true;
  std::atomic<int> sleep_hook_calls_ = 0;
  std::thread thread_;
};

TEST_F(EngineTest, AnIdleLoopRunsHooksOnlyWhileTheyAskOrWhenWoken) {
  while (hook_calls_ < 5) std::this_thread::yield();
  std::this_thread::sleep_for(std::chrono::milliseconds(30));
  EXPECT_EQ(hook_calls_, 5);
  EXPECT_TRUE(engine_.executor().Run(BackgroundCommand<NoRequest>{"any"}).ok());
  while (hook_calls_ < 6) std::this_thread::yield();
}

TEST_F(EngineTest, AnIdleLoopWakesAtTheTimeAsked) {
  const auto time = std::chrono::steady_clock::now() + std::chrono::milliseconds(50);
  engine_.Post([this, time](StepContext&) { engine_.WakeAt(time); });
  EXPECT_TRUE(engine_.Await([time](StepContext&) { return std::chrono::steady_clock::now() >= time; }).ok());
}

TEST_F(EngineTest, AwaitReturnsAfterTheStepThatFulfilsItsCondition) {
  std::future<Status> waited = std::async(std::launch::async, [this] {
    return engine_.Await([](StepContext& context) { return context.steps() > 0 && context.drained(); });
  });
  EXPECT_TRUE(Submit(Short()).get().error.ok());
  EXPECT_TRUE(waited.get().ok());
}

TEST_F(EngineTest, NoSleepHookRunsUnlessEveryGuardAgrees) {
  may_sleep_ = false;
  EXPECT_THAT(engine_.Sleep(2).ToString(), HasSubstr("not now"));
  EXPECT_EQ(sleep_hook_calls_, 0);
  EXPECT_TRUE(Submit(Short()).get().error.ok());
  may_sleep_ = true;
  EXPECT_TRUE(engine_.Sleep(2).ok());
  EXPECT_EQ(sleep_hook_calls_, 2);
}

TEST_F(EngineTest, SleepWaitsForAReaderOfTheWeightsWhileStepsGoOn) {
  std::future<Status> slept;
  const Status read = engine_.ReadBase([&](const BaseStatus&) {
    slept = std::async(std::launch::async, [this] { return engine_.Sleep(1); });
    EXPECT_EQ(slept.wait_for(std::chrono::milliseconds(30)), std::future_status::timeout);
    return Submit(Short()).get().error;
  });
  EXPECT_TRUE(read.ok() && slept.get().ok());
  EXPECT_THAT(engine_.ReadBase([](const BaseStatus&) { return OkStatus(); }).ToString(), HasSubstr("asleep"));
}

TEST_F(EngineTest, AFullQueueRefusesUntilThereIsRoom) {
  ASSERT_TRUE(engine_.Pause().ok());
  std::future<Output> queued = Submit(Short(8));
  EXPECT_TRUE(absl::IsResourceExhausted(Submit(Short()).get().error));
  EXPECT_EQ(engine_.Abort({"y"}).value(), 0);
  EXPECT_EQ(engine_.status().waiting, 8);
  EXPECT_EQ(engine_.Abort({"x"}).value(), 1);
  EXPECT_EQ(queued.get().finish_reason, FinishReason::kAbort);
  ASSERT_TRUE(engine_.Resume().ok());
  EXPECT_EQ(Submit(Short(8)).get().finish_reason, FinishReason::kLength);
}

TEST_F(EngineTest, DeepSleepRefusesUntilWeightsArrive) {
  ASSERT_TRUE(engine_.Sleep(2).ok());
  EXPECT_THAT(Submit(Short()).get().error.ToString(), HasSubstr("asleep"));
  EXPECT_THAT(engine_.WakeUp({"weight"}).ToString(), HasSubstr("did you mean"));
  ASSERT_TRUE(engine_.WakeUp({"weights"}).ok() && engine_.WakeUp({}).ok());
  EXPECT_THAT(model_.commands, ElementsAre(kCheckSleep.name, kSleep.name, kWake.name, kWake.name));
  EXPECT_THAT(Submit(Short()).get().error.ToString(), HasSubstr("push all base weights"));
  engine_.Post([](StepContext& context) {
    context.BeginOverwrite({});
    context.CommitBase({}, 0, RunningPolicy::kKeep);
  });
  EXPECT_TRUE(Submit(Short()).get().error.ok());
}

TEST_F(EngineTest, StoppingAnswersEveryRequestAndCall) {
  ASSERT_TRUE(engine_.Pause().ok());
  std::future<Output> queued = Submit(Short());
  std::future<Status> waited =
      std::async(std::launch::async, [this] { return engine_.Await([](StepContext&) { return false; }); });
  engine_.Stop();
  EXPECT_TRUE(absl::IsUnavailable(waited.get()));
  EXPECT_TRUE(absl::IsUnavailable(queued.get().error));
  EXPECT_TRUE(absl::IsUnavailable(Submit(Short()).get().error));
  EXPECT_TRUE(absl::IsUnavailable(engine_.Resume()));
}

TEST_F(EngineTest, ManyThreadsSubmitAndCancel) {
  std::vector<std::thread> clients;
  clients.reserve(4);
  for (int client = 0; client < 4; ++client) {
    clients.emplace_back([this] {
      for (int round = 0; round < 50; ++round) {
        std::future<Output> last = Submit(Short(2));
        if (round % 3 == 0) engine_.Cancel(round);
        EXPECT_TRUE(last.get().error.ok());
      }
    });
  }
  for (std::thread& client : clients) client.join();
  EXPECT_EQ(engine_.status().counters.finished_samples, 400);
  EXPECT_EQ(engine_.status().used_pages, 0);
}

}  // namespace
}  // namespace moiety
