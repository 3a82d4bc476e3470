// Linear and Embed.
#include <absl/strings/str_join.h>

#include <map>
#include <numeric>
#include <tuple>

#include "tests/kernels/adapters.h"
#include "tests/kernels/weights.h"

namespace moiety::testing {
namespace {

struct LinearCase {
  int in = 0;
  std::vector<int> parts;
  AdapterSpec adapters;
  bool bias = false;
  bool f32_out = false;
  Layout layout = Layout::kDense;
  Packing packing;
  double gain = 1;
};

// Batches draw on a few distinct rows, so the reference is cheap and still covers every row.
class LinearProblem {
 public:
  static constexpr int kDistinctRows = 7;

  LinearProblem(Rig& rig, const LinearCase& c)
      : rig_(rig),
        case_(c),
        weight_(rig, c.packing, 1, std::accumulate(c.parts.begin(), c.parts.end(), 0), c.in, c.gain),
        bias_(c.bias ? rig.Random(rig.weights(), 1, weight_.plain().rows()) : Tensor()),
        distinct_(rig.Random(rig.activations(), kDistinctRows, c.in)),
        adapters_(rig, c.adapters, {c.in, c.parts}) {}

  struct Batch {
    std::vector<int32_t> sources;  // Rows of `distinct_`.
    Tensor x;
    Tensor slots;
    Tensor out;
  };

  Adapters& adapters() { return adapters_; }

  Batch MakeBatch(const std::vector<int32_t>& sources, const std::vector<int32_t>& slots) {
    const DType dtype = case_.f32_out ? DType::kF32 : rig_.activations();
    return {sources, rig_.Select(distinct_, sources, case_.layout), rig_.Ints(slots),
            rig_.Poisoned(dtype, std::ssize(sources), weight_.plain().rows(), case_.layout)};
  }

  Batch RandomBatch(int rows) {
    std::vector<int32_t> sources(rows);
    for (int32_t& source : sources) source = rig_.Below(kDistinctRows);
    return MakeBatch(sources, RandomRowSlots(rig_, rows, adapters_.slots()));
  }

  void Queue(const Batch& batch, int peer = 0, Reducer* reducer = nullptr) {
    rig_.backend().Linear({.x = batch.x.view(),
                           .weight = weight_.weight(),
                           .bias = bias_.view(),
                           .lora = adapters_.Args(batch.slots, peer, reducer),
                           .out = batch.out.view()});
  }

  void Expect(Batch& batch) {
    const bool fp8 = case_.packing.format == WeightFormat::kFp8;
    const double plain = case_.f32_out ? 8 * Epsilon(DType::kF32) : rig_.Tolerance(2);
    // A GPU rounds each FP8 weight, times its scale, to BF16.
    const double tolerance = (adapters_.slots() > 0 ? rig_.Tolerance(5) : plain) + rig_.Tolerance(fp8 ? 3 : 0);
    const bool rounded = fp8 && rig_.options().QuantisesActivations(batch.out.rows());
    ExpectRows("out", batch.out, tolerance,
               [&](int64_t r) { return Reference(batch.sources[r], static_cast<int>(batch.slots.at(r, 0)), rounded); });
  }

 private:
  const Row& Reference(int source, int slot, bool rounded) {
    Row& y = known_[{source, slot, rounded}];
    if (!y.empty()) return y;
    const Row x = distinct_.row(source);
    y = adapters_.Project(weight_.plain(), slot, 0, x, rounded ? RoundedToFp8(x) : x);
    for (int64_t j = 0; case_.bias && j < std::ssize(y); ++j) y[j] += bias_.at(0, j);
    return y;
  }

  Rig& rig_;
  LinearCase case_;
  RandomMatrices weight_;
  Tensor bias_;
  Tensor distinct_;
  Adapters adapters_;
  std::map<std::tuple<int, int, bool>, Row> known_;
};

std::string Describe(const LinearCase& c) {
  return absl::StrCat("in ", c.in, ", out ", absl::StrJoin(c.parts, "+"), c.bias ? ", bias, " : ", ",
                      Describe(c.adapters), ", ", Describe(c.packing));
}

class LinearTest : public KernelTest {
 protected:
  void Check(const LinearCase& c) {
    SCOPED_TRACE(Describe(c));
    LinearProblem problem(*this, c);
    for (const int rows : {0, 1, 2, 7, 8, 9, 17, 64, 115, 300, 1031}) {
      if (rows > 64 && !gpu() && c.in > 1000) break;
      LinearProblem::Batch batch = problem.RandomBatch(rows);
      if (c.adapters.sharded) {
        PeerReducer reducer(device());
        reducer.Run([&](int peer) { problem.Queue(batch, peer, &reducer); });
      } else {
        problem.Queue(batch);
      }
      problem.Expect(batch);
    }
  }

  void CheckRows(int rows, const LinearCase& c) {
    SCOPED_TRACE(Describe(c));
    LinearProblem problem(*this, c);
    LinearProblem::Batch batch = problem.RandomBatch(rows);
    problem.Queue(batch);
    problem.Expect(batch);
  }

  void CheckSameBits(const LinearCase& c) {
    SCOPED_TRACE(Describe(c));
    LinearProblem problem(*this, c);
    LinearProblem::Batch whole = problem.RandomBatch(300);
    problem.Queue(whole);
    problem.Expect(whole);
    if (problem.adapters().slots() > 0) problem.adapters().Rearrange({1, 0}, {0});
    for (const int rows : {1, 2, 5, 8, 9, 33, 130}) {
      std::vector<int32_t> picked = Shuffled(300);
      picked.resize(rows);
      std::vector<int32_t> sources;
      std::vector<int32_t> slots;
      for (const int32_t r : picked) {
        sources.push_back(whole.sources[r]);
        slots.push_back(whole.slots.at(r, 0) < 0 ? -1 : 1 - static_cast<int>(whole.slots.at(r, 0)));
      }
      LinearProblem::Batch batch = problem.MakeBatch(sources, slots);
      problem.Queue(batch);
      ExpectSameBits("out", batch.out, whole.out, picked);
    }
  }
};

TEST_P(LinearTest, OddSizes) {
  Check({.in = 36, .parts = {50}});
  Check({.in = 50, .parts = {20}, .bias = true, .layout = Layout::kPadded});
  Check({.in = 20, .parts = {101}, .f32_out = true});
  Check({.in = 577, .parts = {131}, .bias = true});
}

TEST_P(LinearTest, RealSizes) {
  Check({.in = 1024, .parts = {2048}, .bias = true, .layout = Layout::kPadded});
  Check({.in = 7168, .parts = {576}});
  Check({.in = 2048, .parts = {1027}, .f32_out = true});
  if (!gpu()) return;
  Check({.in = 2048, .parts = {5120}});
  Check({.in = 4096, .parts = {2048}});
  Check({.in = 2880, .parts = {5120}, .bias = true});
  Check({.in = 2048, .parts = {128}, .f32_out = true});
}

TEST_P(LinearTest, AdaptersOnOddSizes) {
  Check({.in = 36, .parts = {24, 6, 6}, .adapters = {.ranks = {8, 16, 0, 64}}, .bias = true});
  Check({.in = 50, .parts = {20, 20}, .adapters = {.ranks = {24, 8}, .bias = true}, .layout = Layout::kPadded});
  Check({.in = 20, .parts = {101}, .adapters = {.ranks = {8, kMaxLoraRank}}, .f32_out = true});
}

TEST_P(LinearTest, AdaptersOnRealSizes) {
  Check({.in = 200, .parts = {24, 6, 21}, .adapters = {.ranks = {8, 24, 0, 136}, .bias = true}, .bias = true});
  Check({.in = 256, .parts = {256, 128, 4, 4}, .adapters = {.ranks = {16, 0, 8}}});
  Check({.in = 1024, .parts = {1024, 512, 512}, .adapters = {.ranks = {32, 8, 0, 64}, .bias = true}});
  if (gpu())
    Check({.in = 328, .parts = {96, 32, 23}, .adapters = {.ranks = {8, 24, 0, 136}, .bias = true}, .bias = true});
  if (gpu()) Check({.in = 4096, .parts = {2048}, .adapters = {.ranks = {16, 32}}});
  if (gpu()) Check({.in = 2880, .parts = {128, 64}, .adapters = {.ranks = {16}}});
}

// A GPU divides these otherwise at each size, and above 256 rows otherwise with adapters than without.
TEST_P(LinearTest, ProjectionsOfWideDecodeSteps) {
  if (!gpu()) GTEST_SKIP() << "the CPU has one way for any number of rows";
  for (const LinearCase& c : {LinearCase{.in = 2048, .parts = {4096, 512, 512}, .bias = true},
                              LinearCase{.in = 512, .parts = {4096, 512, 512}, .adapters = {.ranks = {16, 0, 24}}},
                              LinearCase{.in = 4096, .parts = {2048}, .adapters = {.ranks = {16, 8}, .bias = true}}}) {
    SCOPED_TRACE(Describe(c));
    LinearProblem problem(*this, c);
    for (const int rows : {65, 96, 129, 192, 256, 261, 384}) {
      LinearProblem::Batch batch = problem.RandomBatch(rows);
      problem.Queue(batch);
      problem.Expect(batch);
    }
  }
}

// There only the first few blocks of a matrix-vector kernel may shrink.
TEST_P(LinearTest, AdaptersOnASharedGpu) {
  UseOptions({.sharers = 2});
  Check({.in = 256, .parts = {1024, 128, 128}, .adapters = {.ranks = {32, 8, 0}}});
}

TEST_P(LinearTest, ShardedAdaptersMeetInTheReducer) {
  Check({.in = 50, .parts = {24, 6, 6}, .adapters = {.ranks = {8, 16, 0}, .sharded = true, .bias = true}});
  Check({.in = 256, .parts = {256, 256}, .adapters = {.ranks = {32, 64}, .sharded = true}});
}

TEST_P(LinearTest, ReplacementTakesThePlaceOfTheBase) {
  Check({.in = 36, .parts = {101}, .adapters = {.ranks = {8, 16, 0}, .replace = true}, .f32_out = true});
  Check({.in = 256, .parts = {512}, .adapters = {.ranks = {8, 0, 16}, .replace = true}, .bias = true});
}

TEST_P(LinearTest, PackedWeights) {
  Check({.in = 50, .parts = {131}, .bias = true, .packing = kFp8Blocks});
  Check({.in = 336, .parts = {200}, .bias = true, .layout = Layout::kPadded, .packing = {WeightFormat::kFp8, 1}});
  Check({.in = 1168, .parts = {576}, .f32_out = true, .packing = kFp8Blocks});
  Check({.in = 352, .parts = {200}, .bias = true, .packing = {WeightFormat::kMxfp4}});
  Check({.in = 96, .parts = {33}, .layout = Layout::kUnaligned, .packing = {WeightFormat::kMxfp4}});
  if (!gpu()) return;
  Check({.in = 7168, .parts = {2112}, .packing = {WeightFormat::kFp8, 64}});
  Check({.in = 2048, .parts = {4096, 512, 512}, .adapters = {.ranks = {16, 0}}, .packing = kFp8Blocks});
  Check({.in = 1440, .parts = {2880}, .f32_out = true, .packing = {WeightFormat::kMxfp4}});
}

TEST_P(LinearTest, TwelveBitWeights) {
  Check({.in = 128, .parts = {8}, .packing = kTwelveBits});
  Check({.in = 384, .parts = {200}, .bias = true, .layout = Layout::kPadded, .packing = kTwelveBits});
  Check({.in = 256, .parts = {72}, .layout = Layout::kUnaligned, .packing = kTwelveBits});
  Check({.in = 256, .parts = {136}, .adapters = {.ranks = {8, 0, 16}, .replace = true}, .packing = kTwelveBits});
  if (!gpu()) return;
  Check({.in = 2048, .parts = {5120}, .f32_out = true, .packing = kTwelveBits});
  Check({.in = 4224, .parts = {512, 64}, .adapters = {.ranks = {32, 8, 0}, .bias = true}, .packing = kTwelveBits});
}

// With enough tiles for the largest size.
TEST_P(LinearTest, WidePackedWeights) {
  if (!gpu()) GTEST_SKIP() << "the CPU has no tiles";
  Check({.in = 1168, .parts = {3080}, .adapters = {.ranks = {16}}, .packing = {WeightFormat::kFp8, 8}});
  Check({.in = 1184, .parts = {3080}, .bias = true, .packing = {WeightFormat::kMxfp4}});
}

TEST_P(LinearTest, PackedWeightsWithExtremeScales) {
  for (const double gain : {0x1p-40, 0x1p35}) {
    Check({.in = 256, .parts = {64}, .packing = {WeightFormat::kFp8, 8}, .gain = gain});
    Check({.in = 256, .parts = {64}, .packing = {WeightFormat::kMxfp4}, .gain = gain});
    Check({.in = 256, .parts = {64}, .packing = {WeightFormat::kInt4}, .gain = gain});
  }
}

TEST_P(LinearTest, AdaptersOnPackedWeights) {
  const AdapterSpec mixed = {.ranks = {32, 8, 0, 72}, .bias = true};
  Check({.in = 400, .parts = {384, 64, 64}, .adapters = mixed, .packing = {WeightFormat::kFp8, 64}});
  Check({.in = 150, .parts = {20, 20}, .adapters = mixed, .packing = {WeightFormat::kFp8, 4}});
  Check({.in = 288, .parts = {256}, .adapters = {.ranks = {16}, .sharded = true}, .packing = {WeightFormat::kMxfp4}});
}

TEST_P(LinearTest, Fp8ActivationsReachOnlyFp8Weights) {
  UseOptions({.fp8_activations = true});
  Check({.in = 656, .parts = {200}, .bias = true, .layout = Layout::kPadded, .packing = kFp8Blocks});
  Check({.in = 400, .parts = {128, 64}, .adapters = {.ranks = {16, 8}}, .packing = {WeightFormat::kFp8, 64}});
  Check({.in = 150, .parts = {20}, .packing = kFp8Blocks});
  Check({.in = 128, .parts = {64}});
}

TEST_P(LinearTest, Fp8WeightsWithThousandsOfRows) {
  if (!gpu()) GTEST_SKIP() << "the CPU has one way for any number of rows";
  for (const bool fp8_activations : {false, true}) {
    UseOptions({.fp8_activations = fp8_activations});
    CheckRows(2100, {.in = 656, .parts = {2120}, .bias = true, .layout = Layout::kPadded, .packing = kFp8Blocks});
    CheckRows(4500, {.in = 128, .parts = {712}, .packing = kFp8Blocks});
    CheckRows(2048, {.in = 336, .parts = {200}, .f32_out = true, .packing = {WeightFormat::kFp8, 1}});
    CheckRows(2048, {.in = 336, .parts = {203}, .packing = kFp8Blocks});
  }
  UseOptions({});
  CheckRows(2048, {.in = 8208, .parts = {4104}, .bias = true, .packing = kFp8Blocks});  // Too large to expand at once.
}

TEST_P(LinearTest, DeterministicFp8ActivationsAtEveryBatchSize) {
  UseOptions({.deterministic = true, .fp8_activations = true});
  CheckSameBits({.in = 656, .parts = {200}, .adapters = {.ranks = {16, 8}}, .packing = kFp8Blocks});
}

TEST_P(LinearTest, GraphFollowsNewRowsAndAdapters) {
  LinearProblem problem(*this, {.in = 1024, .parts = {256, 128, 128}, .adapters = {.ranks = {16, 8, 32}}});
  for (const int rows : {1, 8, 40}) {
    LinearProblem::Batch batch = problem.RandomBatch(rows);
    problem.Queue(batch);
    const auto graph = Require(device().Capture([&] { problem.Queue(batch); }));
    const LinearProblem::Batch next = problem.RandomBatch(rows);
    batch.sources = next.sources;
    for (int r = 0; r < rows; ++r) {
      batch.x.CopyRow(r, next.x, r);
      batch.slots.Set(r, 0, (r + 2) % 4 - 1);
    }
    batch.x.Upload();
    batch.slots.Upload();
    graph->Launch();
    problem.Expect(batch);
  }
}

TEST_P(LinearTest, DeterministicWhateverTheBatchAndSlot) {
  UseOptions({.deterministic = true});
  CheckSameBits({.in = 50, .parts = {24, 6, 6}, .adapters = {.ranks = {8, 16}}, .bias = true});
  CheckSameBits({.in = 2048, .parts = {256, 64, 64}, .adapters = {.ranks = {32, 16}}});
  CheckSameBits({.in = 1100, .parts = {515}, .f32_out = true});
  CheckSameBits({.in = 400, .parts = {515}, .f32_out = true, .packing = kFp8Blocks});
  CheckSameBits({.in = 384, .parts = {520}, .f32_out = true, .packing = kTwelveBits});
}

TEST_P(LinearTest, UnalignedViews) {
  Check({.in = 3, .parts = {1}, .layout = Layout::kUnaligned});
  Check({.in = 256, .parts = {128}, .bias = true, .layout = Layout::kUnaligned});
  Check({.in = 64, .parts = {64, 32}, .adapters = {.ranks = {8, 16}}, .layout = Layout::kUnaligned});
}

MOIETY_ON_EACH_BACKEND_AND_FORMAT(LinearTest);

class EmbedTest : public KernelTest {
 protected:
  void Check(int hidden, const AdapterSpec& spec, Layout layout) {
    constexpr int kVocabulary = 37;
    constexpr int kFirstToken = 11;
    constexpr float kScale = 1.5;
    SCOPED_TRACE(Describe(spec));
    const Tensor table = Random(weights(), kVocabulary, hidden);
    const Adapters adapters(*this, spec, {.in = kVocabulary, .parts = {hidden}, .embedding = true});
    for (const int rows : {0, 1, 9, 300}) {
      std::vector<int32_t> ids(rows, kFirstToken);
      for (int r = 1; r < rows; ++r) ids[r] = Below(3 * kVocabulary) - 1;
      const std::vector<int32_t> slots = RandomRowSlots(*this, rows, adapters.slots());
      const Tensor tokens = Ints(ids);
      const Tensor row_slots = Ints(slots);
      Tensor out = Poisoned(activations(), rows, hidden, layout);
      PeerReducer reducer(device());
      reducer.Run([&](int peer) {
        backend().Embed({.tokens = tokens.ints(),
                         .table = table.weight(),
                         .first_token = kFirstToken + peer * kVocabulary,
                         .scale = kScale,
                         .lora = adapters.Args(row_slots, peer, &reducer),
                         .out = out.view()});
      });
      ExpectRows("out", out, Tolerance(adapters.slots() > 0 ? 4 : 1), [&](int64_t r) {
        const int token = ids[r] - kFirstToken;
        Row y = token >= 0 && token < kVocabulary ? adapters.WeightFor(slots[r], table).row(token) : Row(hidden);
        adapters.AddEmbeddingTerm(slots[r], token, y);
        for (double& value : y) value *= kScale;
        return y;
      });
    }
  }
};

TEST_P(EmbedTest, ReadsItsShareOfTheVocabulary) {
  Check(50, {}, Layout::kPadded);
  Check(2048, {}, Layout::kDense);
}

TEST_P(EmbedTest, Adapters) {
  Check(36, {.ranks = {8, 64, 0}}, Layout::kDense);
  Check(1024, {.ranks = {16, 8}, .bias = true}, Layout::kPadded);
  Check(50, {.ranks = {8, 16, 0}, .replace = true}, Layout::kDense);
}

TEST_P(EmbedTest, ShardedAdaptersMeetInTheReducer) {
  Check(50, {.ranks = {8, 24, 0}, .sharded = true}, Layout::kDense);
}

TEST_P(EmbedTest, UnalignedViews) { Check(64, {.ranks = {8}}, Layout::kUnaligned); }

MOIETY_ON_EACH_BACKEND_AND_FORMAT(EmbedTest);

}  // namespace
}  // namespace moiety::testing
