#include "runtime/worker/background.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <chrono>
#include <future>
#include <new>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "runtime/engine/executor.h"
#include "tests/ranks/thread_world.h"

namespace moiety {
namespace {

using ::testing::ElementsAre;

struct Echo {
  std::string text;
  std::vector<int> delays_us;  // For each rank.
};

constexpr BackgroundCommand<Echo, std::string> kEcho{"echo"};
constexpr BackgroundCommand<NoRequest, int> kWaitForGate{"wait for gate"};
constexpr BackgroundCommand<NoRequest> kOpenGate{"open gate"};
constexpr BackgroundCommand<int> kFailFromRank{"fail from rank"};
constexpr BackgroundCommand<NoRequest> kExhaustMemory{"exhaust memory"};

// An executor that has no step thread at all.
class BackgroundOnly final : public Executor {
 public:
  BackgroundOnly(World& world, const CommandTable& commands) : dispatcher_(world, commands) {}

  void Launch(const StepPlan&) override { ADD_FAILURE(); }
  StepResult Collect() override { return {}; }

 private:
  EncodedReplies CallEncoded(const char*, std::string) override { return absl::UnimplementedError("no steps"); }
  void StartEncoded(const char* name, std::string request, Completion done) override {
    dispatcher_.Start(name, std::move(request), std::move(done));
  }

  BackgroundDispatcher dispatcher_;
};

// Runs `lead` on the first of three ranks.
void OnThreeRanks(const std::function<void(Executor&)>& lead) {
  RunOnThreads(3, [&lead](World& world) {
    const int rank = world.rank();
    std::atomic<bool> gate_open = false;
    CommandTable commands;
    commands.Add(kEcho, [rank](const Echo& echo) {
      std::this_thread::sleep_for(std::chrono::microseconds(echo.delays_us[rank]));
      return absl::StrCat(echo.text, "@", rank);
    });
    commands.Add(kWaitForGate, [&gate_open, rank](NoRequest) {
      gate_open.wait(false);
      return rank;
    });
    commands.Add(kOpenGate, [&gate_open](NoRequest) {
      gate_open = true;
      gate_open.notify_all();
      return OkStatus();
    });
    commands.Add(kFailFromRank, [rank](int first) { return rank >= first ? absl::NotFoundError("gone") : OkStatus(); });
    commands.Add(kExhaustMemory, [](NoRequest) -> Status { throw std::bad_alloc(); });
    if (rank != 0) return ServeBackgroundCommands(world, commands);
    BackgroundOnly executor(world, commands);
    lead(executor);
  });
}

TEST(BackgroundCommands, RepliesFindTheirCommandWhateverOrderTheyComeIn) {
  OnThreeRanks([](Executor& executor) {
    std::vector<std::jthread> callers;
    callers.reserve(4);
    for (int caller = 0; caller < 4; ++caller) {
      callers.emplace_back([&executor, caller] {
        std::mt19937 random(caller);
        const auto delay = [&random] { return static_cast<int>(random() % 2000); };
        for (int round = 0; round < 25; ++round) {
          const std::string text = absl::StrCat(caller, ".", round);
          EXPECT_THAT(executor.Run(kEcho, {text, {delay(), delay(), delay()}}).value(),
                      ElementsAre(text + "@0", text + "@1", text + "@2"));
        }
      });
    }
  });
}

TEST(BackgroundCommands, ASlowCommandHoldsUpNoOther) {
  OnThreeRanks([](Executor& executor) {
    auto waiting = executor.Start(kWaitForGate);
    EXPECT_TRUE(executor.Run(kEcho, {"x", {0, 0, 0}}).ok());
    EXPECT_FALSE(IsReady(waiting));
    executor.Start(kOpenGate);
    EXPECT_THAT(waiting.get().value(), ElementsAre(0, 1, 2));
  });
}

TEST(BackgroundCommands, AnErrorNamesItsRankUnlessAllHaveIt) {
  OnThreeRanks([](Executor& executor) {
    EXPECT_EQ(executor.Run(kFailFromRank, 0), absl::NotFoundError("gone"));
    EXPECT_EQ(executor.Run(kFailFromRank, 1), absl::NotFoundError("rank 1: gone"));
    EXPECT_TRUE(executor.Run(kFailFromRank, 3).ok());
    EXPECT_TRUE(absl::IsResourceExhausted(executor.Run(kExhaustMemory)));
  });
}

TEST(BackgroundCommands, ShuttingDownWaitsForCommandsUnderWay) {
  std::future<CommandResult<std::string>> late;
  OnThreeRanks([&late](Executor& executor) { late = executor.Start(kEcho, {"late", {0, 0, 30000}}); });
  ASSERT_TRUE(IsReady(late));
  EXPECT_EQ(late.get().value().back(), "late@2");
}

}  // namespace
}  // namespace moiety
