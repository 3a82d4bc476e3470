#include "parallel/token_exchange.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <functional>
#include <numeric>
#include <random>
#include <vector>

#include "kernels/replica_choice.h"
#include "parallel/traffic.h"
#include "tests/parallel/job.h"
#include "tests/parallel/thread_peer_memory.h"

namespace moiety {
namespace {

constexpr int kHidden = 3;
constexpr int kTopK = 3;
constexpr int kExpertSlotsPerRank = 3;
constexpr int kMaxRows = 7;
constexpr int64_t kResultBytes = 4 * int64_t{kHidden};
constexpr int64_t kTokenBytes = RoundUp(kResultBytes + 8 * int64_t{kTopK} + 4, 16);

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
  bool padded = false;  // Every group claims the most rows, as in a CUDA graph.
  bool has_partial = false;
  bool packs = false;  // Messages between hosts have only the tokens that are needed there.
};

enum class Routing { kUniform, kAllToOneRank };

struct Layout {
  int tp_size = 1;
  int dp_size = 1;
  ExchangeOptions options;
  // Whether values are fractions, whose sums depend on their order. Sums of the small whole numbers are always exact.
  bool fractions = false;

  int ranks() const { return tp_size * dp_size; }
  Topology TopologyOf(int rank) const { return {rank, tp_size, dp_size, /*expert_parallel=*/true}; }
};

Batch RandomBatch(const Layout& layout, int rows, std::vector<int32_t> candidates, std::mt19937& random) {
  const auto number = [&] { return static_cast<float>(1 + random() % 9) / (layout.fractions ? 7.0F : 1.0F); };
  Batch batch;
  for (int row = 0; row < rows; ++row) {
    const bool padding = random() % 4 == 0;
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
  Scenario scenario{.padded = random() % 2 == 0, .has_partial = random() % 2 == 0, .packs = random() % 2 == 0};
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

// One rank's term of the tensor-parallel sum that Combine folds into its own.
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
  ExchangeRank(const Layout& layout, World& world, HostOfThreads& host)
      : topology_(layout.TopologyOf(world.rank())),
        backend_(MakeCpuBackend({.deterministic = layout.options.ordered})),
        all_(CountTraffic(MakeCommunicator(world, *backend_, 0, {}).value(), layout.options.ranks_per_host, traffic_)),
        tensor_(MakeCommunicator(world, *backend_, topology_.dp_rank(), {.ordered = layout.options.ordered}).value()),
        peers_(host, world.rank() % layout.options.ranks_per_host),
        exchange_(layout.options, topology_) {
    EXPECT_EQ(exchange_.Allocate({backend_.get(), all_.get(), tensor_.get(), &peers_, &world}), OkStatus());
  }

  const Topology& topology() const { return topology_; }
  const ExchangePlan& plan() const { return exchange_.plan(); }
  // These two are of the last step.
  const Traffic& traffic() const { return traffic_; }
  int64_t most_rows_at_once() const { return most_rows_at_once_; }

  std::vector<float> Run(const Scenario& scenario) {
    traffic_ = {};
    most_rows_at_once_ = 0;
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
    ExchangeStep step{std::ranges::max(scenario.batches, {}, &Batch::rows).rows(), {}, scenario.packs};
    for (const Batch& each : scenario.batches) {
      if (!scenario.padded) step.group_rows.push_back(each.rows());
    }
    exchange_.Combine(
        exchange_.Dispatch(exchange_.plan().Cut(step), tokens, /*overlaps=*/scenario.has_partial),
        [&](const ExpertWork& work) { RunExperts(scenario, work); },
        scenario.has_partial ? floats(partial, kHidden) : View{}, floats(out, kHidden));
    return out;
  }

 private:
  // Where it may leave a result unwritten, it writes NaN.
  void RunExperts(const Scenario& scenario, const ExpertWork& work) {
    const Tokens& tokens = work.tokens;
    most_rows_at_once_ = std::max(most_rows_at_once_, tokens.rows());
    EXPECT_TRUE(tokens.routes.slots.dense() && tokens.routes.weights.dense() && tokens.adapters.dense());
    const int64_t terms = work.each_route ? 1 : kTopK;
    EXPECT_EQ(work.out.rows * terms, tokens.rows() * kTopK);
    for (int64_t i = 0; i < work.out.elements(); ++i) {
      float sum = 0;
      bool routed = false;
      for (int64_t route = i / kHidden * terms; route < (i / kHidden + 1) * terms; ++route) {
        const int32_t slot = tokens.routes.slots.as<int32_t>()[route];
        if (slot < 0 || slot / kExpertSlotsPerRank != topology_.rank) continue;
        routed = true;
        sum += ExpertOutput(tokens.x.Rows(route / kTopK, 1).as<float>()[i % kHidden], scenario.expert_in.at(slot),
                            tokens.routes.weights.as<float>()[route], tokens.adapters.as<int32_t>()[route / kTopK]);
      }
      work.out.as<float>()[i] = routed || !work.routed_only ? sum : NAN;
    }
  }

  Topology topology_;
  Traffic traffic_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Communicator> all_;
  std::unique_ptr<Communicator> tensor_;
  ThreadPeerMemory peers_;
  TokenExchange exchange_;
  int64_t most_rows_at_once_ = 0;
};

using RankCheck = std::function<void(const Layout& layout, ExchangeRank& rank, std::mt19937& random)>;

// Every way to split a job into TP x DP and into hosts, with and without peer memory.
std::vector<Layout> Layouts(bool ordered) {
  std::vector<Layout> layouts;
  for (const int ranks : JobSizes()) {
    for (int tp_size = 1; tp_size <= ranks; ++tp_size) {
      for (int per_host = 1; per_host <= ranks; ++per_host) {
        if (ranks % tp_size != 0 || ranks % per_host != 0) continue;
        Layout layout{tp_size, ranks / tp_size, {kMaxRows, kHidden, DType::kF32, kTopK, kExpertSlotsPerRank, per_host}};
        layout.options.least_saved_bytes = 0;
        layout.fractions = layout.options.ordered = ordered;
        layouts.push_back(layout);
        layout.options.always_travel = true;
        if (tp_size == ranks) layouts.push_back(layout);
        layout.options.peer_memory = true;
        if (per_host > 1 && ProcessWorld().size() == 1) layouts.push_back(layout);
      }
    }
  }
  return layouts;
}

void OnEveryLayout(bool ordered, const RankCheck& check) {
  int seed = 0;
  for (const Layout& layout : Layouts(ordered)) {
    const int per_host = layout.options.ranks_per_host;
    std::deque<HostOfThreads> hosts;
    for (int rank = 0; rank < layout.ranks(); rank += per_host)
      hosts.emplace_back(per_host, TokenExchange(layout.options, layout.TopologyOf(rank)).shared_bytes());
    ++seed;
    RunJob(layout.ranks(), [&](World& world) {
      SCOPED_TRACE(absl::StrCat("TP ", layout.tp_size, " x DP ", layout.dp_size, ", ", per_host, " ranks a host",
                                layout.options.peer_memory ? ", peer memory" : "", ", seed ", seed));
      ExchangeRank rank(layout, world, hosts[world.rank() / per_host]);
      std::mt19937 random(seed);
      check(layout, rank, random);
    });
  }
}

RankCheck MatchesTheReference(Routing routing, int steps) {
  return [=](const Layout& layout, ExchangeRank& rank, std::mt19937& random) {
    for (int step = 0; step < steps; ++step) {
      const Scenario scenario = RandomScenario(layout, routing, random);
      EXPECT_EQ(rank.Run(scenario), Reference(scenario, rank.topology())) << "step " << step;
    }
  };
}

TEST(TokenExchange, GivesEveryTokenTheSumOfItsRoutes) {
  OnEveryLayout(/*ordered=*/false, MatchesTheReference(Routing::kUniform, 12));
}

TEST(TokenExchange, DropsNothingWhenAllTokensGoToOneRank) {
  for (const bool ordered : {false, true}) OnEveryLayout(ordered, MatchesTheReference(Routing::kAllToOneRank, 6));
}

// The values are fractions and every step has a new placement, so only a sum in top-k order gives the reference's bits.
TEST(TokenExchange, OrderedSumsHaveTheSameBitsUnderEveryPlacement) {
  OnEveryLayout(/*ordered=*/true, MatchesTheReference(Routing::kUniform, 12));
}

// The warm-up runs the largest step, and the experts' scratch memory follows the rows of a call.
TEST(TokenExchange, NoStepGivesTheExpertsMoreRowsAtOnceThanTheLargest) {
  const auto check = [](const Layout& layout, ExchangeRank& rank, std::mt19937& random) {
    Scenario largest = RandomScenario(layout, Routing::kUniform, random);
    for (Batch& batch : largest.batches) batch = RandomBatch(layout, kMaxRows, largest.expert_in, random);
    rank.Run(largest);
    EXPECT_EQ(rank.most_rows_at_once(), rank.plan().chunk_rows());
    for (int step = 0; step < 6; ++step) {
      rank.Run(RandomScenario(layout, Routing::kAllToOneRank, random));
      EXPECT_LE(rank.most_rows_at_once(), rank.plan().chunk_rows());
    }
  };
  for (const bool ordered : {false, true}) OnEveryLayout(ordered, check);
}

// A group's tokens cost the same however many the other groups have.
TEST(TokenExchange, ATokenAndItsResultCrossOnceToEachOtherHost) {
  OnEveryLayout(/*ordered=*/false, [](const Layout& layout, ExchangeRank& rank, std::mt19937& random) {
    const int me = rank.topology().rank;
    const int per_host = layout.options.ranks_per_host;
    for (int step = 0; step < 4 && rank.plan().travels(); ++step) {
      Scenario scenario = RandomScenario(layout, Routing::kUniform, random);
      scenario.padded = scenario.packs = false;
      const auto share = [&](int of) { return CeilDiv(scenario.batches[of / layout.tp_size].rows(), layout.tp_size); };
      int64_t bytes = 0;
      for (int other = me % per_host; other < layout.ranks(); other += per_host)
        bytes += other != me ? share(me) * kTokenBytes + share(other) * kResultBytes : 0;
      rank.Run(scenario);
      EXPECT_EQ(rank.traffic().sent_bytes_between_hosts, bytes) << "step " << step;
      EXPECT_TRUE(!layout.options.peer_memory || rank.traffic().sent_bytes == bytes) << "step " << step;
    }
  });
}

TEST(TokenExchange, TokensUseTheirOwnRanksSharedExpertUnlessThatOverloadsIt) {
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    const bool even = round % 2 == 0;
    const Layout layout{1 + round % 3, 2 + round % 5, {600, kHidden, DType::kF32, kTopK, kExpertSlotsPerRank}};
    ExchangeStep step{.most_rows = 600};
    for (int group = 0; group < layout.dp_size; ++group) step.group_rows.push_back(even ? 600 : random() % 601);
    std::vector<int32_t> replicas = {0};
    for (int rank = 0; rank < layout.ranks(); ++rank) {
      if (rank == 0 || random() % 3 > 0) replicas.push_back(rank * kExpertSlotsPerRank + rank % kExpertSlotsPerRank);
    }
    replicas[0] = static_cast<int32_t>(replicas.size() - 1);

    std::vector<int> loads(layout.ranks());
    int staying = 0;
    for (int group = 0; group < layout.dp_size; ++group) {
      const int first = group * layout.tp_size;
      const TokenExchange exchange(layout.options, layout.TopologyOf(first + round % layout.tp_size));
      const RowSenders senders = exchange.Senders(exchange.plan().Cut(step));
      for (int row = 0; row < step.group_rows[group]; ++row) {
        const int rank = ChooseReplica(replicas.data(), /*shared=*/true, senders, row, group) / kExpertSlotsPerRank;
        ++loads[rank];
        staying += rank == first + row / CeilDiv(step.group_rows[group], layout.tp_size) ? 1 : 0;
      }
    }
    const double rows = std::reduce(loads.begin(), loads.end());
    EXPECT_TRUE(!even || staying == replicas[0] * 600 / layout.tp_size) << round;
    const int rounding = layout.ranks() + layout.tp_size;
    EXPECT_LE(std::ranges::max(loads), rows / replicas[0] + (even ? 0 : rows / layout.ranks() / 4) + rounding) << round;
  }
}

TEST(TokenExchange, APackedTokenCrossesOnlyToTheHostsOfItsRoutes) {
  OnEveryLayout(/*ordered=*/false, [](const Layout& layout, ExchangeRank& rank, std::mt19937& random) {
    const int me = rank.topology().rank;
    const int per_host = layout.options.ranks_per_host;
    for (int step = 0; step < 4 && rank.plan().travels(); ++step) {
      Scenario scenario = RandomScenario(layout, step < 2 ? Routing::kUniform : Routing::kAllToOneRank, random);
      scenario.padded = false;
      scenario.packs = true;
      const auto share = [&](int of) { return CeilDiv(scenario.batches[of / layout.tp_size].rows(), layout.tp_size); };
      const auto routed = [&](int from, int to) {
        const Batch& batch = scenario.batches[from / layout.tp_size];
        const auto there =
            std::span(scenario.expert_in)
                .subspan(int64_t{to - to % per_host} * kExpertSlotsPerRank, int64_t{per_host} * kExpertSlotsPerRank);
        const int64_t first = from % layout.tp_size * share(from);
        int64_t tokens = 0;
        for (int64_t row = first; row < std::min(first + share(from), batch.rows()); ++row)
          tokens +=
              std::ranges::find_first_of(there, std::span(batch.experts).subspan(row * kTopK, kTopK)) != there.end()
                  ? 1
                  : 0;
        return tokens;
      };
      int64_t bytes = 0;
      for (int other = me % per_host; other < layout.ranks(); other += per_host) {
        if (other != me)
          bytes += share(me) * 4 * kTopK + routed(me, other) * kTokenBytes + routed(other, me) * kResultBytes;
      }
      rank.Run(scenario);
      EXPECT_EQ(rank.traffic().sent_bytes_between_hosts, bytes) << "step " << step;
    }
  });
}

}  // namespace
}  // namespace moiety
