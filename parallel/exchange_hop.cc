#include "parallel/exchange_hop.h"

#include <numeric>
#include <vector>

namespace moiety {
namespace {

constexpr int64_t kRowAlignment = 16;

// What both kinds of hop have: the rows of the members, and room for the results.
class HopBase : public ExchangeHop {
 public:
  View results() const final { return ResultRows(results_, {0, starts_.back()}); }

 protected:
  HopBase(const HopShape& shape, const ExchangeOptions& options, const ExchangeLinks& links, Arena& memory)
      : shape_(shape), options_(options), links_(links), starts_(shape.holders.count + 1) {
    PlanResults(results_, memory);
  }

  void PlanResults(View& view, Arena& memory) const {
    memory.Plan(view, options_.dtype, shape_.max_rows * options_.results_per_row(), options_.hidden);
  }
  void PlanTokens(Tokens& tokens, int64_t hidden, Arena& memory) const {
    memory.Plan(tokens.x, options_.dtype, shape_.max_rows, hidden);
    memory.Plan(tokens.routes.slots, DType::kI32, shape_.max_rows, options_.routes_per_row);
    memory.Plan(tokens.routes.weights, DType::kF32, shape_.max_rows, options_.routes_per_row);
    memory.Plan(tokens.adapters, DType::kI32, shape_.max_rows, 1);
  }

  void Begin(std::span<const int64_t> rows, const Tokens& mine) {
    std::partial_sum(rows.begin(), rows.end(), starts_.begin() + 1);
    MOIETY_CHECK(starts_.back() <= shape_.max_rows && mine.rows() <= rows[shape_.member]);
    slots_ = mine.routes.slots;
  }

  Range RowsOf(int member) const { return {starts_[member], starts_[member + 1] - starts_[member]}; }
  View ResultRows(View all, Range rows) const {
    return all.Rows(rows.begin * options_.results_per_row(), rows.size * options_.results_per_row());
  }
  ExpertHolders HoldersEvery(int64_t stride_bytes) const {
    ExpertHolders holders = shape_.holders;
    holders.stride_bytes = stride_bytes;
    return holders;
  }
  void Combine(View first_results, int64_t stride_bytes, View out) const {
    links_.backend->Combine({slots_, HoldersEvery(stride_bytes), first_results, options_.ordered, out});
  }

  HopShape shape_;
  ExchangeOptions options_;
  const ExchangeLinks& links_;
  std::vector<int64_t> starts_;  // Each member's first row, and then the total.
  View slots_;                   // Of the tokens that this rank sent.
  View results_;
};

// A token travels as one record: its hidden state, expert slots, their weights and its adapter slot. So one message to
// each member carries everything.
class MessageHop final : public HopBase {
 public:
  MessageHop(const HopShape& shape, const ExchangeOptions& options, const ExchangeLinks& links, Arena& memory)
      : HopBase(shape, options, links, memory), x_words_(CeilDiv(options.hidden * SizeOf(options.dtype), 4)) {
    const int64_t words = x_words_ + int64_t{2} * options.routes_per_row + 1;
    memory.Plan(records_, DType::kI32, shape.max_rows, RoundUp(words, kRowAlignment / 4));
    PlanResults(returned_, memory);
    if (shape.feeds_experts) PlanTokens(dense_routes_, /*hidden=*/0, memory);
  }

  void Send(std::span<const int64_t> rows, const Tokens& mine) override {
    Begin(rows, mine);
    const Range own = RowsOf(shape_.member);
    const ExpertHolders everyone{.first_slot = shape_.holders.first_slot,
                                 .slots_each = shape_.holders.count * shape_.holders.slots_each};
    links_.backend->Dispatch({mine, everyone, InRecords().Rows(own.begin, own.size)});
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (int member = 0; member < shape_.holders.count; ++member) {
      if (member == shape_.member) continue;
      Add(sends, member, records_.Rows(own.begin, own.size));
      Add(receives, member, records_.Rows(RowsOf(member).begin, RowsOf(member).size));
    }
    links_.all->StartExchange(sends, receives);
  }

  Tokens Receive() override {
    links_.all->FinishExchange();
    const Tokens all = InRecords().Rows(0, starts_.back());
    if (!shape_.feeds_experts) return all;
    const Tokens dense = dense_routes_.Rows(0, all.rows());
    links_.backend->Dispatch({all, {}, dense});
    return {all.x, dense.routes, dense.adapters};
  }

  void Return(View out) override {
    const int64_t own = RowsOf(shape_.member).size;
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (int member = 0; member < shape_.holders.count; ++member) {
      Add(sends, member, ResultRows(results_, RowsOf(member)));
      Add(receives, member, ResultRows(returned_, {member * own, own}));
    }
    links_.all->Exchange(sends, receives);
    const View first = ResultRows(returned_, {0, own});
    Combine(first, first.bytes(), out);
  }

 private:
  Tokens InRecords() const {
    const int64_t k = options_.routes_per_row;
    const View x{records_.data, options_.dtype, records_.rows, options_.hidden,
                 records_.cols * 4 / SizeOf(options_.dtype)};
    View weights = records_.Cols(x_words_ + k, k);
    weights.dtype = DType::kF32;
    return {x, {records_.Cols(x_words_, k), weights}, records_.Cols(x_words_ + 2 * k, 1)};
  }

  void Add(std::vector<Message>& messages, int member, View data) const {
    if (data.rows > 0) messages.push_back({shape_.first_rank + member * shape_.rank_step, data});
  }

  int64_t x_words_;
  View records_;   // I32 [rows, the words of a record]
  View returned_;  // The results for this rank's tokens, from each member in turn.
  Tokens dense_routes_;
};

// One inbox and one buffer of results are enough. A member writes to the inboxes only after the barrier in Return, when
// all have finished reading theirs, and writes results only after the barrier in Receive, when all have read the last.
class PeerHop final : public HopBase {
 public:
  PeerHop(const HopShape& shape, const ExchangeOptions& options, const ExchangeLinks& links, Arena& memory)
      : HopBase(shape, options, links, memory) {
    PlanTokens(inbox_, options.hidden, memory);
  }

  void Send(std::span<const int64_t> rows, const Tokens& mine) override {
    Begin(rows, mine);
    const Tokens own = inbox_.Rows(RowsOf(shape_.member).begin, RowsOf(shape_.member).size);
    const Tokens first = {
        OfFirst(own.x), {OfFirst(own.routes.slots), OfFirst(own.routes.weights)}, OfFirst(own.adapters)};
    links_.backend->Dispatch({mine, HoldersEvery(links_.peers->stride()), first});
    links_.peers->Signal();
  }

  Tokens Receive() override {
    links_.peers->Wait();
    return inbox_.Rows(0, starts_.back());
  }

  void Return(View out) override {
    links_.peers->Barrier();
    Combine(OfFirst(ResultRows(results_, RowsOf(shape_.member))), links_.peers->stride(), out);
  }

 private:
  // The same place in the first member's memory.
  View OfFirst(View own) const {
    own.data = own.as<char>() - shape_.member * links_.peers->stride();
    return own;
  }

  Tokens inbox_;
};

}  // namespace

std::unique_ptr<ExchangeHop> MakeMessageHop(const HopShape& shape, const ExchangeOptions& options,
                                            const ExchangeLinks& links, Arena& memory) {
  return std::make_unique<MessageHop>(shape, options, links, memory);
}

std::unique_ptr<ExchangeHop> MakePeerHop(const HopShape& shape, const ExchangeOptions& options,
                                         const ExchangeLinks& links, Arena& memory) {
  return std::make_unique<PeerHop>(shape, options, links, memory);
}

}  // namespace moiety
