// Sample and Score.
#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/noise.h"
#include "tests/kernels/fixture.h"

namespace moiety::testing {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

Row LogSoftmax(Row logits) {
  const double top = *std::max_element(logits.begin(), logits.end());
  double total = 0;
  for (const double logit : logits) total += std::exp(logit - top);
  const double normaliser = top + std::log(total);
  for (double& logit : logits) logit -= normaliser;
  return logits;
}

Row Divided(Row logits, double divisor) {
  for (double& logit : logits) logit /= divisor;
  return logits;
}

// Log-probabilities after the three cuts. `slack` widens those that rounding can move.
Row Truncate(Row logits, const SamplingParams& params, double slack) {
  const auto cut_below = [&](double least) {
    for (double& logit : logits) logit = logit < least ? -HUGE_VAL : logit;
    logits = LogSoftmax(logits);
  };
  const auto sorted = [&] {
    Row best_first = logits;
    std::sort(best_first.rbegin(), best_first.rend());
    return best_first;
  };
  cut_below(params.top_k > 0 && params.top_k < std::ssize(logits) ? sorted()[params.top_k - 1] : -HUGE_VAL);
  if (params.top_p < 1) {
    double mass = 0;
    for (const double logprob : sorted()) {
      mass += std::exp(logprob);
      if (mass < params.top_p + slack) continue;
      cut_below(logprob);
      break;
    }
  }
  if (params.min_p > 0 && params.min_p <= 1) {
    const double top = *std::max_element(logits.begin(), logits.end());
    cut_below(std::min(top, top + std::log(params.min_p) - slack));
  }
  return logits;
}

struct Draw {
  int token = 0;
  double logprob = 0;
};

Draw ReferenceDraw(const Row& logits, const SampleRow& row, const std::vector<bool>& seen, double slack) {
  const SamplingParams& params = row.params;
  Row penalised = logits;
  for (size_t t = 0; t < logits.size(); ++t) {
    if (seen[t]) penalised[t] *= logits[t] > 0 ? 1.0 / params.repetition_penalty : params.repetition_penalty;
  }
  const auto best = [](const Row& values) {
    return static_cast<int>(std::ranges::max_element(values) - values.begin());
  };
  if (params.temperature == 0) return {best(penalised), LogSoftmax(logits)[best(penalised)]};

  const Row processed = Truncate(Divided(penalised, params.temperature), params, slack);
  Row noisy = processed;
  for (int t = 0; t < std::ssize(noisy); ++t) noisy[t] += GumbelNoise(NoiseKey(params.seed, row.position), t);
  const int token = best(noisy);
  if (params.logprobs_mode == LogprobsMode::kProcessed) return {token, processed[token]};
  return {token,
          LogSoftmax(Divided(logits, params.logprobs_mode == LogprobsMode::kRaw ? 1 : params.temperature))[token]};
}

// Penalties beside a cut are powers of two, so that rounding neither makes nor breaks a tie.
std::vector<SamplingParams> EveryKindOfParams() {
  return {{},
          {.temperature = 0},
          {.temperature = 0, .repetition_penalty = 3},
          {.temperature = 0.7F, .top_k = 5},
          {.top_k = 1},
          {.top_k = 1000},
          {.top_k = 1 << 30},
          {.temperature = 1.3F, .top_p = 0.9F},
          {.top_p = 1e-6F},
          {.min_p = 0.05F},
          {.min_p = 1},
          {.temperature = 1e-4F},
          {.temperature = 0.8F, .repetition_penalty = 1.5F},
          {.temperature = 2, .top_p = 0.7F, .min_p = 0.01F, .repetition_penalty = 0.5F, .top_k = 20},
          {.temperature = 0.6F, .repetition_penalty = 2, .top_k = 9, .logprobs_mode = LogprobsMode::kTemperature},
          {.temperature = 0.6F, .top_p = 0.5F, .repetition_penalty = 2, .logprobs_mode = LogprobsMode::kRaw}};
}

class SampleTest : public KernelTest {
 protected:
  struct Outputs {
    Tensor rows, seen, last_tokens, tokens, logprobs;
  };

  // Sequences are below rows.size(). Each has seen a random quarter of the vocabulary.
  Outputs Prepare(int64_t vocabulary, const std::vector<SampleRow>& rows) {
    const int64_t count = std::ssize(rows);
    const int64_t words = CeilDiv(vocabulary, 32);
    std::vector<int32_t> seen(count * words);
    for (int32_t& word : seen) {
      const int half = Below(int64_t{1} << 32);
      word = half & Below(int64_t{1} << 32);
    }
    return {Structs(rows), Ints(seen, words), Poisoned(DType::kI32, count, 1), Poisoned(DType::kI32, count, 1),
            Poisoned(DType::kF32, count, 1)};
  }

  void Queue(const Tensor& logits, const Outputs& out) {
    backend().Sample({logits.view(), out.rows.view().as<SampleRow>(), out.seen.view(), out.last_tokens.ints(),
                      out.tokens.ints(), out.logprobs.view().as<float>()});
  }

  Outputs Run(const Tensor& logits, const std::vector<SampleRow>& rows) {
    Outputs out = Prepare(logits.cols(), rows);
    Queue(logits, out);
    out.tokens.Download();
    out.logprobs.Download();
    return out;
  }

  // With `ties`, logits come in coarse steps. Some are always -inf.
  Tensor RandomLogits(int rows, int vocabulary, bool ties, Layout layout) {
    Tensor logits(device(), DType::kF32, rows, vocabulary, layout);
    for (int r = 0; r < rows; ++r) {
      for (int t = 0; t < vocabulary; ++t) {
        const double value = 2 * (Noise() + Noise() + Noise());
        logits.Set(r, t, t % 11 == 7 ? -HUGE_VAL : ties ? std::round(value) : value);
      }
    }
    logits.Upload();
    return logits;
  }

  std::vector<SampleRow> MixedRows(int count) {
    const std::vector<SamplingParams> kinds = EveryKindOfParams();
    const std::vector<int32_t> sequences = Shuffled(count);
    std::vector<SampleRow> rows(count);
    for (int r = 0; r < count; ++r) {
      const size_t kind = r % (kinds.size() + 1);
      if (kind == kinds.size()) continue;
      rows[r] = {kinds[kind], sequences[r], Below(5000)};
      rows[r].params.seed = RandomBits(1, Below(1 << 30));
    }
    return rows;
  }

  void Expect(const Tensor& logits, const std::vector<SampleRow>& rows, Outputs& out) {
    constexpr double kSlack = 2e-5;
    out.tokens.Download();
    out.logprobs.Download();
    std::vector<int32_t> want_last(rows.size(), kPoison);
    Tensor want_seen = Select(out.seen, Iota(static_cast<int>(rows.size())));
    for (int r = 0; r < std::ssize(rows); ++r) {
      SCOPED_TRACE(absl::StrCat("vocabulary ", logits.cols(), ", row ", r, " of ", rows.size()));
      const SampleRow& row = rows[r];
      const int token = static_cast<int>(out.tokens.at(r, 0));
      if (row.sequence < 0) {
        EXPECT_TRUE(token == kPoison && std::isnan(out.logprobs.at(r, 0))) << "padding was written";
        continue;
      }
      const auto word = [&](int t) { return static_cast<int32_t>(want_seen.at(row.sequence, t / 32)); };
      std::vector<bool> seen(logits.cols());
      for (int t = 0; t < logits.cols(); ++t) seen[t] = (word(t) >> (t % 32) & 1) != 0;
      const Draw narrow = ReferenceDraw(logits.row(r), row, seen, -kSlack);
      const bool inexact = row.params.top_p < 1 || row.params.min_p > 0;
      const Draw wide = inexact ? ReferenceDraw(logits.row(r), row, seen, kSlack) : narrow;
      want_last[row.sequence] = token;
      if (token != narrow.token && token != wide.token) {
        ADD_FAILURE() << "drew " << token << ", want " << narrow.token;
        continue;
      }
      const Draw& want = token == narrow.token ? narrow : wide;
      const double moved = narrow.token == wide.token ? std::abs(narrow.logprob - wide.logprob) : 0;
      // A logit over a tiny temperature is large, and so is its rounding error.
      const double rounding = row.params.temperature > 0 ? 0x1p-19 / row.params.temperature : 0;
      EXPECT_NEAR(out.logprobs.at(r, 0), want.logprob, 1e-4 + moved + rounding);
      if (row.params.repetition_penalty != 1) want_seen.Set(row.sequence, token / 32, word(token) | 1 << (token % 32));
    }
    ExpectInts("last_tokens", out.last_tokens, want_last);
    ExpectSameBits("seen", out.seen, want_seen, Iota(static_cast<int>(rows.size())));
  }

  void Check(int count, int vocabulary, bool ties, Layout layout = Layout::kDense) {
    const Tensor logits = RandomLogits(count, vocabulary, ties, layout);
    const std::vector<SampleRow> rows = MixedRows(count);
    Outputs out = Run(logits, rows);
    Expect(logits, rows, out);
  }
};

TEST_P(SampleTest, MatchesTheReference) {
  Check(0, 50, false);
  Check(17, 1, false);
  Check(170, 37, false, Layout::kPadded);
  Check(68, 1031, false);
  Check(1, 49155, false);
  Check(17, gpu() ? 151936 : 49155, false);
  if (gpu()) Check(5, 400003, false);  // Too large for shared memory.
}

TEST_P(SampleTest, CutsKeepTies) {
  Check(170, 37, true);
  Check(34, 5003, true);
}

TEST_P(SampleTest, BrokenLogitsGiveNoToken) {
  for (const int vocabulary : {37, 49155}) {
    for (SamplingParams params : {SamplingParams{}, {.temperature = 0}, {.top_p = 0.5, .top_k = 4}}) {
      Tensor logits = RandomLogits(4, vocabulary, false, Layout::kDense);
      logits.Set(0, vocabulary - 1, kNan);
      logits.Set(1, 3, HUGE_VAL);
      for (int t = 0; t < vocabulary; ++t) {
        logits.Set(2, t, -HUGE_VAL);
        logits.Set(3, t, t == 20 ? -1e30 : -HUGE_VAL);
      }
      logits.Upload();
      Outputs out = Run(logits, {{params, 0}, {params, 1}, {params, 2}, {params, 3}});
      ExpectInts("tokens", out.tokens, {kNoToken, kNoToken, kNoToken, 20});
    }
  }
}

TEST_P(SampleTest, DrawsFollowTheDistribution) {
  constexpr int kDraws = 20000;
  constexpr int kVocabulary = 12;
  const Tensor one = Random(DType::kF32, 1, kVocabulary);
  for (const bool by_seed : {true, false}) {
    const SamplingParams params = {.temperature = 0.8F, .top_k = 9};
    std::vector<SampleRow> rows(kDraws, {params});
    for (int r = 0; r < kDraws; ++r) {
      rows[r].sequence = r;
      rows[r].params.seed = by_seed ? r : 7;
      rows[r].position = by_seed ? 7 : r;
    }
    const Outputs out = Run(Select(one, std::vector<int32_t>(kDraws, 0)), rows);
    Row counts(kVocabulary);
    for (int r = 0; r < kDraws; ++r) ++counts.at(static_cast<size_t>(out.tokens.at(r, 0)));
    const Row logprobs = Truncate(Divided(one.row(0), params.temperature), params, 0);
    for (int t = 0; t < kVocabulary; ++t) {
      const double expected = kDraws * std::exp(logprobs[t]);
      EXPECT_NEAR(counts[t], expected, 4 * std::sqrt(expected)) << "token " << t;
    }
  }
}

TEST_P(SampleTest, GraphFollowsNewParams) {
  Tensor logits = RandomLogits(17, 5003, false, Layout::kDense);
  Outputs out = Prepare(5003, std::vector<SampleRow>(17));
  Queue(logits, out);
  const auto graph = Require(device().Capture([&] { Queue(logits, out); }));
  const std::vector<SampleRow> rows = MixedRows(17);
  const Tensor next = Structs(rows);
  device().Copy(next.view(), out.rows.view());
  logits.Upload();
  graph->Launch();
  Expect(logits, rows, out);
}

TEST_P(SampleTest, DeterministicWhateverTheBatch) {
  UseOptions({.deterministic = true});
  const Tensor logits = RandomLogits(40, 20011, false, Layout::kDense);
  std::vector<SampleRow> rows = MixedRows(40);
  for (SampleRow& row : rows) row.params.repetition_penalty = 1;
  const Outputs whole = Run(logits, rows);
  for (int r = 0; r < 16; ++r) {
    Outputs alone = Run(Select(logits, {r}), {{rows[r].params, 0, rows[r].position}});
    ExpectSameBits("tokens", alone.tokens, whole.tokens, {r});
    ExpectSameBits("logprobs", alone.logprobs, whole.logprobs, {r});
  }
}

TEST_P(SampleTest, UnalignedViews) { Check(17, 1024, false, Layout::kUnaligned); }

MOIETY_ON_EACH_BACKEND(SampleTest);

class ScoreTest : public SampleTest {
 protected:
  void CheckScores(int rows, int vocabulary, int n, bool ties, Layout layout = Layout::kDense) {
    const Tensor logits = RandomLogits(rows, vocabulary, ties, layout);
    std::vector<int32_t> ids(rows);
    for (int32_t& id : ids) id = Below(vocabulary);
    const Tensor targets = Ints(ids);
    Tensor logprobs = Poisoned(DType::kF32, rows, 1);
    Tensor top_tokens = Poisoned(DType::kI32, rows, n);
    Tensor top_logprobs = Poisoned(DType::kF32, rows, n);
    backend().Score(
        {logits.view(), targets.ints(), logprobs.view().as<float>(), top_tokens.view(), top_logprobs.view()});

    std::vector<Row> want(rows);
    std::vector<Row> want_tokens(rows);
    std::vector<Row> want_top(rows);
    for (int r = 0; r < rows; ++r) {
      const Row all = LogSoftmax(logits.row(r));
      std::vector<int32_t> order = Iota(vocabulary);
      std::partial_sort(order.begin(), order.begin() + n, order.end(),
                        [&](int a, int b) { return all[a] != all[b] ? all[a] > all[b] : a < b; });
      want[r] = {all[ids[r]]};
      want_tokens[r].assign(order.begin(), order.begin() + n);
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
  CheckScores(9, 20, kMaxTopLogprobs, true);
  CheckScores(9, 5003, kMaxTopLogprobs, true);
}

TEST_P(ScoreTest, UnalignedViews) { CheckScores(9, 1024, 3, false, Layout::kUnaligned); }

MOIETY_ON_EACH_BACKEND(ScoreTest);

}  // namespace
}  // namespace moiety::testing
