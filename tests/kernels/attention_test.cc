// Attention and LatentAttention. A cache's layout is private, so each test fills it by running a history of steps.
#include <algorithm>
#include <memory>

#include "tests/kernels/attention_player.h"

namespace moiety::testing {
namespace {

class AttentionTest : public KernelTest {
 protected:
  template <typename Case>
  void Check(const Case& c, const History& history, Layout layout = Layout::kDense) {
    const auto layer = MakeLayer(*this, c, LengthsOf(history));
    SCOPED_TRACE(layer->name());
    Player player(*this, *layer, layout);
    // A fork may start from pages that its parent's window has left.
    const bool forks = std::ranges::any_of(history, [](const Step& step) { return !step.forks.empty(); });
    for (size_t i = 0; i < history.size(); ++i) {
      SCOPED_TRACE(absl::StrCat("step ", i, ": ", history[i].decode.size(), " decode rows, then ",
                                history[i].prefill.size(), " spans"));
      if (!forks) player.FreePagesBeforeTheWindow();
      Batch batch = player.Prepare(history[i]);
      player.Queue(batch);
      player.Expect(batch);
    }
    player.ExpectNothingWrittenAroundTheCache();
  }

  // The graph is captured while contexts are short, and replayed once they are long.
  template <typename Case>
  void CheckGraph(const Case& c) {
    const History history = {{.decode = {0, 1, -1, 2}},
                             {.prefill = {{0, 600}, {1, 14}, {3, 40}}},
                             {.decode = {3, 0, 1, -1}},
                             {.decode = {1, -1, 2, 0}}};
    const auto layer = MakeLayer(*this, c, LengthsOf(history));
    SCOPED_TRACE(layer->name());
    Player player(*this, *layer, Layout::kDense);
    Batch batch = player.Prepare(history[0]);
    const Batch prefill = player.Prepare(history[1]);
    player.Queue(batch);
    const auto graph = Require(device().Capture([&] { player.Queue(batch); }));
    player.Queue(prefill);
    for (const Step& step : {history[2], history[3]}) {
      const Batch next = player.Prepare(step);
      batch.tokens = next.tokens;
      for (const auto input : std::initializer_list<Tensor Batch::*>{
               &Batch::positions, &Batch::sequences, &Batch::adapters, &Batch::inputs, &Batch::selection}) {
        if (!(batch.*input).view()) continue;
        for (int r = 0; r < 4; ++r) (batch.*input).CopyRow(r, next.*input, r);
        (batch.*input).Upload();
      }
      graph->Launch();
      player.Expect(batch);
    }
  }

  // `more` positions go into the middle of the longer sequence.
  template <typename Case>
  void CheckCutsDoNotMatter(const Case& c, int more = 0) {
    const History whole = {{.prefill = {{0, 600 + more}, {1, 40}}}};
    const History cut = {{.decode = {0}, .prefill = {{1, 17}}},
                         {.decode = {1, -1}, .prefill = {{0, 70}}},
                         {.decode = {0, 0, 0, 1}},
                         {.prefill = {{1, 20}, {0, 455 + more}}},
                         {.decode = {0}},
                         {.prefill = {{0, 69}}},
                         {.decode = {-1, 1, 0}}};
    const auto layer = MakeLayer(*this, c, LengthsOf(whole));
    SCOPED_TRACE(layer->name());
    Player once(*this, *layer, Layout::kDense);
    Batch want = once.Prepare(whole[0]);
    once.Queue(want);
    once.Expect(want);
    Player player(*this, *layer, Layout::kDense);
    for (const Step& step : cut) {
      player.FreePagesBeforeTheWindow();
      Batch batch = player.Prepare(step);
      player.Queue(batch);
      ExpectRows("out", batch.out, 0, [&](int64_t r) {
        return batch.tokens[r].sequence < 0 ? Row() : want.out.row(layer->RowOf(batch.tokens[r]));
      });
    }
  }
};

constexpr GroupedCase kQwen3 = {.heads = 32, .kv_heads = 4, .head_dim = 128, .norm = true};
constexpr GroupedCase kQwen35 = {
    .heads = 16, .kv_heads = 2, .head_dim = 256, .norm = true, .rope_dim = 64, .gated = true, .norm_offset = 0.125};
constexpr GroupedCase kGranite = {.heads = 16, .kv_heads = 8, .head_dim = 64};

TEST_P(AttentionTest, OddSizes) {
  Check(GroupedCase{.heads = 6, .kv_heads = 2, .head_dim = 6}, ShortHistory());
  Check(GroupedCase{.heads = 3, .kv_heads = 3, .head_dim = 20, .norm = true}, ShortHistory(), Layout::kPadded);
  Check(GroupedCase{.heads = 5, .kv_heads = 1, .head_dim = 80, .pairing = RopePairing::kAdjacent}, ShortHistory());
  Check(GroupedCase{.heads = 2, .kv_heads = 1, .head_dim = 256}, ShortHistory());
  Check(GroupedCase{.heads = 4, .kv_heads = 2, .head_dim = 16}, LongHistory(700));
}

TEST_P(AttentionTest, GroupSizes) {
  for (const int head_dim : {64, 128}) {
    for (const int group : {1, 2, 3, 4, 7, 8, 16, 24}) {
      if (head_dim == 128 && !gpu()) continue;
      Check(GroupedCase{.heads = 2 * group, .kv_heads = 2, .head_dim = head_dim}, ShortHistory());
    }
  }
}

// On a GPU, a power of two of half-split channels takes the fast kernels, and any other share the plain one.
TEST_P(AttentionTest, PartialRotary) {
  Check(GroupedCase{.heads = 12, .kv_heads = 1, .head_dim = 128, .norm = true, .rope_dim = 64}, ShortHistory());
  Check(GroupedCase{.heads = 14, .kv_heads = 2, .head_dim = 64, .rope_dim = 32}, ShortHistory());
  Check(GroupedCase{.heads = 2, .kv_heads = 1, .head_dim = 128, .rope_dim = 32}, ShortHistory());
  Check(GroupedCase{.heads = 2, .kv_heads = 2, .head_dim = 64, .pairing = RopePairing::kAdjacent, .rope_dim = 32},
        ShortHistory());
  Check(GroupedCase{.heads = 6, .kv_heads = 2, .head_dim = 10, .norm = true, .rope_dim = 6}, ShortHistory());
}

TEST_P(AttentionTest, NoRotary) {
  Check(GroupedCase{.heads = 16, .kv_heads = 1, .head_dim = 128, .rope_dim = -1}, ShortHistory());
  Check(GroupedCase{.heads = 6, .kv_heads = 2, .head_dim = 10, .rope_dim = -1}, ShortHistory());
}

TEST_P(AttentionTest, OutputGateAndNormOffset) {
  for (const int head_dim : {10, 64, 256}) {
    GroupedCase c = kQwen35;
    c.head_dim = head_dim;
    c.rope_dim = head_dim / 8 * 2;
    Check(c, ShortHistory(), Layout::kPadded);
  }
}

TEST_P(AttentionTest, ClipAndWindow) {
  Check(GroupedCase{.heads = 4, .kv_heads = 2, .head_dim = 6, .norm = true, .clip = 1, .window = 5}, ShortHistory());
  Check(GroupedCase{.heads = 4, .kv_heads = 4, .head_dim = 128, .clip = 1, .window = 1}, ShortHistory());
  Check(GroupedCase{.heads = 4, .kv_heads = 1, .head_dim = 128, .window = 21}, ShortHistory());
  Check(GroupedCase{.heads = 4, .kv_heads = 2, .head_dim = 64, .window = 150}, LongHistory(700));
}

// The GPU's prefill kernel takes 128 positions a step and 128 queries a tile, and each block takes many tiles.
TEST_P(AttentionTest, SeededChunksWindowsAndGroups) {
  for (int round = 0; round < (gpu() ? 12 : 3); ++round) {
    History history(3);
    for (Step& step : history) {
      for (const int sequence : Shuffled(1 + Below(5))) step.prefill.push_back({sequence, 1 + Below(300)});
    }
    const int kv_heads = 1 + Below(3);
    Check(GroupedCase{.heads = kv_heads * (1 + Below(9)),
                      .kv_heads = kv_heads,
                      .head_dim = 64 << round / 2 % 3,
                      .window = round % 3 == 0 ? 1 + Below(400) : 0,
                      .sinks = Below(2) == 0},
          history);
  }
}

TEST_P(AttentionTest, Sinks) {
  Check(GroupedCase{.heads = 6, .kv_heads = 2, .head_dim = 6, .window = 5, .sinks = true}, ShortHistory());
  Check(GroupedCase{.heads = 4, .kv_heads = 2, .head_dim = 128, .sinks = true}, LongHistory(700));
  Check(GroupedCase{.heads = 64, .kv_heads = 8, .head_dim = 64, .window = 128, .sinks = true}, LongHistory(300));
}

TEST_P(AttentionTest, DecodeRowsOfOneSequence) {
  Check(GroupedCase{.heads = 8, .kv_heads = 2, .head_dim = 128, .norm = true}, DraftHistory());
  Check(GroupedCase{.heads = 4, .kv_heads = 2, .head_dim = 64, .window = 20}, DraftHistory());
  Check(GroupedCase{.heads = 4, .kv_heads = 2, .head_dim = 6}, DraftHistory());
}

TEST_P(AttentionTest, RealSizes) {
  Check(kQwen3, ShortHistory(), Layout::kPadded);
  Check(kQwen3, LongHistory(gpu() ? 4200 : 300));
  Check(kGranite, LongHistory(1100));
  Check(kGranite, WideHistory());
  if (!gpu()) return;
  Check(kQwen35, LongHistory(2200));
  Check(GroupedCase{.heads = 4, .kv_heads = 2, .head_dim = 64}, CrowdedHistory());
}

// A GPU splits a row by its share of the step's pages, and has a kernel of its own for a few rows.
TEST_P(AttentionTest, SeededDecodeRowsOfUnevenLengths) {
  if (!gpu()) GTEST_SKIP() << "only a GPU cuts long contexts into splits";
  for (const int rows : {1, 2, 3, 5, 7, 12, 20, 45, 80}) {
    History history(3);
    for (const int sequence : Shuffled(rows)) {
      const bool is_long = sequence == 0 || Below(rows) == 0;
      history[0].prefill.push_back({sequence, is_long ? 1000 + Below(rows < 3 ? 20'000 : 6000) : 1 + Below(100)});
    }
    history[1].decode = history[2].decode = Shuffled(rows);
    history[2].decode.insert(history[2].decode.begin() + Below(rows), -1);
    const int kv_heads = 1 + Below(2);
    Check(GroupedCase{.heads = kv_heads * (rows == 5 ? 11 : 1 + Below(3)),
                      .kv_heads = kv_heads,
                      .head_dim = 64 << Below(2),
                      .window = rows == 7 ? 900 : 0,
                      .sinks = Below(2) == 0},
          history);
  }
}

TEST_P(AttentionTest, SharedPrefixes) {
  Check(GroupedCase{.heads = 6, .kv_heads = 2, .head_dim = 6}, SharedHistory(*this, 15));
  if (!gpu()) return;
  for (const GroupedCase& c : {GroupedCase{.heads = 8, .kv_heads = 1, .head_dim = 128, .norm = true},
                               GroupedCase{.heads = 24, .kv_heads = 2, .head_dim = 64, .sinks = true},
                               GroupedCase{.heads = 3, .kv_heads = 1, .head_dim = 256, .rope_dim = 64, .gated = true},
                               GroupedCase{.heads = 4, .kv_heads = 2, .head_dim = 128, .fp8_cache = true},
                               GroupedCase{.heads = 2, .kv_heads = 1, .head_dim = 64, .window = 500}}) {
    Check(c, SharedHistory(*this, 170 + Below(20)));
  }
}

// A GPU takes the few prefill rows as decode rows. One span crosses the end of a page, and one starts a sequence.
TEST_P(AttentionTest, ShortSpansBesideManyDecodeRows) {
  History history = SharedHistory(*this, gpu() ? 170 : 15);
  history.resize(3);
  history[2].prefill.push_back({45, kPageSize - 1});
  history.push_back({.prefill = {{45, 3}, {46, 2}}});
  history[3].decode = Shuffled(45);
  history[3].decode.push_back(-1);
  Check(GroupedCase{.heads = 4, .kv_heads = 1, .head_dim = gpu() ? 128 : 6, .norm = true, .gated = true}, history);
  if (gpu()) Check(GroupedCase{.heads = 2, .kv_heads = 1, .head_dim = 64, .window = 40, .sinks = true}, history);
}

TEST_P(AttentionTest, Fp8Cache) {
  for (const int head_dim : {10, 64, 128, 256}) {
    GroupedCase c = {.heads = 4, .kv_heads = 2, .head_dim = head_dim, .norm = true, .fp8_cache = true};
    Check(c, ShortHistory());
    if (!gpu()) break;
    Check(c, DraftHistory());
    c.window = head_dim == 64 ? 150 : 0;
    Check(c, LongHistory(700));
  }
}

TEST_P(AttentionTest, GraphFollowsNewLengths) {
  CheckGraph(GroupedCase{.heads = 8, .kv_heads = 1, .head_dim = 128, .norm = true});
  CheckGraph(GroupedCase{.heads = 4, .kv_heads = 2, .head_dim = 6});
}

TEST_P(AttentionTest, DeterministicHoweverASequenceIsCut) {
  UseOptions({.deterministic = true});
  CheckCutsDoNotMatter(GroupedCase{.heads = 8, .kv_heads = 2, .head_dim = 128, .norm = true});
  CheckCutsDoNotMatter(GroupedCase{.heads = 4, .kv_heads = 2, .head_dim = 64, .window = 100, .sinks = true});
  CheckCutsDoNotMatter(GroupedCase{.heads = 6, .kv_heads = 2, .head_dim = 6});
  if (!gpu()) return;
  CheckCutsDoNotMatter(kQwen35);
  for (const int head_dim : {128, 256}) {
    CheckCutsDoNotMatter(GroupedCase{.heads = 2, .kv_heads = 1, .head_dim = head_dim, .fp8_cache = true});
  }
}

TEST_P(AttentionTest, DeterministicInLongContexts) {
  UseOptions({.deterministic = true});
  if (!gpu()) GTEST_SKIP() << "only a GPU cuts long contexts into splits";
  CheckCutsDoNotMatter(GroupedCase{.heads = 2, .kv_heads = 1, .head_dim = 128}, 4300);
  CheckCutsDoNotMatter(GroupedCase{.heads = 2, .kv_heads = 1, .head_dim = 64, .window = 3000, .sinks = true}, 4300);
}

TEST_P(AttentionTest, UnalignedViews) { Check(kGranite, ShortHistory(), Layout::kUnaligned); }

MOIETY_ON_EACH_BACKEND_AND_FORMAT(AttentionTest);

class LatentAttentionTest : public AttentionTest {};

LatentCase Tiny(const std::vector<int>& ranks = {}) {
  return {.heads = 3, .nope_dim = 10, .rope_dim = 6, .value_dim = 14, .latent_dim = 20, .ranks = ranks};
}

LatentCase DeepSeek(int heads, const std::vector<int>& ranks = {}) {
  return {.heads = heads, .nope_dim = 128, .rope_dim = 64, .value_dim = 128, .latent_dim = 512, .ranks = ranks};
}

LatentCase Sparse(LatentCase c, int top_k) {
  c.top_k = top_k;
  return c;
}

TEST_P(LatentAttentionTest, OddSizes) {
  Check(Tiny(), ShortHistory(), Layout::kPadded);
  LatentCase other = {.heads = 4, .nope_dim = 16, .rope_dim = 8, .value_dim = 16, .latent_dim = 32};
  other.pairing = RopePairing::kHalfSplit;
  Check(other, LongHistory(700));
}

TEST_P(LatentAttentionTest, RealSizes) {
  Check(DeepSeek(gpu() ? 128 : 5), ShortHistory());
  if (!gpu()) return;
  Check(DeepSeek(16), LongHistory(2100), Layout::kPadded);
  Check(DeepSeek(32), WideHistory());
}

TEST_P(LatentAttentionTest, LongPrefillsDecompress) {
  if (!gpu()) GTEST_SKIP() << "only a GPU decompresses keys and values";
  const History chunks = {{.prefill = {{0, 700}, {1, 3}, {2, 130}}},
                          {.decode = {1, -1}, .prefill = {{2, 1}, {0, 333}, {3, 700}}},
                          {.decode = {0, 2, 3}}};
  Check(DeepSeek(3, {16, 0, 8}), chunks, Layout::kPadded);
  LatentCase glm = {
      .heads = 3, .nope_dim = 192, .rope_dim = 64, .value_dim = 256, .latent_dim = 512, .scale_rows = 128};
  Check(glm, chunks);
  // So many spans that the heads are decompressed in two passes.
  Step crowded = {.prefill = {{0, 2400}}};
  for (int sequence = 1; sequence <= 44; ++sequence) crowded.prefill.push_back({sequence, 2});
  Check(DeepSeek(30, {8, 16}), {crowded});
  glm.heads = 17;
  Check(glm, {crowded});
}

// A graph's kernels overlap as much as any can. Scratch memory still holds the adapter slots of the step before, so a
// kernel that read this step's too early would apply another adapter.
TEST_P(LatentAttentionTest, DecompressionWaitsForItsAdapterSlots) {
  if (!gpu()) GTEST_SKIP() << "only a GPU decompresses keys and values";
  const History history = {{.prefill = {{0, 700}}}, {.prefill = {{1, 700}}}, {.prefill = {{2, 700}}}};
  const auto layer = MakeLayer(*this, DeepSeek(3, {16, 8}), LengthsOf(history));
  Player player(*this, *layer, Layout::kDense);
  const Batch first = player.Prepare(history[0]);
  player.Queue(first);
  for (const Step& step : {history[1], history[2]}) {
    Batch batch = player.Prepare(step);
    const auto graph = Require(device().Capture([&] { player.Queue(batch); }));
    graph->Launch();
    player.Expect(batch);
  }
}

TEST_P(LatentAttentionTest, Adapters) {
  Check(Tiny({8, 64, 0}), ShortHistory());
  Check(DeepSeek(gpu() ? 8 : 2, {16, 8}), ShortHistory());
}

TEST_P(LatentAttentionTest, Fp8Weights) {
  LatentCase tiny = Tiny({8});
  tiny.scale_rows = 16;
  Check(tiny, ShortHistory());
  // GLM's heads straddle blocks.
  Check(LatentCase{.heads = 3,
                   .nope_dim = 192,
                   .rope_dim = 64,
                   .value_dim = 256,
                   .latent_dim = 512,
                   .ranks = {8},
                   .scale_rows = 128},
        ShortHistory());
}

TEST_P(LatentAttentionTest, ReadsOnlyItsSelection) {
  Check(Sparse(Tiny({8}), 11), ShortHistory());
  Check(Sparse(DeepSeek(gpu() ? 72 : 2), 70), ShortHistory());
  if (gpu()) Check(Sparse(DeepSeek(16), 300), LongHistory(700));
}

TEST_P(LatentAttentionTest, DecodeRowsOfOneSequence) {
  Check(Tiny(), DraftHistory());
  Check(Sparse(DeepSeek(2), 20), DraftHistory());
}

TEST_P(LatentAttentionTest, GraphFollowsNewLengths) {
  CheckGraph(Sparse(gpu() ? DeepSeek(4) : Tiny(), 100));
  CheckGraph(Tiny({8, 16}));
  if (gpu()) CheckGraph(DeepSeek(16));
}

TEST_P(LatentAttentionTest, DeterministicHoweverASequenceIsCut) {
  UseOptions({.deterministic = true});
  CheckCutsDoNotMatter(Tiny({8}));
  CheckCutsDoNotMatter(Sparse(gpu() ? DeepSeek(4) : Tiny(), 100));
  CheckCutsDoNotMatter(DeepSeek(gpu() ? 8 : 2, {8}));
}

TEST_P(LatentAttentionTest, UnalignedViews) { Check(DeepSeek(2), ShortHistory(), Layout::kUnaligned); }

MOIETY_ON_EACH_BACKEND_AND_FORMAT(LatentAttentionTest);

}  // namespace
}  // namespace moiety::testing
