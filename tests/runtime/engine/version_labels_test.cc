// Which weights compute a running sample across a commit, and which versions its output names.
#include <gtest/gtest.h>

#include <set>

#include "tests/runtime/engine/dice.h"
#include "tests/runtime/engine/scheduler_rig.h"

namespace moiety {
namespace {

TEST(VersionLabelsTest, ACommitDecidesWhichVersionsARunningRequestSees) {
  for (const RunningPolicy running : {RunningPolicy::kFinish, RunningPolicy::kKeep, RunningPolicy::kRecompute}) {
    EngineLimits limits = SmallLimits();
    limits.max_num_seqs = 1;
    Rig rig(limits);
    rig.model.mixed_allowed = running == RunningPolicy::kKeep;
    rig.adapters.Push("a");
    Request request = Counting(20, 30);
    request.adapter = "a";
    const Record& started = rig.Add(request);
    const Record& queued = rig.Add(request);
    rig.Step(10);
    const int64_t launched = rig.counters().steps;
    rig.adapters.Push("a");
    rig.loop.AdapterChanged("a", running);
    rig.Finish();
    const std::vector<VersionSpan>& spans = started.samples[0][0].versions;
    EXPECT_EQ(spans.front().versions.adapter, 1);
    EXPECT_EQ(spans.front().end, running == RunningPolicy::kFinish ? 30 : launched);
    EXPECT_EQ(queued.samples[0][0].versions[0].versions.adapter, 2);
    EXPECT_EQ(queued.samples[0][0].cached_tokens, running == RunningPolicy::kRecompute ? 16 : 0);
  }
}

// Ten steps of prefill, for one sample at a time.
struct SlowPrefill : Rig {
  static EngineLimits Limits() {
    EngineLimits limits = SmallLimits();
    limits.max_num_seqs = 1;
    limits.max_num_batched_tokens = 4;
    return limits;
  }

  explicit SlowPrefill(int n) : Rig(Limits()) {
    model.mixed_allowed = true;
    Request request = Counting(40, 5);
    request.n = n;
    request.prompt_logprobs = 2;
    request.return_routed_experts = true;
    Add(request);
  }
};

TEST(VersionLabelsTest, APromptsScoresAndRoutesAreOfTheSamplesFirstVersion) {
  for (const RunningPolicy running : {RunningPolicy::kKeep, RunningPolicy::kRecompute}) {
    for (int steps = 1; steps < 25; ++steps) {
      SCOPED_TRACE(steps);
      SlowPrefill rig(3);
      for (const int wait : {steps, 3}) {
        rig.Step(wait);
        rig.CommitBase(running);
      }
      rig.Finish();
    }
  }
}

TEST(VersionLabelsTest, CommitsThatKeepCachesDoNotStarveAPrefill) {
  SlowPrefill rig(2);
  rig.model.weights_show = false;
  for (int commits = 0; commits < 20; ++commits) {
    rig.Step(3);
    rig.CommitBase(RunningPolicy::kKeep);
  }
  EXPECT_TRUE(rig.records[0].done);
  rig.Finish();
}

TEST(VersionLabelsTest, ASampleNamesExactlyTheVersionsThatComputedItsPrompt) {
  int mixed_prompts = 0;
  for (int seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    SlowPrefill rig(1 + dice.Below(3));
    const Record& record = rig.records[0];
    while (!record.done) {
      rig.Step(1 + dice.Below(6));
      rig.CommitBase(dice.OneIn(8) ? RunningPolicy::kRecompute : RunningPolicy::kKeep);
    }
    for (const std::vector<Output>& outputs : record.samples) {
      const Output& output = outputs.at(0);
      std::set<int64_t> named;
      for (const VersionSpan& span : output.versions) {
        if (span.start == 0) named.insert(span.versions.base);
      }
      // The fake model's scores and routes depend on its weights, so each row gives away the version that computed it.
      const std::vector<int32_t>& prompt = record.request.prompt_token_ids;
      std::set<int64_t> used;
      uint64_t context = 0;
      for (size_t at = 0; at < prompt.size(); ++at) {
        context = fake::Extend(context, prompt[at]);
        const auto computed_it = [&](int64_t base) {
          const uint64_t shown = context ^ fake::WeightsOf({base});
          bool same = at + 1 == prompt.size() || output.prompt_logprobs[at] == fake::Score(shown, prompt[at + 1]);
          for (int i = 0; i < 4; ++i) same &= output.routed_experts[4 * at + i] == fake::Route(shown, i);
          return same;
        };
        const auto version = std::ranges::find_if(named, computed_it);
        ASSERT_NE(version, named.end()) << "position " << at << " comes from a version that the sample does not name";
        used.insert(*version);
      }
      EXPECT_EQ(used, named);
      mixed_prompts += named.size() > 1 ? 1 : 0;
    }
  }
  EXPECT_GT(mixed_prompts, 50);
}

TEST(VersionLabelsTest, ASampleNamesTheVersionThatBeganToRecomputeItsCacheIfThatCacheIsKept) {
  for (const RunningPolicy second : {RunningPolicy::kKeep, RunningPolicy::kRecompute}) {
    SlowPrefill rig(1);
    rig.Step(12);
    rig.CommitBase(RunningPolicy::kRecompute);
    rig.Step(5);
    rig.CommitBase(second);
    rig.Finish();
    std::vector<int64_t> named;
    for (const VersionSpan& span : rig.records[0].samples[0][0].versions) named.push_back(span.versions.base);
    EXPECT_EQ(named, (second == RunningPolicy::kKeep ? std::vector<int64_t>{0, 1, 2} : std::vector<int64_t>{0, 2}));
  }
}

TEST(VersionLabelsTest, AnAbortingCommitKeepsTheTokensSoFarAndSparesTheQueue) {
  EngineLimits limits = SmallLimits();
  limits.max_num_seqs = 1;
  Rig rig(limits);
  const Record& started = rig.Add(Counting(20, 30));
  const Record& queued = rig.Add(Counting(20, 30));
  rig.Step(5);
  rig.CommitBase(RunningPolicy::kAbort);
  rig.Finish();
  EXPECT_EQ(started.samples[0][0].token_ids.size(), 4);
  EXPECT_EQ(queued.samples[0][0].finish_reason, FinishReason::kLength);
}

}  // namespace
}  // namespace moiety
