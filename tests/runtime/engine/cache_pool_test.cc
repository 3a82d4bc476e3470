// What the pools with a window, and the pool of recurrent states, hold and keep.
#include "tests/runtime/engine/dice.h"
#include "tests/runtime/engine/scheduler_rig.h"

namespace moiety {
namespace {

EngineLimits WindowedLimits(int window_pages) {
  EngineLimits limits = SmallLimits();
  limits.max_model_len = 1024;
  limits.pages = 1024;
  limits.more_pools = {{kPageSize, 32, window_pages}};
  return limits;
}

TEST(WindowPoolTest, ALongSequenceHoldsOnlyItsWindow) {
  for (const int drafts : {0, 3}) {
    EngineLimits limits = WindowedLimits(0);
    limits.draft_tokens = drafts;
    limits.more_pools[0].pages = static_cast<int>(PagesInStep(limits.more_pools[0], limits, 8));
    EXPECT_EQ(limits.more_pools[0].pages, 8 * 4 + 4);
    Rig rig(limits);
    for (int i = 0; i < 8; ++i) rig.Add(Counting(300, 300, i));
    rig.Step(60);
    EXPECT_EQ(rig.loop.scheduler().running_samples(), 8);
    rig.Finish();
    EXPECT_EQ(rig.counters().preemptions, 0);
  }
}

TEST(WindowPoolTest, WindowsThatRequestsComeBackToOutliveOthers) {
  Rig rig(WindowedLimits(32));
  const auto cached_after_another = [&rig](const Request& request) {
    rig.Add(Counting(900, 1, 20 + static_cast<int>(rig.records.size())));  // It passes through the whole pool.
    rig.Finish();
    const Record& record = rig.Add(request);
    rig.Finish();
    return record.samples[0][0].cached_tokens;
  };
  Request request = Counting(200, 100);
  const Record& first = rig.Add(request);
  rig.Finish();
  EXPECT_EQ(cached_after_another(request), 192);

  Request next_turn = request;
  for (const int32_t token : first.samples[0][0].token_ids) next_turn.prompt_token_ids.push_back(token);
  EXPECT_EQ(cached_after_another(next_turn), 288);

  // The first request to branch off finds no window there, and leaves one for the next.
  request.prompt_token_ids[100] = 0;
  EXPECT_EQ(cached_after_another(request), 0);
  request.prompt_token_ids[101] = 0;
  EXPECT_EQ(cached_after_another(request), 96);
}

EngineLimits RecurrentLimits(int states, int drafts = 0) {
  EngineLimits limits = WindowedLimits(0);
  limits.more_pools = {{64, 2, states, /*recurrent=*/true}};
  limits.max_num_batched_tokens = 200;
  limits.draft_tokens = drafts;
  return limits;
}

TEST(StatePoolTest, SamplesForkAStateAndEveryNextTurnStartsWithinASnapshotOfTheLast) {
  for (int seed = 0; seed < 40 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    // Superseded snapshots would soon fill so small a pool.
    EngineLimits limits = RecurrentLimits(20, seed % 3 == 0 ? 0 : 1 + dice.Below(15));
    limits.suffix_drafts = seed % 3 == 1;
    limits.min_draft_probability = 0.01;
    Rig rig(limits);
    Request first = Counting(1 + dice.Below(200), 200);
    first.n = 4;
    first.ignore_eos = false;
    const Record& forked = rig.Add(first);
    rig.Finish();
    EXPECT_EQ(rig.counters().cached_tokens, 3 * ((std::ssize(first.prompt_token_ids) - 1) / 64 * 64));

    std::vector<std::pair<const Record*, int>> episodes = {{&forked, 0}, {&forked, 1}, {&forked, 2}, {&forked, 3}};
    for (int turn = 0; turn < 3; ++turn) {
      std::vector<int64_t> known;
      for (auto& [record, index] : episodes) {
        Request next = record->request;
        next.n = 1;
        next.ignore_eos = dice.OneIn(2);
        for (const int32_t token : record->samples[index][0].token_ids) next.prompt_token_ids.push_back(token);
        known.push_back(std::ssize(next.prompt_token_ids));
        next.prompt_token_ids.push_back(7);
        record = &rig.Add(next);
        index = 0;
      }
      rig.Finish();
      for (size_t i = 0; i < known.size(); ++i)
        EXPECT_LE(known[i] - episodes[i].first->samples[0][0].cached_tokens, 64);
    }
  }
}

TEST(StatePoolTest, APrefillKeepsStatesWherePromptsPartAndJustBeforeItsEnd) {
  Rig rig(RecurrentLimits(12));
  const auto cached_if_changed_at = [&rig](int position) {
    Request request = Counting(515, 1);
    request.prompt_token_ids[position] = 0;
    const Record& record = rig.Add(request);
    rig.Finish();
    return record.samples[0][0].cached_tokens;
  };
  EXPECT_EQ(cached_if_changed_at(514), 0);
  EXPECT_EQ(cached_if_changed_at(513), 512);
  EXPECT_EQ(cached_if_changed_at(510), 448);
  // The first request to branch off finds no state there, and leaves one for the next.
  EXPECT_EQ(cached_if_changed_at(130), 0);
  EXPECT_EQ(cached_if_changed_at(140), 128);
}

TEST(StatePoolTest, TooFewStatesMakeSamplesWaitAndPreemptNone) {
  Rig rig(RecurrentLimits(9, 3));
  for (int i = 0; i < 8; ++i) rig.Add(Counting(100, 300, i));
  rig.Step(20);
  EXPECT_EQ(rig.loop.scheduler().running_samples(), 4);
  rig.Finish();
  EXPECT_EQ(rig.counters().preemptions, 0);
}

}  // namespace
}  // namespace moiety
