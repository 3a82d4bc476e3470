// AppendIndexKeys, Select and GatheredAttention. Their caches are plain rows, so the tests fill them directly.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

#include "tests/kernels/attention_reference.h"

namespace moiety::testing {
namespace {

// Decode rows, then one span of sequence 0.
class SparseStep {
 public:
  SparseStep(Rig& rig, std::vector<Token> decode, int first_position, int span_rows)
      : tokens_(std::move(decode)), decode_rows_(static_cast<int>(tokens_.size())) {
    if (span_rows > 0) spans_.push_back({decode_rows_, span_rows, first_position});
    for (int i = 0; i < span_rows; ++i) tokens_.push_back({0, first_position + i});
    device_spans_ = rig.Structs(spans_);
    positions_ = rig.Poisoned(DType::kI32, rows(), 1);
    sequences_ = rig.Poisoned(DType::kI32, rows(), 1);
    Replace(tokens_);
  }

  void Replace(const std::vector<Token>& tokens) {
    tokens_ = tokens;
    for (int r = 0; r < rows(); ++r) {
      positions_.Set(r, 0, tokens_[r].position);
      sequences_.Set(r, 0, tokens_[r].sequence);
    }
    positions_.Upload();
    sequences_.Upload();
  }

  int rows() const { return static_cast<int>(tokens_.size()); }
  Token operator[](int64_t row) const { return tokens_[row]; }
  AttentionBatch batch() const {
    return {decode_rows_, spans_, device_spans_.view().as<PrefillSpan>(), positions_.ints(), sequences_.ints()};
  }

 private:
  std::vector<Token> tokens_;
  int decode_rows_;
  std::vector<PrefillSpan> spans_;
  Tensor device_spans_, positions_, sequences_;
};

struct Paging {
  int tokens_per_entry = 1;
  int entries_per_page = kPageSize;
};

// Three sequences' entries in shuffled pages.
class EntryCache {
 public:
  // The page table has room for `most_tokens`, and only the pages of the first `tokens` exist.
  EntryCache(Rig& rig, Paging paging, int width, int tokens, int most_tokens = 0) : paging_(paging) {
    const int page_tokens = paging.tokens_per_entry * paging.entries_per_page;
    const auto pages = static_cast<int>(CeilDiv(tokens, page_tokens));
    const std::vector<int32_t> order = rig.Shuffled(kSequences * pages);
    table_ = Tensor(rig.device(), DType::kI32, kSequences, CeilDiv(std::max(tokens, most_tokens), page_tokens),
                    Layout::kPadded);
    for (int i = 0; i < kSequences * pages; ++i) table_.Set(i / pages, i % pages, order[i]);
    table_.Upload();
    entries_ = rig.Random(rig.activations(), std::ssize(order) * paging.entries_per_page, width);
  }

  PagedEntries paged() const {
    return {entries_.view(), table_.view(), paging_.tokens_per_entry, paging_.entries_per_page};
  }
  int Visible(Token token) const { return token.sequence < 0 ? 0 : (token.position + 1) / paging_.tokens_per_entry; }
  int RowOf(int sequence, int entry) const {
    const int size = paging_.entries_per_page;
    return static_cast<int>(table_.at(sequence, entry / size)) * size + entry % size;
  }
  Row Entry(int sequence, int entry) const { return entries_.row(RowOf(sequence, entry)); }
  Tensor& entries() { return entries_; }

  void FreeBefore(int sequence, int entry) {
    for (int page = 0; page < entry / paging_.entries_per_page; ++page) table_.Set(sequence, page, kPoison);
    table_.Upload();
  }

 private:
  static constexpr int kSequences = 3;

  Paging paging_;
  Tensor table_;
  Tensor entries_;
};

Row Part(const Row& row, int64_t index, int64_t width) {
  return {row.begin() + index * width, row.begin() + (index + 1) * width};
}

class IndexKeysTest : public KernelTest {
 protected:
  void Check(int heads, int dim, int rope_width, RopePairing pairing) {
    constexpr int kLength = 40;
    constexpr float kEps = 0.1F;
    const SparseStep step(*this, {{1, 0}, {-1, 0}, {2, 31}, {2, 32}}, 13, 20);
    EntryCache cache(*this, {}, dim, kLength);
    const Tensor keys = Random(activations(), step.rows(), dim, 2, Layout::kPadded);
    Tensor queries = Random(activations(), step.rows(), int64_t{heads} * dim, 1, Layout::kUnaligned);
    const Tensor weight = RandomScales(dim);
    const Tensor bias = Random(DType::kF32, 1, dim);
    const Tensor rope = Random(DType::kF32, kLength, rope_width);
    const auto rotate = [&](double* x, int position) {
      for (int i = 0, half = rope_width / 2; i < half; ++i) {
        double& a = x[pairing == RopePairing::kAdjacent ? 2 * i : i];
        double& b = x[pairing == RopePairing::kAdjacent ? 2 * i + 1 : half + i];
        const double cosine = rope.at(position, i);
        const double sine = rope.at(position, half + i);
        std::tie(a, b) = std::pair(a * cosine - b * sine, b * cosine + a * sine);
      }
    };

    std::vector<Row> want_queries(step.rows());
    std::vector<Row> want_entries(cache.entries().rows());
    for (int r = 0; r < cache.entries().rows(); ++r) want_entries[r] = cache.entries().row(r);
    for (int r = 0; r < step.rows(); ++r) {
      if (step[r].sequence < 0) continue;
      want_queries[r] = queries.row(r);
      for (int head = 0; head < heads; ++head) rotate(&want_queries[r][head * dim], step[r].position);
      Row& key = want_entries[cache.RowOf(step[r].sequence, step[r].position)] = keys.row(r);
      const double mean = std::accumulate(key.begin(), key.end(), 0.0) / dim;
      const double variance = std::inner_product(key.begin(), key.end(), key.begin(), 0.0) / dim - mean * mean;
      for (int i = 0; i < dim; ++i)
        key[i] = (key[i] - mean) / std::sqrt(variance + kEps) * weight.at(0, i) + bias.at(0, i);
      rotate(key.data(), step[r].position);
    }
    backend().AppendIndexKeys(
        step.batch(),
        {keys.view(), queries.view(), weight.view(), bias.view(), kEps, {rope.view(), pairing}, cache.paged()});
    ExpectRows("queries", queries, Tolerance(2), [&](int64_t r) { return want_queries[r]; });
    ExpectRows("cache", cache.entries(), Tolerance(2), [&](int64_t r) { return want_entries[r]; });
  }
};

TEST_P(IndexKeysTest, NormsRotatesAndAppends) {
  Check(3, 11, 6, RopePairing::kAdjacent);
  Check(64, 128, 64, RopePairing::kHalfSplit);
  Check(2, 80, 80, RopePairing::kHalfSplit);
}

MOIETY_ON_EACH_BACKEND_AND_FORMAT(IndexKeysTest);

struct SelectCase {
  int heads = 0;
  int dim = 0;
  int top_k = 0;
  int length = 0;
  Paging paging;
  int most_tokens = 0;
  int spread = 3;  // Inputs are whole numbers up to this. Small ones make many ties.
  bool float_weights = true;
};

// Every sum of such inputs is exact, so there is one right answer.
class SelectTest : public KernelTest {
 protected:
  Tensor& MakeWhole(Tensor& tensor, int spread) {
    for (int64_t r = 0; r < tensor.rows(); ++r) {
      for (int64_t c = 0; c < tensor.cols(); ++c) tensor.Set(r, c, Below(2 * spread + 1) - spread);
    }
    tensor.Upload();
    return tensor;
  }

  static std::vector<int32_t> Best(const SelectCase& c, const EntryCache& cache, Token token, const Row& query,
                                   const Row& weights) {
    std::vector<int32_t> order = Iota(cache.Visible(token));
    Row scores(order.size());
    for (const int entry : order) {
      const Row key = cache.Entry(token.sequence, entry);
      for (int head = 0; head < c.heads; ++head) {
        scores[entry] +=
            weights[head] * std::max(std::inner_product(key.begin(), key.end(), &query[head * c.dim], 0.0), 0.0);
      }
    }
    std::ranges::stable_sort(order, [&](int a, int b) { return scores[a] > scores[b]; });
    order.resize(std::min<size_t>(order.size(), c.top_k));
    std::ranges::sort(order);
    order.resize(c.top_k, -1);
    return order;
  }

  // With `later`, the step is captured, and replayed at those positions.
  void Check(const SelectCase& c, SparseStep step, const std::vector<Token>& later = {}) {
    SCOPED_TRACE(absl::StrCat(c.heads, " heads of ", c.dim, ", top ", c.top_k, " of ", c.length, " tokens"));
    EntryCache cache(*this, c.paging, c.dim, c.length, c.most_tokens);
    MakeWhole(cache.entries(), c.spread);
    Tensor queries(device(), activations(), step.rows(), int64_t{c.heads} * c.dim, Layout::kPadded);
    Tensor weights(device(), c.float_weights ? DType::kF32 : activations(), step.rows(), c.heads, Layout::kUnaligned);
    Tensor selection = Poisoned(DType::kI32, step.rows(), c.top_k, Layout::kUnaligned);
    const SelectArgs args = {MakeWhole(queries, c.spread).view(), MakeWhole(weights, c.spread).view(), cache.paged(),
                             selection.view()};
    backend().Select(step.batch(), args);
    if (!later.empty()) {
      const auto graph = Require(device().Capture([&] { backend().Select(step.batch(), args); }));
      step.Replace(later);
      graph->Launch();
      Require(device().Synchronize());
    }
    std::vector<int32_t> want;
    for (int r = 0; r < step.rows(); ++r) {
      std::ranges::copy(Best(c, cache, step[r], queries.row(r), weights.row(r)), std::back_inserter(want));
    }
    ExpectInts("selection", selection, want);
  }

  // Rows on both sides of the top-k limit, and at the end.
  void Check(const SelectCase& c) {
    const int limit = c.top_k * c.paging.tokens_per_entry;
    Check(c, {*this, {{1, 0}, {2, c.length - 2}, {-1, 0}, {2, c.length - 1}, {1, c.length / 2}}, limit - 3, 9});
  }
};

TEST_P(SelectTest, RandomSizes) {
  for (int round = 0; round < 12; ++round) {
    const int top_k = 3 + Below(40);
    const Paging paging = {1 << Below(3), 1 << Below(5)};
    Check({.heads = 1 + Below(round % 2 == 0 ? 70 : 5),
           .dim = round % 2 == 0 ? 128 : 1 + Below(40),
           .top_k = top_k,
           .length = top_k * paging.tokens_per_entry + 6 + Below(300),
           .paging = paging,
           .float_weights = round % 3 == 0});
  }
}

TEST_P(SelectTest, RealSizes) {
  Check({.heads = 64, .dim = 128, .top_k = 2048, .length = 2300});
  Check({.heads = 32, .dim = 128, .top_k = 512, .length = 4100, .paging = {4, 16}, .spread = 8});
}

TEST_P(SelectTest, TheEarlierEntryWinsATie) {
  Check({.heads = 1, .dim = 2, .top_k = 2048, .length = 20000, .spread = 1});
  Check({.heads = 2, .dim = 3, .top_k = 9000, .length = 20000, .spread = 100});
  Check({.heads = 1, .dim = 2, .top_k = 30000, .length = 70000, .spread = 2}, {*this, {{1, 69999}, {2, 33000}}, 0, 0});
  Check({.heads = 2, .dim = 128, .top_k = 7, .length = 100, .spread = 0});
}

TEST_P(SelectTest, RowsThatAGpuGivesFewerBlocks) {
  for (const int rows : {20, 40, 70}) {
    Check({.heads = 2, .dim = 3, .top_k = 700, .length = 5000, .spread = 9}, {*this, {}, 5000 - rows, rows});
  }
}

TEST_P(SelectTest, MoreRowsThanTheirScoresHaveRoomFor) {
  std::vector<Token> decode(70);
  for (Token& token : decode) token = {Below(3), Below(60)};
  Check({.heads = 2, .dim = 128, .top_k = 5, .length = 60, .most_tokens = 1 << 20}, {*this, decode, 20, 40});
}

TEST_P(SelectTest, GraphFollowsNewLengths) {
  for (const int dim : {128, 6}) {
    Check({.heads = 4, .dim = dim, .top_k = 50, .length = 900}, {*this, {{0, 0}, {1, 0}, {-1, 0}}, 0, 0},
          {{-1, 0}, {2, 899}, {0, 50}});
  }
}

TEST_P(SelectTest, ListsValidEntriesAfterNan) {
  const SparseStep step(*this, {{1, 99}}, 0, 0);
  const EntryCache cache(*this, {}, 128, 100);
  const Tensor queries = Random(activations(), 1, 256);
  const Tensor weights = Poisoned(DType::kF32, 1, 2);
  Tensor selection = Poisoned(DType::kI32, 1, 10);
  backend().Select(step.batch(), {queries.view(), weights.view(), cache.paged(), selection.view()});
  ExpectInts("selection", selection, Iota(10));
}

MOIETY_ON_EACH_BACKEND(SelectTest);

struct GatheredCase {
  int heads = 0;
  int width = 0;
  int window = 0;
  std::optional<Paging> past;
  int top_k = 0;
  bool sinks = true;
  Layout layout = Layout::kPadded;
  bool in_place = false;
  bool also_alone = false;
};

class GatheredAttentionTest : public KernelTest {
 protected:
  static constexpr int kLength = 700;

  void Check(const GatheredCase& c, const SparseStep& step) {
    SCOPED_TRACE(absl::StrCat(c.heads, " heads of ", c.width, ", window ", c.window, ", top-k ", c.top_k));
    EntryCache recent(*this, {}, c.width, kLength);
    const EntryCache past(*this, c.past.value_or(Paging{kLength, 1}), c.width, kLength);
    const Tensor sinks = c.sinks ? RandomSinks(*this, c.heads) : Tensor();
    Tensor queries = Random(activations(), step.rows(), int64_t{c.heads} * c.width, 1, c.layout);
    Tensor out = Poisoned(activations(), step.rows(), queries.cols(), c.layout);
    const float scale = 1.5F / std::sqrt(static_cast<float>(c.width));

    std::vector<int32_t> selections;
    std::vector<Row> want(step.rows());
    std::vector<int> first_read(3, kLength);
    for (int r = 0; r < step.rows(); ++r) {
      const auto [sequence, position] = step[r];
      std::vector<int32_t> chosen = Iota(c.past ? past.Visible(step[r]) : 0);
      if (c.top_k > 0) chosen = RandomSelection(*this, past.Visible(step[r]), c.top_k);
      selections.insert(selections.end(), chosen.begin(), chosen.end());
      std::erase(chosen, -1);
      std::vector<Row> entries;
      entries.reserve(chosen.size() + c.window);
      for (const int entry : chosen) entries.push_back(past.Entry(sequence, entry));
      for (int p = position; sequence >= 0 && p >= 0 && p > position - c.window; --p) {
        entries.push_back(recent.Entry(sequence, p));
        first_read[sequence] = std::min(first_read[sequence], p);
      }
      const auto entry = [&](int i) -> const Row& { return entries[i]; };
      const Row query = queries.row(r);
      for (int head = 0; head < c.heads; ++head) {
        const Row mean = SoftmaxMean(Part(query, head, c.width), scale, c.sinks ? sinks.at(0, head) : -HUGE_VAL,
                                     Iota(static_cast<int>(entries.size())), c.width, entry, entry);
        want[r].insert(want[r].end(), mean.begin(), mean.end());
      }
    }
    for (int sequence = 0; sequence < 3; ++sequence) recent.FreeBefore(sequence, first_read[sequence]);
    const Tensor selection = c.top_k > 0 ? Ints(selections, c.top_k) : Tensor();
    Tensor& result = c.in_place ? queries : out;
    GatheredAttentionArgs args = {.queries = queries.view(),
                                  .heads = c.heads,
                                  .scale = scale,
                                  .sinks = sinks.view(),
                                  .window = c.window,
                                  .recent = c.window > 0 ? recent.paged() : PagedEntries{},
                                  .past = c.past ? past.paged() : PagedEntries{},
                                  .selection = selection.view(),
                                  .out = result.view()};
    backend().GatheredAttention(step.batch(), args);
    ExpectRows("out", result, Tolerance(12), [&](int64_t r) { return want[r]; });
    if (c.also_alone) ExpectRowsAloneAgree(step, args, out);
  }

  // Each row, as the only decode row of a step, gives the bits that it gave in `out`.
  void ExpectRowsAloneAgree(const SparseStep& step, GatheredAttentionArgs args, const Tensor& out) {
    const View queries = args.queries;
    const View selection = args.selection;
    for (int r = 0; r < step.rows(); ++r) {
      const SparseStep alone(*this, {step[r]}, 0, 0);
      Tensor row = Poisoned(activations(), 1, out.cols());
      args.queries = queries.Rows(r, 1);
      if (selection) args.selection = selection.Rows(r, 1);
      args.out = row.view();
      backend().GatheredAttention(alone.batch(), args);
      ExpectSameBits("a row alone", row, out, {r});
    }
  }

  SparseStep MixedStep(int first_position, int span_rows) {
    return {*this, {{1, 0}, {2, kLength - 2}, {-1, 0}, {2, kLength - 1}, {1, 2}}, first_position, span_rows};
  }
};

TEST_P(GatheredAttentionTest, OddSizes) {
  Check({.heads = 3, .width = 10, .window = 7}, MixedStep(0, 30));
  Check({.heads = 35, .width = 24, .window = 16, .past = Paging{4, 4}, .top_k = 9, .in_place = true},
        MixedStep(30, 20));
  Check({.heads = 2, .width = 6, .past = Paging{4, 16}, .sinks = false}, MixedStep(0, 9));
  Check({.heads = 2, .width = 512, .window = 20, .past = Paging{128, 1}, .layout = Layout::kUnaligned},
        MixedStep(125, 5));
}

TEST_P(GatheredAttentionTest, RealSizes) {
  Check({.heads = 8, .width = 512, .window = 128}, MixedStep(120, 12));
  Check({.heads = gpu() ? 128 : 2, .width = 512, .window = 128, .past = Paging{128, 1}, .in_place = true},
        MixedStep(254, 3));
  Check({.heads = gpu() ? 64 : 2, .width = 512, .window = 128, .past = Paging{4, 16}, .top_k = 100}, MixedStep(398, 8));
  Check({.heads = 3, .width = 512, .past = Paging{4, 16}}, MixedStep(0, 30));
  if (gpu())
    Check({.heads = 20, .width = 512, .window = 16, .past = Paging{4, 16}, .top_k = 8, .in_place = true},
          MixedStep(0, 140));
}

TEST_P(GatheredAttentionTest, DeterministicWhateverTheOtherRows) {
  UseOptions({.deterministic = true});
  for (const int width : {512, 12}) {
    Check({.heads = 4, .width = width, .window = 128, .past = Paging{4, 16}, .top_k = 100, .also_alone = true},
          MixedStep(398, 8));
  }
}

MOIETY_ON_EACH_BACKEND(GatheredAttentionTest);

}  // namespace
}  // namespace moiety::testing
