#include "parallel/token_exchange.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <random>
#include <span>
#include <vector>

#include "tests/parallel/job.h"

namespace moiety {
namespace {

constexpr int kHidden = 3;
constexpr int kTopK = 3;
constexpr int kExpertSlotsPerRank = 3;
constexpr int kMaxRows = 7;

// The tokens of one data-parallel group in one step.
struct Batch {
  std::vector<float> x;           // [rows, kHidden]
  std::vector<int32_t> experts;   // [rows, kTopK]: logical experts, or -1 in a padding row.
  std::vector<float> weights;     // [rows, kTopK]
  std::vector<int32_t> adapters;  // [rows]

  int64_t rows() const { return std::ssize(adapters); }
};

// What every rank draws alike from a seed. `expert_in` is the placement: the logical expert in each expert slot.
struct Scenario {
  std::vector<Batch> batches;  // One for each data-parallel group.
  std::vector<int32_t> expert_in;
  bool fixed_capacity = false;
  bool has_partial = false;
};

enum class Routing { kUniform, kAllToOneRank };

struct Layout {
  int tp_size = 1;
  int dp_size = 1;
  ExchangeOptions options;
  // Whether values are fractions, whose sums depend on their order. Sums of the small whole numbers are always exact.
  bool fractions = false;

  int ranks() const { return tp_size * dp_size; }
};

Batch RandomBatch(const Layout& layout, int rows, std::vector<int32_t> candidates, std::mt19937& random) {
  const auto number = [&] { return static_cast<float>(1 + random() % 9) / (layout.fractions ? 7.0F : 1.0F); };
  const int real_rows = random() % 2 == 0 ? rows : static_cast<int>(random() % (rows + 1));
  Batch batch;
  for (int row = 0; row < rows; ++row) {
    const bool padding = layout.options.padding_anywhere ? random() % 3 == 0 : row >= real_rows;
    std::shuffle(candidates.begin(), candidates.end(), random);
    for (int k = 0; k < kTopK; ++k) {
      batch.experts.push_back(padding ? -1 : candidates[k]);
      batch.weights.push_back(number());
    }
    for (int i = 0; i < kHidden; ++i) batch.x.push_back(number());
    batch.adapters.push_back(static_cast<int32_t>(random() % 4) - 1);
  }
  return batch;
}

Scenario RandomScenario(const Layout& layout, Routing routing, std::mt19937& random) {
  Scenario scenario{.fixed_capacity = random() % 2 == 0, .has_partial = random() % 2 == 0};
  scenario.expert_in.resize(static_cast<size_t>(layout.ranks()) * kExpertSlotsPerRank);
  std::iota(scenario.expert_in.begin(), scenario.expert_in.end(), 0);
  std::shuffle(scenario.expert_in.begin(), scenario.expert_in.end(), random);
  std::vector<int32_t> candidates = scenario.expert_in;
  if (routing == Routing::kAllToOneRank) {
    const auto first = candidates.begin() + static_cast<int>(random() % layout.ranks()) * int64_t{kExpertSlotsPerRank};
    candidates = {first, first + kExpertSlotsPerRank};
  }
  // A quarter of the batches are empty and a quarter are full, but a step always has a row somewhere.
  const int busy = static_cast<int>(random() % layout.dp_size);
  for (int group = 0; group < layout.dp_size; ++group) {
    const int rows = std::clamp(static_cast<int>(random() % (kMaxRows + 5)) - 2, group == busy ? 1 : 0, kMaxRows);
    scenario.batches.push_back(RandomBatch(layout, rows, candidates, random));
  }
  return scenario;
}

// One element of a route's result. It depends on everything that must travel with a token.
float ExpertOutput(float x, int expert, float weight, int adapter) {
  const volatile float product = weight * (x + static_cast<float>(10 * expert + 200 * adapter));  // Never fused.
  return product;
}

// One rank's term of the tensor-parallel sum that Run folds into its own.
float PartialOf(int tp_rank, size_t index) { return static_cast<float>((tp_rank + 1) * (index + 1)); }

// What a single process would compute: each token's routes, added in top-k order.
std::vector<float> Reference(const Scenario& scenario, const Topology& topology) {
  const Batch& batch = scenario.batches[topology.dp_rank()];
  std::vector<float> out(batch.x.size());
  for (size_t i = 0; i < out.size(); ++i) {
    const size_t row = i / kHidden;
    for (size_t route = row * kTopK; route < (row + 1) * kTopK; ++route) {
      if (batch.experts[route] < 0) continue;
      out[i] += ExpertOutput(batch.x[i], batch.experts[route], batch.weights[route], batch.adapters[row]);
    }
    float partial = 0;
    for (int tp_rank = 0; tp_rank < topology.tp_size; ++tp_rank) partial += PartialOf(tp_rank, i);
    if (scenario.has_partial) out[i] += partial;
  }
  return out;
}

// One rank's exchange, which is reused from step to step so that stale rows in its buffers would show.
class ExchangeRank {
 public:
  ExchangeRank(const Layout& layout, World& world)
      : topology_{world.rank(), layout.tp_size, layout.dp_size, /*expert_parallel=*/true},
        backend_(MakeCpuBackend({.deterministic = layout.options.ordered})) {
    for (const int color : {0, topology_.dp_rank(), topology_.tp_rank()}) {
      communicators_.push_back(MakeCommunicator(world, *backend_, color, {.ordered = layout.options.ordered}).value());
    }
    const Communicators all{communicators_[0].get(), communicators_[1].get(), communicators_[2].get()};
    exchange_ = TokenExchange::Create(layout.options, topology_, all, world, *backend_).value();
  }

  const Topology& topology() const { return topology_; }
  int64_t rows_applied() const { return rows_applied_; }

  std::vector<float> Run(const Scenario& scenario) {
    Batch batch = scenario.batches[topology_.dp_rank()];
    std::vector<int32_t> slots = batch.experts;
    for (int32_t& slot : slots) {
      if (slot >= 0)
        slot = static_cast<int32_t>(std::ranges::find(scenario.expert_in, slot) - scenario.expert_in.begin());
    }
    std::vector<float> partial(batch.x.size());
    for (size_t i = 0; i < partial.size(); ++i) partial[i] = PartialOf(topology_.tp_rank(), i);
    std::vector<float> out(batch.x.size(), NAN);
    const auto floats = [&](std::vector<float>& values, int cols) {
      return View::Dense(values.data(), DType::kF32, batch.rows(), cols);
    };
    const Tokens tokens{floats(batch.x, kHidden),
                        {View::Dense(slots.data(), DType::kI32, batch.rows(), kTopK), floats(batch.weights, kTopK)},
                        View::Dense(batch.adapters.data(), DType::kI32, batch.rows(), 1)};
    const ExchangeStep step{std::ranges::max(scenario.batches, {}, &Batch::rows).rows(), scenario.fixed_capacity};
    exchange_->Run(
        step, tokens, [&](const Tokens& arrived, View results) { ApplyExperts(scenario, arrived, results); },
        scenario.has_partial ? floats(partial, kHidden) : View{}, floats(out, kHidden));
    return out;
  }

 private:
  void ApplyExperts(const Scenario& scenario, const Tokens& tokens, View results) {
    rows_applied_ = tokens.x.rows;
    const int64_t routes = tokens.routes.slots.cols;
    for (int64_t i = 0; i < results.elements(); ++i) {
      const int64_t row = i / kHidden;
      float sum = 0;
      for (int64_t route = row * routes; route < (row + 1) * routes; ++route) {
        const int32_t slot = tokens.routes.slots.as<int32_t>()[route];
        if (slot < 0 || slot / kExpertSlotsPerRank != topology_.rank) continue;
        sum += ExpertOutput(tokens.x.as<float>()[i], scenario.expert_in.at(slot),
                            tokens.routes.weights.as<float>()[route], tokens.adapters.as<int32_t>()[row]);
      }
      results.as<float>()[i] = sum;
    }
  }

  Topology topology_;
  std::unique_ptr<Backend> backend_;
  std::vector<std::unique_ptr<Communicator>> communicators_;
  std::unique_ptr<TokenExchange> exchange_;
  int64_t rows_applied_ = 0;
};

using RankCheck = std::function<void(const Layout& layout, ExchangeRank& rank, std::mt19937& random)>;

// Runs `check` for every way to split the job into TP x DP, and both kinds of padding.
void OnEveryLayout(const std::vector<ExchangeKind>& kinds, bool ordered, const RankCheck& check) {
  int seed = 0;
  for (const int ranks : JobSizes()) {
    for (int tp_size = 1; tp_size <= ranks; ++tp_size) {
      if (ranks % tp_size != 0) continue;
      for (const ExchangeKind kind : kinds) {
        for (const bool padding_anywhere : {false, true}) {
          const Layout layout{tp_size,
                              ranks / tp_size,
                              {kind, kMaxRows, kHidden, kTopK, kExpertSlotsPerRank, ordered, padding_anywhere},
                              /*fractions=*/ordered};
          ++seed;
          RunJob(ranks, [&](World& world) {
            SCOPED_TRACE(absl::StrCat("TP ", tp_size, " x DP ", layout.dp_size, ", kind ", static_cast<int>(kind),
                                      padding_anywhere ? ", padding anywhere" : "", ", seed ", seed));
            ExchangeRank rank(layout, world);
            std::mt19937 random(seed);
            check(layout, rank, random);
          });
        }
      }
    }
  }
}

const std::vector<ExchangeKind> kEveryKind = {ExchangeKind::kAuto, ExchangeKind::kAllGather, ExchangeKind::kAllToAll};

RankCheck MatchesTheReference(Routing routing, int steps) {
  return [=](const Layout& layout, ExchangeRank& rank, std::mt19937& random) {
    for (int step = 0; step < steps; ++step) {
      const Scenario scenario = RandomScenario(layout, routing, random);
      EXPECT_EQ(rank.Run(scenario), Reference(scenario, rank.topology())) << "step " << step;
    }
  };
}

TEST(TokenExchange, GivesEveryTokenTheSumOfItsRoutes) {
  OnEveryLayout(kEveryKind, /*ordered=*/false, MatchesTheReference(Routing::kUniform, 12));
}

TEST(TokenExchange, DropsNothingWhenAllTokensGoToOneRank) {
  for (const bool ordered : {false, true}) {
    OnEveryLayout(kEveryKind, ordered, MatchesTheReference(Routing::kAllToOneRank, 6));
  }
}

// The values are fractions and every step has a new placement, so only a sum in top-k order gives the reference's bits.
TEST(TokenExchange, OrderedSumsHaveTheSameBitsUnderEveryPlacement) {
  OnEveryLayout(kEveryKind, /*ordered=*/true, MatchesTheReference(Routing::kUniform, 12));
}

TEST(TokenExchange, ACountedAllToAllSendsATokenOnceToEachRankThatItNeeds) {
  const auto check = [](const Layout& layout, ExchangeRank& rank, std::mt19937& random) {
    for (int step = 0; step < 6 && layout.ranks() > 1; ++step) {
      Scenario scenario = RandomScenario(layout, Routing::kUniform, random);
      scenario.fixed_capacity = false;
      const auto mine = std::span(scenario.expert_in)
                            .subspan(rank.topology().rank * size_t{kExpertSlotsPerRank}, kExpertSlotsPerRank);
      int64_t needed = 0;
      for (const Batch& batch : scenario.batches) {
        for (auto row = batch.experts.begin(); row != batch.experts.end(); row += kTopK) {
          needed += std::find_first_of(row, row + kTopK, mine.begin(), mine.end()) != row + kTopK;
        }
      }
      rank.Run(scenario);
      EXPECT_EQ(rank.rows_applied(), needed) << "step " << step;
    }
  };
  OnEveryLayout({ExchangeKind::kAllToAll}, /*ordered=*/false, check);
}

}  // namespace
}  // namespace moiety
