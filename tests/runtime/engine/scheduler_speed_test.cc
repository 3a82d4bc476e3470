// The scheduler's time for a decode step, which it must spend while the device runs the step before.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdio>
#include <ctime>
#include <limits>

#include "runtime/engine/scheduler.h"

namespace moiety {
namespace {

double ThreadMicroseconds() {
  timespec now = {};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return 1e6 * static_cast<double>(now.tv_sec) + 1e-3 * static_cast<double>(now.tv_nsec);
}

// A scheduler whose sequences are all decoding.
class DecodingBatch {
 public:
  DecodingBatch(int sequences, int prompt_length)
      : scheduler_({1, 4096, sequences, sequences * prompt_length, 1 << 16, 50}, true),
        result_{{{.tokens = std::vector<int32_t>(sequences, 1), .logprobs = std::vector<float>(sequences)}}} {
    for (int i = 0; i < sequences; ++i) {
      Request request = {.prompt_token_ids = std::vector<int32_t>(prompt_length, i / 50), .ignore_eos = true};
      request.prompt_token_ids[0] = i % 50;
      scheduler_.Add({1, i}, request, sink_, OkStatus());
    }
    scheduler_.Plan(true);
  }

  // Times one page's worth of steps, so that every round includes the work of filling a page.
  void RunRound() {
    const double start = ThreadMicroseconds();
    for (int step = 0; step < kPageTokens; ++step) {
      ASSERT_EQ(scheduler_.Plan(true)->groups[0].sequences.size(), result_.groups[0].tokens.size());
      scheduler_.Reconcile(result_);
    }
    best_ = std::min(best_, (ThreadMicroseconds() - start) / kPageTokens);
  }

  // The best round, in the thread's own CPU time, which leaves out the time that other programs had the core.
  double microseconds_a_step() const { return best_; }

 private:
  static constexpr int kPageTokens = 16;

  std::shared_ptr<OutputSink> sink_ = std::make_shared<OutputSink>();
  Scheduler scheduler_;
  StepResult result_;
  double best_ = std::numeric_limits<double>::max();
};

constexpr int kRounds = 100;

TEST(SchedulerSpeedTest, ADecodeStepOf256SequencesIsCheap) {
#if !defined(__OPTIMIZE__) || defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
  GTEST_SKIP() << "the bound is for an optimised build without sanitizers";
#endif
  constexpr double kMostMicroseconds = 90;
  // A busy sibling of the same core can halve a thread's speed for seconds, so a slow attempt is repeated.
  double best = std::numeric_limits<double>::max();
  for (int attempt = 0; attempt < 30 && best >= kMostMicroseconds; ++attempt) {
    DecodingBatch batch(256, 2);
    for (int round = 0; round < kRounds; ++round) batch.RunRound();
    best = std::min(best, batch.microseconds_a_step());
  }
  std::printf("%.1f us of processor time a step\n", best);
  EXPECT_LT(best, kMostMicroseconds);
}

// The batches take turns and are compared with each other, so this holds in any build and on any machine.
TEST(SchedulerSpeedTest, ADecodeStepCostsTheSameForEachSequenceWhateverTheBatchAndTheContext) {
  DecodingBatch small(64, 2);
  DecodingBatch large(512, 2);
  DecodingBatch long_context(64, 3000);
  for (int round = 0; round < kRounds / 4; ++round) {
    for (DecodingBatch* batch : {&small, &large, &long_context}) batch->RunRound();
  }
  EXPECT_LT(large.microseconds_a_step() / 512, 2.5 * small.microseconds_a_step() / 64);
  EXPECT_LT(long_context.microseconds_a_step(), 2.5 * small.microseconds_a_step());
}

}  // namespace
}  // namespace moiety
