#include "parallel/token_exchange.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "parallel/wait.h"

namespace moiety {
namespace {

std::array<View, 4> ViewsOf(const Tokens& tokens) {
  return {tokens.x, tokens.routes.slots, tokens.routes.weights, tokens.adapters};
}

}  // namespace

StatusOr<std::unique_ptr<TokenExchange>> TokenExchange::Create(const ExchangeOptions& options, const Topology& topology,
                                                               const Communicators& communicators, World& world,
                                                               Backend& backend) {
  std::unique_ptr<TokenExchange> exchange(new TokenExchange(options, topology, communicators, world, backend));
  RETURN_IF_ERROR(exchange->Allocate());
  return exchange;
}

TokenExchange::TokenExchange(const ExchangeOptions& options, const Topology& topology,
                             const Communicators& communicators, World& world, Backend& backend)
    : options_(options), topology_(topology), communicators_(communicators), world_(world), backend_(backend) {
  options_.ordered &= topology.ep_size() > 1;
}

Status TokenExchange::Allocate() {
  if (topology_.ep_size() == 1) return OkStatus();
  Device& device = backend_.device();
  const DType dtype = backend_.activation_dtype();
  const int ranks = topology_.ranks();
  const int64_t rows = options_.max_rows * (options_.ordered ? options_.routes_per_row : 1);
  const int routes = options_.ordered ? 1 : options_.routes_per_row;

  if (topology_.dp_size > 1 || options_.kind == ExchangeKind::kAllToAll) {
    const int64_t places = ranks * CeilDiv(rows, topology_.tp_size);
    for (Tokens* tokens : {&outgoing_, &incoming_}) {
      device_memory_.Plan(tokens->x, dtype, places, options_.hidden);
      device_memory_.Plan(tokens->routes.slots, DType::kI32, places, routes);
      device_memory_.Plan(tokens->routes.weights, DType::kF32, places, routes);
      device_memory_.Plan(tokens->adapters, DType::kI32, places, 1);
    }
    device_memory_.Plan(results_, dtype, places, options_.hidden);
    device_memory_.Plan(places_, DType::kI32, places, 1);
    device_memory_.Plan(counts_, DType::kI32, ranks, ranks);
    host_memory_.Plan(host_counts_, DType::kI32, ranks, ranks);
    RETURN_IF_ERROR(host_memory_.AllocateHost(device));
    counted_ = device.NewEvent();
  }
  if (options_.ordered) {
    for (View* view : {&singles_.x, &single_results_}) device_memory_.Plan(*view, dtype, rows, options_.hidden);
    for (View* view : {&singles_.adapters, &single_owners_, &single_rows_})
      device_memory_.Plan(*view, DType::kI32, rows, 1);
  }
  RETURN_IF_ERROR(device_memory_.Allocate(device, MemoryTag::kScratch));
  if (!options_.ordered) return OkStatus();

  std::vector<int32_t> numbers(rows);
  const View host = View::Dense(numbers.data(), DType::kI32, rows, 1);
  for (int32_t i = 0; i < rows; ++i) numbers[i] = i;
  RETURN_IF_ERROR(device.Transfer(host, single_rows_));
  for (int32_t& number : numbers) number /= options_.routes_per_row;
  return device.Transfer(host, single_owners_);
}

void TokenExchange::Run(const ExchangeStep& step, const Tokens& tokens, Apply apply, View partial, View out) {
  if (!options_.ordered) {
    Deliver(step, tokens, apply, out);
    if (partial) backend_.Add(partial, out);
    communicators_.tensor->Sum(out);
    return;
  }
  // Each route becomes a row of its own. Exactly one rank computes that row and the others contribute zeros, so the
  // sums over ranks are exact, and only SumRows rounds.
  const int routes = options_.routes_per_row;
  const int64_t rows = tokens.x.rows * routes;
  const Tokens singles = {singles_.x.Rows(0, rows),
                          {tokens.routes.slots.Shaped(rows, 1), tokens.routes.weights.Shaped(rows, 1)},
                          singles_.adapters.Rows(0, rows)};
  const View results = single_results_.Rows(0, rows);
  backend_.GatherRows(tokens.x, single_owners_.as<int32_t>(), singles.x);
  backend_.GatherRows(tokens.adapters, single_owners_.as<int32_t>(), singles.adapters);
  Deliver({step.most_rows * routes, step.fixed_capacity}, singles, apply, results);
  communicators_.tensor->Sum(results);
  backend_.SumRows(results, single_rows_.Shaped(out.rows, routes), out);
  if (partial) {
    communicators_.tensor->Sum(partial);
    backend_.Add(partial, out);
  }
}

// Under kAuto, chooses whichever kind sends fewer rows for each token of a data-parallel group, assuming uniform
// routing. `visits` is the chance that a row goes to a given rank.
bool TokenExchange::UsesAllToAll(bool fixed_capacity) const {
  if (options_.kind != ExchangeKind::kAuto) return options_.kind == ExchangeKind::kAllToAll;
  const double ranks = topology_.ranks();
  const int routes = options_.routes_per_row;
  const double visits = options_.ordered ? 1 / ranks : 1 - std::pow(1 - 1 / ranks, routes);
  return (ranks - 1) * (fixed_capacity ? 1 : visits) / topology_.tp_size < topology_.dp_size - 1;
}

void TokenExchange::Deliver(const ExchangeStep& step, const Tokens& tokens, Apply apply, View out) {
  if (topology_.ep_size() > 1 && UsesAllToAll(step.fixed_capacity)) {
    ByAllToAll(step, tokens, apply, out);
  } else if (topology_.ep_size() > 1 && topology_.dp_size > 1) {
    ByAllGather(step, tokens, apply, out);
  } else {
    apply(tokens, out);  // No token needs to move: every rank that holds one of its experts already has it.
  }
}

void TokenExchange::Pack(const Tokens& tokens, int ranks, int64_t capacity, const Tokens& packed) {
  backend_.Pack({.x = tokens.x,
                 .routes = tokens.routes,
                 .adapters = tokens.adapters.as<int32_t>(),
                 .ranks = ranks,
                 .slots_per_rank = options_.slots_per_rank * (topology_.ranks() / ranks),
                 .capacity = static_cast<int>(capacity),
                 .packed_x = packed.x,
                 .packed_routes = packed.routes,
                 .packed_adapters = packed.adapters.as<int32_t>(),
                 .counts = counts_.Rows(topology_.rank, 1).as<int32_t>(),
                 .places = places_.Shaped(tokens.x.rows, ranks)});
}

// Every data-parallel group gets all the tokens of all groups. A reduce-scatter then sums the results, and returns each
// group's rows to it.
void TokenExchange::ByAllGather(const ExchangeStep& step, const Tokens& tokens, Apply apply, View out) {
  const int64_t capacity = step.most_rows;
  const Tokens all = incoming_.Rows(0, capacity * topology_.dp_size);
  // Packing for one destination copies the rows that are not padding, and marks the rest as unused.
  Pack(tokens, 1, capacity, all.Rows(capacity * topology_.dp_rank(), capacity));
  communicators_.data->AllGather(ViewsOf(all));
  const View results = results_.Rows(0, all.x.rows);
  apply(all, results);
  if (out.rows == capacity && !options_.padding_anywhere) {
    communicators_.data->ReduceScatter(results, out);
  } else {
    communicators_.data->ReduceScatter(results, outgoing_.x.Rows(0, capacity));
    backend_.GatherRows(outgoing_.x, places_.as<int32_t>(), out);
  }
}

// The tensor-parallel ranks of a group divide its tokens among them. Each sends its own tokens, once to every rank that
// holds one of their experts.
void TokenExchange::ByAllToAll(const ExchangeStep& step, const Tokens& tokens, Apply apply, View out) {
  const int ranks = topology_.ranks();
  const int64_t capacity = CeilDiv(step.most_rows, topology_.tp_size);
  const Range mine = topology_.ShareUnevenly(tokens.x.rows);
  const Tokens packed = outgoing_.Rows(0, ranks * capacity);
  Pack(tokens.Rows(mine.begin, mine.size), ranks, capacity, packed);
  if (step.fixed_capacity) {
    const Tokens received = incoming_.Rows(0, packed.x.rows);
    const View results = results_.Rows(0, packed.x.rows);
    communicators_.all->AllToAll(ViewsOf(packed), ViewsOf(received));
    apply(received, results);
    communicators_.all->AllToAll({&results, 1}, {&packed.x, 1});
  } else {
    ExchangeCounted(packed, apply);
  }
  if (topology_.tp_size > 1) backend_.device().Zero(out);
  backend_.SumRows(packed.x, places_.Shaped(mine.size, ranks), out.Rows(mine.begin, mine.size));
}

void TokenExchange::ExchangeCounted(const Tokens& packed, Apply apply) {
  const int ranks = topology_.ranks();
  const int me = topology_.rank;
  const int64_t capacity = packed.x.rows / ranks;
  communicators_.all->AllGather({&counts_, 1});
  backend_.device().Copy(counts_, host_counts_);
  counted_->Record();
  Await(*counted_, world_);
  const auto count = [&](int from, int to) { return host_counts_.as<int32_t>()[from * ranks + to]; };

  std::vector<Message> sends;
  std::vector<Message> receives;
  std::vector<Message> answers;
  std::vector<Message> returns;
  int64_t received = 0;
  for (int peer = 0; peer < ranks; ++peer) {
    if (const int64_t rows = count(me, peer); rows > 0) {
      for (const View& view : ViewsOf(packed.Rows(peer * capacity, rows))) sends.push_back({peer, view});
      returns.push_back({peer, packed.x.Rows(peer * capacity, rows)});
    }
    if (const int64_t rows = count(peer, me); rows > 0) {
      for (const View& view : ViewsOf(incoming_.Rows(received, rows))) receives.push_back({peer, view});
      answers.push_back({peer, results_.Rows(received, rows)});
      received += rows;
    }
  }
  communicators_.all->Exchange(sends, receives);
  apply(incoming_.Rows(0, received), results_.Rows(0, received));
  communicators_.all->Exchange(answers, returns);
}

}  // namespace moiety
