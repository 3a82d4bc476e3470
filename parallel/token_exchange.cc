#include "parallel/token_exchange.h"

#include <algorithm>

namespace moiety {

TokenExchange::TokenExchange(const ExchangeOptions& options, const Topology& topology)
    : options_(options), topology_(topology), plan_(options, topology) {
  if (!plan_.travels()) return;
  const int members = options.ranks_per_host;
  const int host = topology.rank / members;
  const int member = topology.rank % members;
  const int host_slots = members * options.slots_per_rank;
  if (plan_.hosts() > 1) {
    const HopShape shape{.first_rank = member,
                         .rank_step = members,
                         .member = host,
                         .holders = {.count = plan_.hosts(), .slots_each = host_slots},
                         .max_rows = plan_.hosts() * plan_.rank_rows(),
                         .feeds_experts = members == 1,
                         .may_pack = plan_.PacksRows(plan_.rank_rows())};
    between_hosts_ = MakeMessageHop(shape, options, links_, private_memory_, host_memory_);
  }
  if (members > 1) {
    const HopShape shape{
        .first_rank = host * members,
        .member = member,
        .holders = {.count = members, .first_slot = host * host_slots, .slots_each = options.slots_per_rank},
        .max_rows = plan_.chunk_rows(),
        .feeds_experts = true};
    within_host_ = options.peer_memory ? MakePeerHop(shape, options, links_, shared_memory_)
                                       : MakeMessageHop(shape, options, links_, private_memory_, host_memory_);
  }
}

Status TokenExchange::Allocate(const ExchangeLinks& links) {
  links_ = links;
  if (shared_bytes() > 0) shared_memory_.PlaceAt(links.peers->data(topology_.rank % options_.ranks_per_host));
  if (host_memory_.bytes() > 0) RETURN_IF_ERROR(host_memory_.AllocateHost(links.backend->device()));
  return private_bytes() > 0 ? private_memory_.Allocate(links.backend->device(), MemoryTag::kKvCache) : OkStatus();
}

RowSenders TokenExchange::Senders(const ExchangeChunks& chunks) const {
  if (!plan_.travels()) return {};
  return {.rows_each = static_cast<int>(std::max<int64_t>(chunks.shares[topology_.rank], 1)),
          .first_slot = (topology_.rank - topology_.tp_rank()) * options_.slots_per_rank,
          .slots_each = options_.slots_per_rank,
          .staying_rows = static_cast<int>(chunks.StayingRows())};
}

ExchangeHandle TokenExchange::Dispatch(const ExchangeChunks& chunks, const Tokens& tokens, bool overlaps) {
  if (!plan_.travels()) return {tokens};
  MOIETY_CHECK(tokens.rows() <= chunks.shares[topology_.rank] * topology_.tp_size,
               "a group has more tokens than the other ranks expect");
  ExchangeHandle handle{tokens, chunks};
  if (chunks.count > 1) ++chunked_exchanges_;
  if (chunks.count > 0) Send(handle, 0, overlaps);
  return handle;
}

void TokenExchange::Combine(const ExchangeHandle& handle, RunExperts run_experts, View partial, View out) {
  if (!plan_.travels()) {
    run_experts({handle.tokens, out});
    if (partial) links_.backend->Add(partial, out);
    links_.tensor->Sum(out);
    return;
  }
  for (int64_t chunk = 0; chunk < handle.chunks.count; ++chunk) {
    if (chunk > 0) Send(handle, chunk, /*overlaps=*/false);
    const Range own = OwnRows(handle, chunk);
    Finish(run_experts, out.Rows(own.begin, own.size));
  }
  JoinShares(handle.chunks.shares[topology_.rank], partial, out);
}

Range TokenExchange::OwnRows(const ExchangeHandle& handle, int64_t chunk) const {
  const Range rows = handle.chunks.RowsOf(topology_.rank, chunk);
  const int64_t first = topology_.tp_rank() * handle.chunks.shares[topology_.rank] + rows.begin;
  const int64_t begin = std::min(first, handle.tokens.rows());
  return {begin, std::min(rows.size, handle.tokens.rows() - begin)};
}

void TokenExchange::Send(const ExchangeHandle& handle, int64_t chunk, bool overlaps) {
  const int members = options_.ranks_per_host;
  std::vector<int64_t> host_rows;
  member_rows_.assign(members, 0);
  for (int rank = 0; rank < topology_.ranks(); ++rank) {
    const int64_t rows = handle.chunks.RowsOf(rank, chunk).size;
    member_rows_[rank % members] += rows;
    if (rank % members == topology_.rank % members) host_rows.push_back(rows);
  }
  const Range own = OwnRows(handle, chunk);
  const Tokens mine = handle.tokens.Rows(own.begin, own.size);
  if (between_hosts_) {
    const bool packs = handle.chunks.may_wait && plan_.PacksRows(std::ranges::max(host_rows));
    between_hosts_->Send({host_rows, overlaps, packs}, mine);
  } else {
    within_host_->Send({member_rows_, overlaps}, mine);
  }
}

void TokenExchange::Finish(RunExperts run_experts, View out) {
  const bool two_hops = between_hosts_ && within_host_;
  ExchangeHop& first = between_hosts_ ? *between_hosts_ : *within_host_;
  ExchangeHop& last = within_host_ ? *within_host_ : *between_hosts_;
  if (two_hops) last.Send({member_rows_}, first.Receive());
  const Tokens arrived = last.Receive();
  run_experts({arrived, last.results(), /*routed_only=*/true, options_.ordered});
  if (two_hops) last.Return(first.results());
  first.Return(out);
}

// Each tensor-parallel rank has the results for its own share of the rows of `out`, and needs all of them.
void TokenExchange::JoinShares(int64_t share, View partial, View out) const {
  Backend& backend = *links_.backend;
  // Which rank has a row depends on the batch. So an ordered sum must not mix the results with the terms of `partial`.
  const bool one_sum = partial && !options_.ordered && topology_.tp_size > 1;
  if (!one_sum && share * topology_.tp_size == out.rows) {
    links_.tensor->AllGather({&out, 1});
  } else {
    const int64_t begin = std::min(topology_.tp_rank() * share, out.rows);
    const int64_t end = std::min(begin + share, out.rows);
    backend.device().Zero(out.Rows(0, begin));
    backend.device().Zero(out.Rows(end, out.rows - end));
    if (one_sum) backend.Add(partial, out);
    links_.tensor->Sum(out);
  }
  if (partial && !one_sum) {
    links_.tensor->Sum(partial);
    backend.Add(partial, out);
  }
}

}  // namespace moiety
