// Score, on whole rows of logits and on shards of them.
#include "tests/kernels/sampling_reference.h"
#include "tests/kernels/shards.h"

namespace moiety::testing {
namespace {

class ScoreTest : public KernelTest {
 protected:
  int ranks_ = 1;  // How many shards the vocabulary has.

  void CheckScores(int rows, int vocabulary, int n, bool ties, Layout layout = Layout::kDense) {
    const Tensor logits = RandomLogits(*this, rows, vocabulary, ties, layout);
    std::vector<int32_t> ids(rows);
    for (int32_t& id : ids) id = Below(vocabulary);
    const Tensor targets = Ints(ids);
    Tensor logprobs = Poisoned(DType::kF32, rows, 1);
    Tensor top_tokens = Poisoned(DType::kI32, rows, n);
    Tensor top_logprobs = Poisoned(DType::kF32, rows, n);
    const ScoreArgs args = {logits.view(), targets.ints(), logprobs.view().as<float>(), top_tokens.view(),
                            top_logprobs.view()};
    const Shards shards(*this, ranks_, rows, vocabulary);
    ranks_ > 1 ? shards.Score(args) : backend().Score(args);

    std::vector<Row> want(rows);
    std::vector<Row> want_tokens(rows);
    std::vector<Row> want_top(rows);
    for (int r = 0; r < rows; ++r) {
      const Row all = LogSoftmax(logits.row(r));
      const std::vector<int32_t> order = Best(all, n);
      want[r] = {all[ids[r]]};
      want_tokens[r].assign(order.begin(), order.end());
      for (int i = 0; i < n; ++i) want_top[r].push_back(all[order[i]]);
    }
    SCOPED_TRACE(absl::StrCat("vocabulary ", vocabulary));
    ExpectRows("logprobs", logprobs, 8 * Epsilon(DType::kF32), [&](int64_t r) { return want[r]; });
    ExpectRows("top_tokens", top_tokens, 0, [&](int64_t r) { return want_tokens[r]; });
    ExpectRows("top_logprobs", top_logprobs, 8 * Epsilon(DType::kF32), [&](int64_t r) { return want_top[r]; });
  }
};

TEST_P(ScoreTest, MatchesTheReference) {
  CheckScores(0, 37, 2, false);
  CheckScores(9, 101, 0, false, Layout::kPadded);
  CheckScores(300, 101, 5, false);
  CheckScores(3, 151936, kMaxTopLogprobs, false);
  if (gpu()) CheckScores(2, 400003, 3, false);
}

TEST_P(ScoreTest, TiesGoToTheLowerId) {
  CheckScores(9, 20, 20, true);
  CheckScores(9, 5003, kMaxTopLogprobs, true);
}

TEST_P(ScoreTest, ShardsMatchTheReference) {
  for (const int ranks : {2, 13}) {
    ranks_ = ranks;
    CheckScores(9, 101, 0, false, Layout::kPadded);
    CheckScores(40, 37, 37, true);
    CheckScores(3, 20011, kMaxTopLogprobs, true);
  }
  ranks_ = 20;  // A shard of one token may hold nothing above -inf.
  CheckScores(40, 20, 5, false);
}

TEST_P(ScoreTest, UnalignedViews) { CheckScores(9, 1024, 3, false, Layout::kUnaligned); }

MOIETY_ON_EACH_BACKEND(ScoreTest);

}  // namespace
}  // namespace moiety::testing
