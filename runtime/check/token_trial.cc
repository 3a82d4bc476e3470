#include "runtime/check/token_trial.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <utility>

namespace moiety {
namespace {

constexpr int kDecodeRows = 32;
constexpr int kTopK = 8;
constexpr int kMostSlotsPerRank = 4;
constexpr int kMostSlots = 1024;  // As many experts as a model may have.
constexpr int kExpertWidth = 64;
// Ranks round their partial sums, to BF16 on a GPU. A route that is lost or doubled moves a token's result by a third
// of its root mean square.
constexpr double kTolerance = 0.03;

class TokenTrials {
 public:
  TokenTrials(const CheckContext& context, const Topology& topology, const ExchangeOptions& options)
      : context_(context), topology_(topology), options_(options), slots_(options.slots_per_rank * topology.ranks()) {}

  Status Allocate() {
    const int64_t rows = options_.max_rows;
    const int64_t hidden = options_.hidden;
    memory_.Plan(gate_up_, options_.dtype, int64_t{slots_} * 2 * kExpertWidth, hidden);
    memory_.Plan(down_, options_.dtype, slots_ * hidden, kExpertWidth);
    for (View* view : {&tokens_.x, &got_, &wanted_}) memory_.Plan(*view, options_.dtype, rows, hidden);
    memory_.Plan(tokens_.routes.slots, DType::kI32, rows, kTopK);
    memory_.Plan(tokens_.routes.weights, DType::kF32, rows, kTopK);
    memory_.Plan(tokens_.adapters, DType::kI32, rows, 1);
    RETURN_IF_ERROR(context_.world.Agree(memory_.Allocate(context_.device(), MemoryTag::kScratch)));
    FillRandom(1, 0, 3 / std::sqrt(static_cast<float>(hidden)), gate_up_);
    FillRandom(2, 0, 0.2F, down_);
    FillRandom(3, 1, 0, tokens_.routes.weights);
    return OkStatus();
  }

  void Run(TokenExchange& exchange, int64_t rows, const std::string& path) const {
    const Tokens tokens = tokens_.Rows(0, rows);
    // The first run of a prefill tries packed messages. Later runs are captured in a graph, where nothing may wait.
    bool may_wait = rows != kDecodeRows;
    const auto run = [&] {
      const ExchangeStep step = {.most_rows = rows, .may_wait = std::exchange(may_wait, false)};
      const ExchangeHandle handle = exchange.Dispatch(exchange.plan().Cut(step), tokens);
      const auto own_experts = [this](const ExpertWork& work) {
        RunExperts(work, {int64_t{topology_.rank} * options_.slots_per_rank, options_.slots_per_rank});
      };
      exchange.Combine(handle, own_experts, {}, got_.Rows(0, rows));
    };
    // For a prefill: the bytes of this rank's share of the tokens, there and back.
    const int64_t bytes = rows == kDecodeRows ? 0 : 2 * tokens.x.bytes() / topology_.tp_size;
    RunTrial(context_,
             {absl::StrCat("Token exchange of ", rows, " tokens, TP ", topology_.tp_size, " x DP ", topology_.dp_size),
              path, bytes, [&](uint64_t seed) { return Prepare(seed + topology_.dp_rank(), tokens); }, run,
              [&](uint64_t /*seed*/) { return Verify(rows); }});
  }

 private:
  void FillRandom(uint64_t key, float mean, float spread, View out) const {
    context_.backend.FillRandom({.key = MixBits(key), .row_step = out.cols, .mean = mean, .spread = spread}, out);
  }

  void RunExperts(const ExpertWork& work, Range slots) const {
    const auto weight = [&](View all) {
      const int64_t each = all.rows / slots_;
      return Weight{.values = all.Rows(slots.begin * each, slots.size * each), .count = slots.size};
    };
    context_.backend.Experts({.x = work.tokens.x,
                              .routes = work.tokens.routes,
                              .first_slot = static_cast<int>(slots.begin),
                              .total_slots = slots_,
                              .gate_up = weight(gate_up_),
                              .down = weight(down_),
                              .out = work.out,
                              .routed_only = work.routed_only,
                              .each_route = work.each_route});
  }

  Status Prepare(uint64_t key, const Tokens& tokens) const {
    std::vector<int32_t> all(slots_);
    std::iota(all.begin(), all.end(), 0);
    std::vector<int32_t> routes;
    std::mt19937_64 random(key);
    for (int64_t row = 0; row < tokens.rows(); ++row)
      std::ranges::sample(all, std::back_inserter(routes), kTopK, random);
    RETURN_IF_ERROR(
        context_.device().Transfer(View::Dense(routes.data(), DType::kI32, tokens.rows(), kTopK), tokens.routes.slots));
    FillRandom(key, 0, 1, tokens.x);
    RunExperts({tokens, wanted_.Rows(0, tokens.rows())}, {0, slots_});
    return context_.device().Synchronize();
  }

  StatusOr<std::vector<float>> Download(View from) const {
    std::string bytes(from.bytes(), '\0');
    RETURN_IF_ERROR(context_.device().Transfer(from, View::Dense(bytes.data(), from.dtype, from.rows, from.cols)));
    std::vector<float> values(from.elements());
    Convert(bytes.data(), from.dtype, values.data(), DType::kF32, from.elements());
    return values;
  }

  Status Verify(int64_t rows) const {
    ASSIGN_OR_RETURN(const std::vector<float> got, Download(got_.Rows(0, rows)));
    ASSIGN_OR_RETURN(const std::vector<float> wanted, Download(wanted_.Rows(0, rows)));
    for (int64_t row = 0; row < rows; ++row) {
      double error = 0;
      double size = 0;
      for (int64_t i = row * options_.hidden; i < (row + 1) * options_.hidden; ++i) {
        error += (got[i] - wanted[i]) * (got[i] - wanted[i]);
        size += wanted[i] * wanted[i];
      }
      if (!(error < kTolerance * kTolerance * size))
        return absl::DataLossError(absl::StrCat("token ", row, " came back wrong"));
    }
    return OkStatus();
  }

  const CheckContext& context_;
  Topology topology_;
  ExchangeOptions options_;
  int slots_;  // Of all ranks.
  Arena memory_;
  View gate_up_;
  View down_;
  Tokens tokens_;
  View got_;
  View wanted_;
};

}  // namespace

Status CheckTokenExchange(const CheckContext& context, const EngineOptions& options, const Topology& topology,
                          int ranks_per_host, ExchangeLinks links) {
  const bool gpu = context.device().is_gpu();
  ExchangeOptions shape = {
      .max_rows = gpu ? 1024 : 128,
      .hidden = gpu ? 4096 : 512,
      .dtype = context.backend.activation_dtype(),
      .routes_per_row = kTopK,
      .slots_per_rank = std::clamp(kMostSlots / topology.ranks(), 1, kMostSlotsPerRank),
      .ranks_per_host = ranks_per_host,
      .peer_memory = gpu && !options.disable_custom_all_reduce && options.expert_exchange != ExchangeChoice::kAllGather,
      .always_travel = true,
      .ordered = options.deterministic};
  shape.least_saved_bytes = 0;
  std::unique_ptr<PeerMemory> peers;
  if (const int64_t bytes = TokenExchange(shape, topology).shared_bytes(); bytes > 0) {
    ASSIGN_OR_RETURN(peers, MapPeerMemory(context.world, context.device(), ranks_per_host, bytes));
  }
  shape.peer_memory = peers != nullptr;
  links.peers = peers.get();
  links.world = &context.world;
  TokenExchange exchange(shape, topology);
  RETURN_IF_ERROR(context.world.Agree(exchange.Allocate(links)));

  std::string path = peers ? "peer memory" : context.library();
  if (peers && exchange.plan().hosts() > 1) absl::StrAppend(&path, ", and ", context.library(), " between hosts");
  TokenTrials trials(context, topology, shape);
  RETURN_IF_ERROR(trials.Allocate());
  for (const int64_t rows : {int64_t{kDecodeRows}, shape.max_rows}) trials.Run(exchange, rows, path);
  return OkStatus();
}

}  // namespace moiety
