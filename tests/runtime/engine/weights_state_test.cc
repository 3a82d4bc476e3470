#include "runtime/engine/weights_state.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <random>

namespace moiety {
namespace {

using ::testing::HasSubstr;
using Condition = WeightsState::Condition;

void Push(WeightsState& state, BaseCoverage push) {
  ASSERT_TRUE(state.CheckPush(push).ok());
  state.BeginOverwrite(push);
  state.Commit(push);
}

TEST(WeightsState, RequestsQueueDuringAnOverwriteAndAreRefusedOnceItFails) {
  WeightsState state;
  state.BeginOverwrite({});
  EXPECT_EQ(state.condition(), Condition::kOverwriting);
  EXPECT_TRUE(state.refusal().ok());
  EXPECT_FALSE(state.usable() || state.CheckReadable().ok());

  state.FailOverwrite(Invalid("a NaN"));
  EXPECT_EQ(state.condition(), Condition::kHalfWritten);
  EXPECT_THAT(state.refusal().ToString(), HasSubstr("a NaN"));
  EXPECT_FALSE(state.CheckPush({.partial = true}).ok() || state.CheckPush({.has_deltas = true}).ok());

  state.BeginOverwrite({});
  EXPECT_FALSE(state.refusal().ok());
  state.Commit({});
  EXPECT_TRUE(state.usable() && state.refusal().ok());
}

TEST(WeightsState, OnlyAWholePushReplacesDummyWeights) {
  WeightsState state(/*dummy=*/true);
  EXPECT_TRUE(state.usable());
  Push(state, {.partial = true});
  EXPECT_TRUE(state.dummy());
  Push(state, {});
  EXPECT_FALSE(state.dummy());
  Push(state, {.partial = true});
  EXPECT_FALSE(state.dummy());
}

TEST(WeightsState, AHalfWrittenDraftHeadStaysSoThroughSleep) {
  WeightsState state;
  state.BeginOverwrite({.draft_head = true});
  state.FailOverwrite(Invalid("cut off"));
  state.Sleep(SleepLevel::kDiscardWeights);
  state.Wake();
  EXPECT_EQ(state.condition(), Condition::kDiscarded);
  EXPECT_THAT(state.CheckPush({}).ToString(), HasSubstr("draft head"));
  Push(state, {.draft_head = true});
  EXPECT_TRUE(state.CheckPush({}).ok());
}

// Follows three tensors through random histories: two of the model, and the draft head.
TEST(WeightsState, IsUsableExactlyWhenEveryTensorIsIntactAndAwake) {
  std::mt19937 random(5);
  const auto coin = [&random] { return random() % 2 == 0; };
  WeightsState state;
  std::array<bool, 3> intact = {true, true, true};
  bool asleep = false;
  int commits = 0;
  for (int round = 0; round < 5000; ++round) {
    const BaseCoverage push = {.partial = coin(), .draft_head = coin()};
    if (random() % 4 == 0) {
      const bool discard = coin();
      asleep ? state.Wake() : state.Sleep(discard ? SleepLevel::kDiscardWeights : SleepLevel::kMoveWeightsToHost);
      if (!asleep && discard) intact[0] = intact[1] = false;
      asleep = !asleep;
    } else if (state.CheckPush(push).ok()) {
      const bool succeeds = coin();
      state.BeginOverwrite(push);
      succeeds ? state.Commit(push) : state.FailOverwrite(Invalid("failed"));
      commits += succeeds ? 1 : 0;
      intact[0] = succeeds;
      if (!push.partial) intact[1] = succeeds;
      if (push.draft_head) intact[2] = succeeds;
    }
    ASSERT_EQ(state.usable(), intact[0] && intact[1] && intact[2] && !asleep) << "round " << round;
    ASSERT_EQ(state.CheckReadable().ok(), state.usable());
  }
  EXPECT_GT(commits, 100);
}

}  // namespace
}  // namespace moiety
