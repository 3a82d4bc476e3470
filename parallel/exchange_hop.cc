#include "parallel/exchange_hop.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <vector>

#include "parallel/routed_rows.h"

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
    memory.Plan(results_, options.dtype, shape.max_rows * options.results_per_row(), options.hidden);
  }

  void PlanTokens(Tokens& tokens, int64_t hidden, Arena& memory) const {
    memory.Plan(tokens.x, options_.dtype, shape_.max_rows, hidden);
    memory.Plan(tokens.routes.slots, DType::kI32, shape_.max_rows, options_.routes_per_row);
    memory.Plan(tokens.routes.weights, DType::kF32, shape_.max_rows, options_.routes_per_row);
    memory.Plan(tokens.adapters, DType::kI32, shape_.max_rows, 1);
  }

  void Begin(const HopStep& step, const Tokens& mine) {
    std::partial_sum(step.rows.begin(), step.rows.end(), starts_.begin() + 1);
    MOIETY_CHECK(starts_.back() <= shape_.max_rows && mine.rows() <= step.rows[shape_.member]);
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
  void Combine(View first_results, int64_t stride_bytes, View out, View places = {}) const {
    links_.backend->Combine({slots_, HoldersEvery(stride_bytes), first_results, options_.ordered, out, places});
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
  MessageHop(const HopShape& shape, const ExchangeOptions& options, const ExchangeLinks& links, Arena& memory,
             Arena& host_memory)
      : HopBase(shape, options, links, memory), x_words_(CeilDiv(options.hidden * SizeOf(options.dtype), 4)) {
    const int64_t words = x_words_ + int64_t{2} * options.routes_per_row + 1;
    memory.Plan(records_, DType::kI32, shape.max_rows, RoundUp(words, kRowAlignment / 4));
    memory.Plan(mail_, DType::kU8, 1, std::max(results_.bytes(), records_.bytes()));
    if (shape.feeds_experts) PlanTokens(dense_routes_, /*hidden=*/0, memory);
    if (shape.may_pack) routed_.emplace(shape, options.routes_per_row, links, memory, host_memory);
  }

  void Send(const HopStep& step, const Tokens& mine) override {
    Begin(step, mine);
    packs_ = step.packs;
    if (packs_) MarkAllAsPadding(mine);
    const Range own = RowsOf(shape_.member);
    const ExpertHolders everyone{.first_slot = shape_.holders.first_slot,
                                 .slots_each = shape_.holders.count * shape_.holders.slots_each};
    links_.backend->Dispatch({mine, everyone, InRecords().Rows(own.begin, own.size)});
    const View outgoing = packs_ ? Pack() : records_.Rows(own.begin, own.size);
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (int member = 0; member < shape_.holders.count; ++member) {
      if (member == shape_.member) continue;
      Add(sends, member, outgoing.Rows(SentTo(member).begin, SentTo(member).size));
      Add(receives, member, records_.Rows(ReceivedFrom(member).begin, ReceivedFrom(member).size));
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
    const View returned = View::Dense(mail_.data, results_.dtype, results_.rows, results_.cols);
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (int member = 0; member < shape_.holders.count; ++member) {
      Add(sends, member, ResultRows(results_, ReceivedFrom(member)));
      Add(receives, member, ResultRows(returned, {member * own, SentTo(member).size}));
    }
    links_.all->Exchange(sends, receives);
    const View first = ResultRows(returned, {0, own});
    Combine(first, first.bytes(), out, packs_ ? routed_->places() : View{});
  }

 private:
  // A member's message, as rows of the outgoing records, and this rank's from that member, as rows of `records_`.
  Range SentTo(int member) const { return packs_ ? routed_->SentTo(member) : Range{0, RowsOf(shape_.member).size}; }
  Range ReceivedFrom(int member) const {
    return packs_ ? Range{starts_[member], routed_->ReceivedFrom(member)} : RowsOf(member);
  }

  // Packed messages leave the end of each member's rows as it was.
  void MarkAllAsPadding(const Tokens& mine) const {
    Tokens all = InRecords().Rows(0, starts_.back());
    all.x.cols = 0;
    links_.backend->Dispatch({mine.Rows(0, 0), {}, all});
  }

  // Tells the members the routes of this rank's tokens, and returns the records that each needs, one after another.
  View Pack() {
    const auto slots_of = [this](int member) { return routed_->slots().Rows(starts_[member], RowsOf(member).size); };
    const Range own = RowsOf(shape_.member);
    links_.backend->device().Copy(InRecords().routes.slots.Rows(own.begin, own.size), slots_of(shape_.member));
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (int member = 0; member < shape_.holders.count; ++member) {
      if (member == shape_.member) continue;
      Add(sends, member, slots_of(shape_.member));
      Add(receives, member, slots_of(member));
    }
    links_.all->Exchange(sends, receives);
    routed_->Find(starts_);
    const View packed = View::Dense(mail_.data, DType::kI32, routed_->list().rows, records_.cols);
    links_.backend->GatherRows(records_.Rows(own.begin, own.size), routed_->list().as<int32_t>(), packed);
    return packed;
  }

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
  View records_;  // I32 [rows, the words of a record]
  View mail_;     // First the packed records that leave, and later the results that return, from each member in turn.
  Tokens dense_routes_;
  std::optional<RoutedRows> routed_;
  bool packs_ = false;
};

// One inbox and one buffer of results are enough. A member writes to the inboxes only after the barrier in Return, when
// all have finished reading theirs, and writes results only after the barrier in Receive, when all have read the last.
class PeerHop final : public HopBase {
 public:
  PeerHop(const HopShape& shape, const ExchangeOptions& options, const ExchangeLinks& links, Arena& memory)
      : HopBase(shape, options, links, memory) {
    PlanTokens(inbox_, options.hidden, memory);
  }

  void Send(const HopStep& step, const Tokens& mine) override {
    Begin(step, mine);
    const Tokens own = inbox_.Rows(RowsOf(shape_.member).begin, RowsOf(shape_.member).size);
    const Tokens first = {
        OfFirst(own.x), {OfFirst(own.routes.slots), OfFirst(own.routes.weights)}, OfFirst(own.adapters)};
    links_.backend->Dispatch({mine, HoldersEvery(links_.peers->stride()), first});
    signalled_ = step.overlaps;
    if (signalled_) links_.peers->Signal();
  }

  Tokens Receive() override {
    signalled_ ? links_.peers->Wait() : links_.peers->Barrier();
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
  bool signalled_ = false;
};

}  // namespace

std::unique_ptr<ExchangeHop> MakeMessageHop(const HopShape& shape, const ExchangeOptions& options,
                                            const ExchangeLinks& links, Arena& memory, Arena& host_memory) {
  return std::make_unique<MessageHop>(shape, options, links, memory, host_memory);
}

std::unique_ptr<ExchangeHop> MakePeerHop(const HopShape& shape, const ExchangeOptions& options,
                                         const ExchangeLinks& links, Arena& memory) {
  return std::make_unique<PeerHop>(shape, options, links, memory);
}

}  // namespace moiety
