// The expert MLP.
#include <cmath>
#include <tuple>

#include "tests/kernels/experts_problem.h"

namespace moiety::testing {
namespace {

// Limits that inputs of variance 1 often pass.
constexpr Activation kClampedWithOffset = {1.25, 1.702F, 1};
constexpr Activation kClamped = {0.75};
constexpr Activation kReluSquared = {.sharpness = 1e30F};

// Positive, as a router's are. Opposite weights on a repeated slot would leave only rounding errors to compare.
void MakeWeightsPositive(RoutedBatch& batch) {
  for (int64_t r = 0; r < batch.weights.rows(); ++r) {
    for (int64_t j = 0; j < batch.weights.cols(); ++j) batch.weights.Set(r, j, 0.1 + std::abs(batch.weights.at(r, j)));
  }
  batch.weights.Upload();
}

class ExpertsTest : public KernelTest {
 protected:
  void Check(const ExpertsCase& c) {
    SCOPED_TRACE(Describe(c));
    ExpertsProblem problem(*this, c);
    for (const int rows : {0, 1, 2, 7, 8, 9, 33, 64, 300, 1031}) {
      if (rows > 64 && !gpu() && c.hidden > 100) break;
      Run(problem, problem.RandomBatch(rows), c.gate_up.sharded || c.down.sharded);
    }
    SCOPED_TRACE("every route to one expert");
    Run(problem, problem.RandomBatch(40, true), c.gate_up.sharded || c.down.sharded);
  }

  void Run(ExpertsProblem& problem, RoutedBatch batch, bool sharded) {
    MakeWeightsPositive(batch);
    if (sharded) {
      PeerReducer reducer(device());
      reducer.Run([&](int peer) { problem.Queue(batch, peer, &reducer); });
    } else {
      problem.Queue(batch);
    }
    problem.Expect(batch);
  }
};

TEST_P(ExpertsTest, OddSizes) {
  Check({.hidden = 36, .width = 20, .experts = 5, .k = 2});
  Check({.hidden = 50, .width = 7, .experts = 3, .k = 3, .first_slot = 3, .layout = Layout::kPadded});
  Check({.hidden = 72, .width = 136, .experts = 2, .k = 1});
}

TEST_P(ExpertsTest, ManyExperts) {
  Check({.hidden = 128, .width = 64, .experts = 128, .k = 8, .distinct_rows = 5});
  Check({.hidden = 128, .width = 192, .experts = 33, .k = 9, .first_slot = 99, .layout = Layout::kPadded});
  Check({.hidden = 64, .width = 32, .experts = 288, .k = 9, .distinct_rows = 3});
}

TEST_P(ExpertsTest, RealSizes) {
  Check({.hidden = 1024, .width = 512, .experts = 8, .k = 8, .distinct_rows = 3});
  if (!gpu()) return;
  Check({.hidden = 2048, .width = 768, .experts = 16, .k = 8, .distinct_rows = 3});
  Check({.hidden = 7168, .width = 2048, .experts = 2, .k = 2, .first_slot = 1, .distinct_rows = 2});
}

TEST_P(ExpertsTest, AdaptersOnOddSizes) {
  const AdapterSpec mixed = {.ranks = {8, 16, 0, 64}};
  Check({.hidden = 36, .width = 20, .experts = 5, .k = 2, .gate_up = mixed, .down = mixed});
  Check(
      {.hidden = 50, .width = 20, .experts = 4, .k = 3, .first_slot = 2, .gate_up = {.ranks = {24, 8}, .bias = true}});
  Check({.hidden = 50, .width = 12, .experts = 4, .k = 3, .down = {.ranks = {8, 32}, .bias = true}});
}

TEST_P(ExpertsTest, AdaptersOnRealSizes) {
  const AdapterSpec many = {.ranks = {16, 8, 0, 88, 16, 24}};
  Check({.hidden = 264, .width = 40, .experts = 40, .k = 4, .gate_up = many, .down = many, .distinct_rows = 2});
  const AdapterSpec biased = {.ranks = {24, 8, 72}, .bias = true};
  Check({.hidden = 72, .width = 40, .experts = 3, .k = 4, .gate_up = biased, .down = biased});
  Check({.hidden = 72, .width = 40, .experts = 3, .k = 3, .first_slot = 1, .down = biased});
  const AdapterSpec mixed = {.ranks = {32, 8, 0, 64}};
  Check({.hidden = 256, .width = 128, .experts = 16, .k = 4, .first_slot = 4, .gate_up = mixed, .down = mixed});
  if (!gpu()) return;
  const AdapterSpec one = {.ranks = {16}};
  Check({.hidden = 640, .width = 640, .experts = 4, .k = 2, .gate_up = one, .down = one, .distinct_rows = 2});
  const AdapterSpec two = {.ranks = {16, 32}};
  Check({.hidden = 2048, .width = 768, .experts = 8, .k = 8, .gate_up = two, .down = two, .distinct_rows = 2});
}

TEST_P(ExpertsTest, ShardedAdaptersMeetInTheReducer) {
  const AdapterSpec sharded = {.ranks = {8, 32, 0}, .sharded = true};
  Check({.hidden = 36, .width = 20, .experts = 4, .k = 2, .gate_up = sharded, .down = sharded});
  Check({.hidden = 128, .width = 64, .experts = 4, .k = 2, .first_slot = 1, .down = sharded});
}

TEST_P(ExpertsTest, BiasesClampsAndASecondPool) {
  Check({.hidden = 36, .width = 20, .experts = 5, .k = 2, .biases = true, .activation = kClampedWithOffset});
  Check({.hidden = 72,
         .width = 136,
         .experts = 3,
         .k = 2,
         .first_slot = 1,
         .layout = Layout::kPadded,
         .biases = true,
         .activation = kClampedWithOffset});
  Check({.hidden = 128, .width = 64, .experts = 4, .k = 2, .activation = kClamped});
  Check({.hidden = 72, .width = 64, .experts = 2, .k = 3, .first_slot = 2, .accumulate = true});
}

TEST_P(ExpertsTest, WithoutAGate) {
  ExpertsCase c = {.hidden = 36, .width = 20, .experts = 5, .k = 2, .activation = kReluSquared, .gated = false};
  Check(c);
  std::tie(c.hidden, c.width, c.distinct_rows) = std::tuple(256, 192, 3);
  c.gate_up = c.down = {.ranks = {32, 8, 0}};
  Check(c);
  c.packing = {WeightFormat::kFp8, 1};
  Check(c);
  if (!gpu()) return;
  std::tie(c.hidden, c.width, c.packing) = std::tuple(1024, 2688, kTwelveBits);
  Check(c);
}

TEST_P(ExpertsTest, ResultsOfRoutedRowsAloneOrOfEachRoute) {
  Check({.hidden = 1040, .width = 64, .experts = 2, .k = 3, .first_slot = 4, .routed_only = true});
  Check({.hidden = 72, .width = 64, .experts = 2, .k = 3, .first_slot = 2, .each_route = true});
  Check({.hidden = 36, .width = 20, .experts = 5, .k = 2, .first_slot = 1, .routed_only = true, .each_route = true});
}

TEST_P(ExpertsTest, PackedFp8) {
  Check({.hidden = 150, .width = 20, .experts = 3, .k = 2, .packing = {WeightFormat::kFp8, 2}});
  Check({.hidden = 320,
         .width = 192,
         .experts = 5,
         .k = 2,
         .first_slot = 2,
         .packing = {WeightFormat::kFp8, 64},
         .activation = kClamped});
  Check({.hidden = 80, .width = 48, .experts = 64, .k = 6, .distinct_rows = 3, .packing = {WeightFormat::kFp8, 16}});
  if (!gpu()) return;
  Check({.hidden = 7168, .width = 512, .experts = 3, .k = 2, .distinct_rows = 2, .packing = {WeightFormat::kFp8, 128}});
}

TEST_P(ExpertsTest, PackedMxfp4) {
  ExpertsCase c = {.hidden = 96,
                   .width = 32,
                   .experts = 64,
                   .k = 4,
                   .distinct_rows = 3,
                   .packing = {WeightFormat::kMxfp4},
                   .biases = true,
                   .activation = kClampedWithOffset};
  Check(c);
  std::tie(c.hidden, c.width, c.experts, c.first_slot, c.layout) = std::tuple(352, 160, 5, 2, Layout::kPadded);
  Check(c);
  std::tie(c.hidden, c.width, c.layout) = std::tuple(64, 32, Layout::kUnaligned);
  Check(c);
  if (!gpu()) return;
  std::tie(c.hidden, c.width, c.experts, c.first_slot, c.layout) = std::tuple(2880, 736, 8, 0, Layout::kDense);
  Check(c);
}

TEST_P(ExpertsTest, PackedInt4) {
  constexpr Packing kInt4 = {WeightFormat::kInt4};
  const AdapterSpec spec = {.ranks = {16, 0, 8}};
  Check({.hidden = 96, .width = 32, .experts = 64, .k = 4, .distinct_rows = 3, .packing = kInt4});
  Check({.hidden = 352,
         .width = 160,
         .experts = 5,
         .k = 4,
         .gate_up = spec,
         .down = spec,
         .distinct_rows = 3,
         .packing = kInt4});
  Check({.hidden = 64, .width = 32, .experts = 3, .k = 2, .layout = Layout::kUnaligned, .packing = kInt4});
  if (gpu()) Check({.hidden = 7168, .width = 256, .experts = 3, .k = 2, .distinct_rows = 2, .packing = kInt4});
}

TEST_P(ExpertsTest, TwelveBitWeights) {
  const AdapterSpec mixed = {.ranks = {32, 8, 0, 72}};
  Check({.hidden = 128, .width = 128, .experts = 40, .k = 4, .distinct_rows = 3, .packing = kTwelveBits});
  if (!gpu()) return;
  ExpertsCase c = {.hidden = 384, .width = 256, .experts = 6, .k = 3, .distinct_rows = 3, .packing = kTwelveBits};
  std::tie(c.first_slot, c.gate_up, c.down, c.biases) = std::tuple(2, mixed, mixed, true);
  Check(c);
  // With 64 rows these take tiles of 32, whose first shrink has one kernel for a single adapter and one for several.
  for (const AdapterSpec& adapters : {AdapterSpec{.ranks = {16}}, mixed}) {
    c = {.hidden = 640, .width = 128, .experts = 8, .k = 2, .gate_up = adapters, .distinct_rows = 2};
    std::tie(c.down, c.packing) = std::tuple(adapters, kTwelveBits);
    Check(c);
  }
  Check({.hidden = 128, .width = 128, .experts = 3, .k = 2, .layout = Layout::kUnaligned, .packing = kTwelveBits});
  Check({.hidden = 2048, .width = 768, .experts = 8, .k = 4, .distinct_rows = 2, .packing = kTwelveBits});
  Check({.hidden = 256, .width = 2048, .experts = 2, .k = 2, .distinct_rows = 2, .packing = kTwelveBits});
}

// Every small batch with adapters, also on a shared GPU, where fewer blocks shrink. The widths give a block
// many rounds, and 12 bits for only the first weight.
TEST_P(ExpertsTest, FewTokens) {
  if (!gpu()) GTEST_SKIP() << "the CPU has one way for all batches";
  const AdapterSpec mixed = {.ranks = {16, 0, 40}, .bias = true};
  for (const int sharers : {1, 2}) {
    UseOptions({.sharers = sharers});
    for (const auto& [packing, width] :
         {std::pair(kTwelveBits, 640), std::pair(kTwelveBits, 72), std::pair(Packing{WeightFormat::kMxfp4}, 288)}) {
      ExpertsCase c = {.hidden = 256, .width = width, .experts = 20, .k = 8, .first_slot = 3, .distinct_rows = 2};
      std::tie(c.packing, c.gate_up, c.down, c.biases) = std::tuple(packing, mixed, mixed, true);
      SCOPED_TRACE(absl::StrCat(Describe(c), ", ", sharers, " sharers"));
      ExpertsProblem problem(*this, c);
      for (int rows = 1; rows <= 8; ++rows) Run(problem, problem.RandomBatch(rows, /*one_expert=*/rows == 6), false);
    }
  }
}

TEST_P(ExpertsTest, TilesOfEveryWidth) {
  const AdapterSpec mixed = {.ranks = {16, 0, 72}};
  for (const Packing& packing : {Packing{}, kTwelveBits, Packing{WeightFormat::kFp8}, Packing{WeightFormat::kMxfp4}}) {
    ExpertsCase adapted = {.hidden = 384, .width = 128, .experts = 2, .k = 1, .distinct_rows = 3, .packing = packing};
    ExpertsCase paired = adapted;  // On Hopper, pairs of blocks share the down product's tokens.
    std::tie(adapted.gate_up, adapted.down, adapted.biases) = std::tuple(mixed, mixed, true);
    std::tie(paired.hidden, paired.width) = std::tuple(512, 384);
    for (const ExpertsCase& c : {adapted, paired}) {
      SCOPED_TRACE(Describe(c));
      ExpertsProblem problem(*this, c);
      // The last gives each block several pieces of work.
      for (const int rows : {17, 60, 130, 225, 256, 257, 321, 385, 530, 641, 900, 1025, 20000}) {
        if (gpu() || rows < 100) Run(problem, problem.RandomBatch(rows, true), false);
      }
    }
  }
}

TEST_P(ExpertsTest, AdaptersOnPackedWeights) {
  const AdapterSpec mixed = {.ranks = {32, 8, 0, 72}};
  for (const Packing packing : {Packing{WeightFormat::kFp8, 32}, Packing{WeightFormat::kMxfp4}}) {
    Check({.hidden = 288,
           .width = 96,
           .experts = 6,
           .k = 3,
           .gate_up = mixed,
           .down = mixed,
           .distinct_rows = 3,
           .packing = packing,
           .biases = true});
  }
}

// The two products then take different kernels.
TEST_P(ExpertsTest, AdaptersOnOnlyOnePackedProduct) {
  ExpertsCase c = {.hidden = 96, .width = 64, .experts = 6, .k = 3, .distinct_rows = 3};
  std::tie(c.packing, c.gate_up) = std::tuple(Packing{WeightFormat::kMxfp4}, AdapterSpec{.ranks = {16, 0}});
  Check(c);
  std::swap(c.gate_up, c.down);
  Check(c);
}

TEST_P(ExpertsTest, Fp8Activations) {
  UseOptions({.fp8_activations = true});
  ExpertsCase c = {.hidden = 272,
                   .width = 144,
                   .experts = 5,
                   .k = 2,
                   .first_slot = 2,
                   .distinct_rows = 3,
                   .packing = {WeightFormat::kFp8, 16}};
  for (const AdapterSpec& spec : {AdapterSpec{}, AdapterSpec{.ranks = {16}}}) {
    c.gate_up = c.down = spec;
    SCOPED_TRACE(Describe(c));
    ExpertsProblem problem(*this, c);
    for (const int rows : {kLeastRowsToQuantise - 1, kLeastRowsToQuantise, 1031})
      Run(problem, problem.RandomBatch(rows), false);
  }
}

TEST_P(ExpertsTest, Fp8ActivationsWithWholeBlocks) {
  UseOptions({.fp8_activations = true});
  ExpertsCase c = {.hidden = 384, .width = 256, .experts = 5, .k = 2, .distinct_rows = 3};
  std::tie(c.packing, c.first_slot, c.biases, c.activation) = std::tuple(kFp8Blocks, 2, true, kClampedWithOffset);
  const ExpertsCase large = {
      .hidden = 2048, .width = 768, .experts = 4, .k = 4, .distinct_rows = 2, .packing = kFp8Blocks};
  for (const ExpertsCase& each : {c, large}) {
    SCOPED_TRACE(Describe(each));
    ExpertsProblem problem(*this, each);
    Run(problem, problem.RandomBatch(kLeastRowsToQuantise), false);
    if (!gpu()) return;
    Run(problem, problem.RandomBatch(1500), false);
    Run(problem, problem.RandomBatch(kLeastRowsToQuantise + 1, true), false);
  }
}

// Enough experts that a block does several pieces, with widths that end in every part of a stage.
TEST_P(ExpertsTest, PackedExpertsWithFewRowsEach) {
  if (!gpu()) GTEST_SKIP() << "the CPU has no tiles";
  for (const Packing& packing :
       {Packing{WeightFormat::kFp8, 32}, Packing{WeightFormat::kMxfp4}, Packing{WeightFormat::kInt4}}) {
    ExpertsCase c = {.hidden = 1088, .width = 352, .experts = 48, .k = 4, .distinct_rows = 3, .packing = packing};
    std::tie(c.biases, c.activation) = std::tuple(true, kClampedWithOffset);
    SCOPED_TRACE(Describe(c));
    ExpertsProblem problem(*this, c);
    for (const int rows : {9, 47, 150}) Run(problem, problem.RandomBatch(rows), false);
  }
}

// Rows of whole cache lines take one kernel and other rows another, so the two products may differ in that.
TEST_P(ExpertsTest, PackedMxfp4RowsOfWholeCacheLinesOrNot) {
  if (!gpu()) GTEST_SKIP() << "the CPU has no tiles";
  for (const auto& [hidden, width] : {std::pair(768, 256), {1024, 160}, {2880, 256}}) {
    const ExpertsCase c = {.hidden = hidden,
                           .width = width,
                           .experts = 24,
                           .k = 2,
                           .distinct_rows = 3,
                           .packing = {WeightFormat::kMxfp4},
                           .biases = width == 160};
    SCOPED_TRACE(Describe(c));
    ExpertsProblem problem(*this, c);
    for (const int rows : {2, 40, 130}) Run(problem, problem.RandomBatch(rows), false);
  }
}

TEST_P(ExpertsTest, GraphFollowsNewRoutes) {
  const AdapterSpec spec = {.ranks = {16, 8}};
  ExpertsProblem problem(*this, {.hidden = 256, .width = 128, .experts = 8, .k = 4, .gate_up = spec, .down = spec});
  for (const int rows : {1, 8, 64}) {
    RoutedBatch batch = problem.RandomBatch(rows);
    MakeWeightsPositive(batch);
    problem.Queue(batch);
    const auto graph = Require(device().Capture([&] { problem.Queue(batch); }));
    for (const bool one_expert : {true, false}) {
      const RoutedBatch next = problem.RandomBatch(rows, one_expert);
      batch.sources = next.sources;
      for (Tensor RoutedBatch::*input : {&RoutedBatch::x, &RoutedBatch::slots, &RoutedBatch::adapters}) {
        for (int r = 0; r < rows; ++r) (batch.*input).CopyRow(r, next.*input, r);
        (batch.*input).Upload();
      }
      graph->Launch();
      problem.Expect(batch);
    }
  }
}

TEST_P(ExpertsTest, DeterministicWhateverTheBatchAndSlot) {
  UseOptions({.deterministic = true});
  const AdapterSpec spec = {.ranks = {16, 8}};
  for (const ExpertsCase& c :
       {ExpertsCase{.hidden = 50, .width = 20, .experts = 5, .k = 3, .gate_up = spec, .down = spec},
        ExpertsCase{.hidden = 640, .width = 128, .experts = 8, .k = 4},
        ExpertsCase{.hidden = 256, .width = 128, .experts = 8, .k = 4, .packing = kTwelveBits},
        ExpertsCase{.hidden = 352, .width = 96, .experts = 8, .k = 4, .down = spec, .packing = {WeightFormat::kMxfp4}},
        ExpertsCase{.hidden = 352, .width = 96, .experts = 8, .k = 4, .packing = {WeightFormat::kInt4}},
        ExpertsCase{.hidden = 272, .width = 144, .experts = 8, .k = 4, .packing = {WeightFormat::kFp8, 16}},
        ExpertsCase{.hidden = 640, .width = 128, .experts = 8, .k = 4, .gate_up = spec, .down = spec}}) {
    SCOPED_TRACE(Describe(c));
    ExpertsProblem problem(*this, c);
    RoutedBatch whole = problem.RandomBatch(300);
    MakeWeightsPositive(whole);
    problem.Queue(whole);
    problem.Expect(whole);

    const std::vector<int32_t> places = Shuffled(c.experts);
    problem.Rearrange(places);
    for (int r = 0; r < 300; ++r) {
      if (whole.adapters.at(r, 0) >= 0) whole.adapters.Set(r, 0, 1 - whole.adapters.at(r, 0));
      for (int j = 0; j < c.k; ++j) {
        if (whole.slots.at(r, j) >= 0) whole.slots.Set(r, j, places[static_cast<int>(whole.slots.at(r, j))]);
      }
    }
    for (const int rows : {1, 2, 8, 9, 33, 130}) {
      std::vector<int32_t> picked = Shuffled(300);
      picked.resize(rows);
      RoutedBatch batch = {.x = Select(whole.x, picked),
                           .slots = Select(whole.slots, picked),
                           .weights = Select(whole.weights, picked),
                           .adapters = Select(whole.adapters, picked),
                           .out = Poisoned(activations(), rows, c.hidden)};
      problem.Queue(batch);
      ExpectSameBits("out", batch.out, whole.out, picked);
    }
  }
}

TEST_P(ExpertsTest, UnalignedViews) {
  Check({.hidden = 128, .width = 64, .experts = 4, .k = 2, .gate_up = {.ranks = {8}}, .layout = Layout::kUnaligned});
}

MOIETY_ON_EACH_BACKEND_AND_FORMAT(ExpertsTest);

}  // namespace
}  // namespace moiety::testing
