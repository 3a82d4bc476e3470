// Sample, on whole rows of logits and on shards of them.
#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>

#include "tests/kernels/sampling_reference.h"
#include "tests/kernels/shards.h"

namespace moiety::testing {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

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

constexpr int kBiases = 20;
constexpr int kBans = 6;
constexpr int kPositions = 5000;

// Each is combined with every entry of EveryKindOfParams. All the numbers are multiples of 1/8, like the logits that
// they are used with, so that sums are exact.
std::vector<void (*)(SampleRow&)> EveryKindOfAdjustment() {
  return {[](SampleRow& row) { row.params.alternatives = 1; },
          [](SampleRow& row) { row.params.alternatives = kMaxTopLogprobs; },
          [](SampleRow& row) { row.params.biases = kBiases; },
          [](SampleRow& row) { row.params.presence_penalty = 1.5F; },
          [](SampleRow& row) { row.params.frequency_penalty = -0.625F; },
          [](SampleRow& row) {
            row.params.alternatives = 30;
            row.params.biases = kBiases;
            row.params.bans = kBans;
            row.params.banned_until = row.position + row.position % 2;  // Its last position, or the first after it.
            row.params.presence_penalty = -0.25F;
            row.params.frequency_penalty = 0.75F;
          },
          [](SampleRow& row) {  // A draft.
            row.params.alternatives = 3;
            row.params.biases = kBiases;
            row.params.frequency_penalty = 2;
            row.draft_of = 0;
          }};
}

class SampleTest : public KernelTest {
 protected:
  struct Outputs {
    Tensor rows, seen, last_tokens, tokens, logprobs, biases, counts, top_tokens, top_logprobs;
    std::vector<TokenBias> host_biases;
    Tensor count_addresses;
    std::optional<Shards> shards;
  };

  int ranks_ = 1;  // How many shards the vocabulary has.
  int passes_ = 2 * FloorSearch::kPasses;

  Tensor AddressesOfRows(const View& counts) {
    std::vector<int32_t*> addresses(counts.rows);
    for (int64_t r = 0; r < counts.rows; ++r) addresses[r] = counts.Rows(r, 1).as<int32_t>();
    return Structs(addresses);
  }

  // Sequences are below rows.size(). Each has seen a random quarter of the vocabulary, and generated a third.
  // The biases and counts have one more row, for drafts to use.
  Outputs Prepare(int64_t vocabulary, const std::vector<SampleRow>& rows) {
    const int64_t count = std::ssize(rows);
    const int64_t words = CeilDiv(vocabulary, 32);
    std::vector<int32_t> seen(count * words);
    for (int32_t& word : seen) {
      const int half = Below(int64_t{1} << 32);
      word = half & Below(int64_t{1} << 32);
    }
    std::vector<int32_t> counts((count + 1) * vocabulary);
    for (int32_t& times : counts) times = std::max(Below(9) - 5, 0);
    std::vector<TokenBias> biases((count + 1) * (kBiases + kBans));
    for (size_t i = 0; i < biases.size(); ++i) {
      const bool ban = i % (kBiases + kBans) >= kBiases;
      biases[i] = {Below(vocabulary), ban ? -HUGE_VALF : static_cast<float>(Below(160) - 60) / 8};
      if (ban && i % 2 == 0) biases[i].token = biases[i - kBiases].token;
    }
    Outputs out = {Structs(rows),
                   Ints(seen, words),
                   Poisoned(DType::kI32, count, 1),
                   Poisoned(DType::kI32, count, 1),
                   Poisoned(DType::kF32, count, 1),
                   Structs(biases),
                   Ints(counts, vocabulary),
                   Poisoned(DType::kI32, count, kMaxTopLogprobs),
                   Poisoned(DType::kF32, count, kMaxTopLogprobs),
                   biases};
    out.count_addresses = AddressesOfRows(out.counts.view());
    if (ranks_ > 1) out.shards.emplace(*this, ranks_, count, vocabulary);
    return out;
  }

  void Queue(const Tensor& logits, const Outputs& out) {
    const SampleArgs args = {logits.view(),
                             out.rows.view().as<SampleRow>(),
                             out.seen.view(),
                             out.last_tokens.ints(),
                             out.tokens.ints(),
                             out.logprobs.view().as<float>(),
                             out.biases.view().Shaped(out.counts.rows(), int64_t{2} * (kBiases + kBans)),
                             out.count_addresses.view().as<int32_t*>(),
                             out.top_tokens.view(),
                             out.top_logprobs.view()};
    if (out.shards) return out.shards->Sample(args, passes_);
    backend().Sample(args);
  }

  Outputs Run(const Tensor& logits, const std::vector<SampleRow>& rows) {
    Outputs out = Prepare(logits.cols(), rows);
    Queue(logits, out);
    out.tokens.Download();
    out.logprobs.Download();
    return out;
  }

  std::vector<SampleRow> MixedRows(int count) {
    const std::vector<SamplingParams> kinds = EveryKindOfParams();
    const std::vector<int32_t> sequences = Shuffled(count);
    std::vector<SampleRow> rows(count);
    for (int r = 0; r < count; ++r) {
      const size_t kind = r % (kinds.size() + 1);
      if (kind == kinds.size()) continue;
      rows[r] = {kinds[kind], sequences[r], Below(kPositions)};
      rows[r].params.seed = RandomBits(1, Below(1 << 30));
    }
    return rows;
  }

  // MixedRows, with each kind of adjustment in turn.
  std::vector<SampleRow> AdjustedRows(int count, int vocabulary) {
    const auto kinds = EveryKindOfAdjustment();
    std::vector<SampleRow> rows = MixedRows(count);
    for (int r = 0; r < count; ++r) {
      SamplingParams& params = rows[r].params;
      kinds[r % kinds.size()](rows[r]);
      params.alternatives = std::min(params.alternatives, vocabulary);
      if (params.repetition_penalty != 1) params.repetition_penalty = params.repetition_penalty < 1 ? 0.5F : 2;
      if (rows[r].is_draft()) rows[r].draft_of = count;
    }
    return rows;
  }

  // Each log-probability must lie between that of `narrow` and that of `wide`.
  static void ExpectAlternatives(const Outputs& out, int r, const SampleRow& row, const Draw& narrow, const Draw& wide,
                                 double tolerance) {
    const int count = row.is_draft() ? 0 : row.params.alternatives;
    const std::vector<int32_t> best = Best(narrow.ranking, count);
    for (int place = 0; place < kMaxTopLogprobs; ++place) {
      const double logprob = out.top_logprobs.at(r, place);
      ASSERT_EQ(out.top_tokens.at(r, place), place < count ? best[place] : kPoison) << "place " << place;
      if (place >= count) {
        ASSERT_TRUE(std::isnan(logprob)) << "place " << place << " was written";
        continue;
      }
      const auto [least, most] = std::minmax(narrow.logprobs[best[place]], wide.logprobs[best[place]]);
      const double scale = 1 + 0x1p-20;
      ASSERT_TRUE(logprob >= least * scale - tolerance && logprob <= most / scale + tolerance)
          << "place " << place << " has " << logprob << ", want " << least << " to " << most;
      if (best[place] == out.tokens.at(r, 0)) {
        EXPECT_EQ(logprob, out.logprobs.at(r, 0));
      }
    }
  }

  void Expect(const Tensor& logits, const std::vector<SampleRow>& rows, Outputs& out) {
    constexpr double kSlack = 2e-5;
    out.tokens.Download();
    out.logprobs.Download();
    out.top_tokens.Download();
    out.top_logprobs.Download();
    Tensor want_counts = Select(out.counts, Iota(static_cast<int>(out.counts.rows())));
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
      const int table_row = row.draft_of >= 0 ? row.draft_of : row.sequence;
      const auto biases = out.host_biases.begin() + table_row * (kBiases + kBans);
      TokenHistory history = {
          std::vector<bool>(logits.cols()), {biases, biases + kBiases + kBans}, want_counts.row(table_row)};
      for (int t = 0; t < logits.cols(); ++t) history.seen[t] = (word(t) >> (t % 32) & 1) != 0;
      const Draw narrow = ReferenceDraw(logits.row(r), row, history, -kSlack);
      const bool inexact = row.params.top_p < 1 || row.params.min_p > 0;
      const Draw wide = inexact ? ReferenceDraw(logits.row(r), row, history, kSlack) : narrow;
      want_last[row.sequence] = token;
      if (token != narrow.token && token != wide.token) {
        ADD_FAILURE() << "drew " << token << ", want " << narrow.token;
        continue;
      }
      const Draw& want = token == narrow.token ? narrow : wide;
      const double moved = narrow.token == wide.token ? std::abs(narrow.logprobs[token] - wide.logprobs[token]) : 0;
      // A logit over a tiny temperature is large, and so is its rounding error.
      const double rounding = row.params.temperature > 0 ? 0x1p-19 / row.params.temperature : 0;
      EXPECT_NEAR(out.logprobs.at(r, 0), want.logprobs[token], 1e-4 + moved + rounding);
      ExpectAlternatives(out, r, row, narrow, wide, 1e-4 + rounding);
      if ((row.params.presence_penalty != 0 || row.params.frequency_penalty != 0) && row.draft_of < 0) {
        want_counts.Set(row.sequence, token, history.counts[token] + 1);
      }
      if (row.params.repetition_penalty != 1) want_seen.Set(row.sequence, token / 32, word(token) | 1 << (token % 32));
    }
    ExpectInts("last_tokens", out.last_tokens, want_last);
    ExpectSameBits("seen", out.seen, want_seen, Iota(static_cast<int>(rows.size())));
    ExpectSameBits("counts", out.counts, want_counts, Iota(static_cast<int>(out.counts.rows())));
  }

  void Check(int count, int vocabulary, bool ties, Layout layout = Layout::kDense) {
    const Tensor logits = RandomLogits(*this, count, vocabulary, ties, layout);
    const std::vector<SampleRow> rows = MixedRows(count);
    Outputs out = Run(logits, rows);
    Expect(logits, rows, out);
  }

  void CheckAdjusted(int count, int vocabulary, Layout layout = Layout::kDense) {
    const Tensor logits = RandomLogits(*this, count, vocabulary, true, layout, 0.125);
    const std::vector<SampleRow> rows = AdjustedRows(count, vocabulary);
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

TEST_P(SampleTest, BiasesPenaltiesAndAlternativesMatchTheReference) {
  CheckAdjusted(2 * 7 * 17, 37, Layout::kPadded);
  CheckAdjusted(7 * 17, 1031, Layout::kUnaligned);
  CheckAdjusted(14, gpu() ? 151936 : 20011);
  if (gpu()) CheckAdjusted(7, 400003);  // Too large for shared memory.
}

TEST_P(SampleTest, ShardsMatchTheReference) {
  for (const int ranks : {2, 3, 13}) {
    SCOPED_TRACE(absl::StrCat(ranks, " ranks"));
    ranks_ = ranks;
    Check(68, 37, false, Layout::kPadded);  // Of 13 ranks, the last has one token.
    Check(34, 1031, true);
    CheckAdjusted(7 * 17, 37);
    CheckAdjusted(7 * 17, 1031, Layout::kUnaligned);
  }
  ranks_ = 4;
  Check(17, gpu() ? 151936 : 20011, false);
  CheckAdjusted(7, gpu() ? 151936 : 5003);
  ranks_ = 2;
  if (gpu()) Check(5, 800003, false);  // Too large for shared memory.
}

TEST_P(SampleTest, ShardsDrawTheTokensThatAWholeRowDoes) {
  const Tensor logits = RandomLogits(*this, 170, 5003, false, Layout::kDense);
  std::vector<SampleRow> rows = MixedRows(170);
  for (SampleRow& row : rows) row.params.repetition_penalty = 1;
  const Outputs whole = Run(logits, rows);
  for (const int ranks : {2, 7}) {
    ranks_ = ranks;
    Outputs sharded = Run(logits, rows);
    ExpectSameBits("tokens", sharded.tokens, whole.tokens, Iota(170));
  }
}

TEST_P(SampleTest, CountsMayLieInHostMemory) {
  const Tensor logits = RandomLogits(*this, 1, 2, false, Layout::kDense);
  Outputs out = Prepare(2, {{{.temperature = 0, .frequency_penalty = 100}, 0}});
  const Buffer memory = Require(device().AllocateHost(2 * sizeof(int32_t)));
  const View counts = View::Dense(memory.get(), DType::kI32, 1, 2);
  out.count_addresses = AddressesOfRows(counts);
  counts.as<int32_t>()[0] = kPoison;
  device().Zero(counts);
  const Tensor update = Ints({1, 4}, 2);
  backend().ScatterInts(update.view(), counts.as<int32_t>());
  for (int i = 0; i < 6; ++i) Queue(logits, out);
  Require(device().Synchronize());
  EXPECT_EQ(counts.as<int32_t>()[0], 5);
  EXPECT_EQ(counts.as<int32_t>()[1], 5);
}

TEST_P(SampleTest, ABanOfEveryTokenOrOfABrokenLogitGivesNoToken) {
  constexpr int kVocabulary = 5;
  const SamplingParams params = {.alternatives = 2, .bans = kVocabulary, .banned_until = 1};
  std::vector<SampleRow> rows = {{params, 0}, {params, 1}, {params, 2}};
  rows[1].params.bans = rows[2].params.bans = kVocabulary - 1;
  Tensor logits = RandomLogits(*this, 3, kVocabulary, false, Layout::kDense);
  logits.Set(1, 0, kNan);
  logits.Upload();
  for (const int ranks : {1, 3}) {
    ranks_ = ranks;
    Outputs out = Prepare(kVocabulary, rows);
    for (size_t i = 0; i < out.host_biases.size(); ++i) {
      out.host_biases[i] = {static_cast<int32_t>(i % (kBiases + kBans) % kVocabulary), -HUGE_VALF};
    }
    out.biases = Structs(out.host_biases);
    Queue(logits, out);
    ExpectInts("tokens", out.tokens, {kNoToken, kNoToken, kVocabulary - 1});
  }
}

TEST_P(SampleTest, BrokenLogitsGiveNoToken) {
  for (const auto& [vocabulary, ranks] : {std::pair(37, 1), {49155, 1}, {37, 4}}) {
    ranks_ = ranks;
    for (SamplingParams params : {SamplingParams{}, {.temperature = 0}, {.top_p = 0.5, .top_k = 4}}) {
      Tensor logits = RandomLogits(*this, 4, vocabulary, false, Layout::kDense);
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
  for (const int ranks : {1, 4}) {
    ranks_ = ranks;
    Tensor logits = RandomLogits(*this, 34, 5003, true, Layout::kDense, 0.125);
    Outputs out = Prepare(5003, std::vector<SampleRow>(34));
    Queue(logits, out);
    const auto graph = Require(device().Capture([&] { Queue(logits, out); }));
    const std::vector<SampleRow> rows = AdjustedRows(34, 5003);
    const Tensor next = Structs(rows);
    device().Copy(next.view(), out.rows.view());
    logits.Upload();
    graph->Launch();
    Expect(logits, rows, out);
  }
}

TEST_P(SampleTest, DeterministicWhateverTheBatch) {
  UseOptions({.deterministic = true});
  const Tensor logits = RandomLogits(*this, 40, 20011, false, Layout::kDense);
  std::vector<SampleRow> rows = MixedRows(40);
  for (SampleRow& row : rows) row.params.repetition_penalty = 1;
  for (const int ranks : {1, 3}) {
    ranks_ = ranks;
    passes_ = 2 * FloorSearch::kPasses;
    const Outputs whole = Run(logits, rows);
    for (int r = 0; r < 16; ++r) {
      const Truncation truncation(rows[r].params, logits.cols());
      passes_ = std::max(truncation.passes(), truncation.any() ? 1 : 0);
      Outputs alone = Run(Select(logits, {r}), {{rows[r].params, 0, rows[r].position}});
      ExpectSameBits("tokens", alone.tokens, whole.tokens, {r});
      ExpectSameBits("logprobs", alone.logprobs, whole.logprobs, {r});
    }
  }
}

TEST_P(SampleTest, UnalignedViews) { Check(17, 1024, false, Layout::kUnaligned); }

MOIETY_ON_EACH_BACKEND(SampleTest);

}  // namespace
}  // namespace moiety::testing
