#include "parallel/exchange_plan.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace moiety {

Range ExchangeChunks::RowsOf(int rank, int64_t chunk) const {
  const int64_t each = CeilDiv(shares[rank], count);
  const int64_t begin = std::min(chunk * each, shares[rank]);
  return {begin, std::min(each, shares[rank] - begin)};
}

int64_t ExchangeChunks::StayingRows() const {
  return std::ranges::min(shares) + std::reduce(shares.begin(), shares.end()) / (4 * std::ssize(shares));
}

ExchangePlan::ExchangePlan(const ExchangeOptions& options, const Topology& topology)
    : topology_(topology),
      travels_(topology.ep_size() > 1 && (topology.dp_size > 1 || options.always_travel || options.ordered)),
      hosts_(topology.ranks() / options.ranks_per_host),
      chunk_rows_(options.max_rows),
      rank_rows_(CeilDiv(options.max_rows, topology.tp_size)),
      saved_bytes_each_((hosts_ - 1) * std::pow(1 - 1.0 / hosts_, options.routes_per_row) *
                        static_cast<double>((1 + options.results_per_row()) * options.hidden * SizeOf(options.dtype))),
      least_saved_bytes_(options.least_saved_bytes) {
  if (!travels_) return;
  // An expert's tokens in a chunk depend only on the chunk's size, and not on the number of ranks. So with chunks as
  // large as one group's step, experts run as efficiently as on one GPU. Twice that halves the waits for other ranks,
  // but ordered results take too much memory for it.
  const int ranks = topology.ranks();
  const int64_t most_rows = std::max(options.max_rows * (options.ordered ? 1 : 2), options.least_chunk_rows);
  const int64_t most_each = std::max<int64_t>(most_rows / ranks, 1);
  const int64_t each = CeilDiv(rank_rows_, CeilDiv(rank_rows_, most_each));
  chunk_rows_ = each * ranks;
  // While other ranks have few tokens, one rank may send more than its part of a chunk. What bounds that is the room
  // for the results that come back to it in messages, since each message covers all its tokens.
  if (options.ranks_per_host > 1 && !options.peer_memory) {
    rank_rows_ = each;
  } else if (hosts_ > 1) {
    rank_rows_ = std::clamp(chunk_rows_ / hosts_ / options.results_per_row(), each, rank_rows_);
  }
}

bool ExchangePlan::PacksRows(int64_t rows) const {
  return hosts_ > 1 && static_cast<double>(rows) * saved_bytes_each_ >= static_cast<double>(least_saved_bytes_);
}

ExchangeChunks ExchangePlan::Cut(const ExchangeStep& step) const {
  ExchangeChunks chunks{.may_wait = step.may_wait};
  if (!travels_) return chunks;
  int64_t total = 0;
  for (int group = 0; group < topology_.dp_size; ++group) {
    const int64_t rows = step.group_rows.empty() ? step.most_rows : std::min(step.most_rows, step.group_rows[group]);
    const int64_t share = CeilDiv(rows, topology_.tp_size);
    chunks.shares.insert(chunks.shares.end(), topology_.tp_size, share);
    total += share * topology_.tp_size;
    chunks.count = std::max({chunks.count, CeilDiv(share, rank_rows_), CeilDiv(total, chunk_rows_)});
  }
  const auto first_chunk = [&] {
    int64_t rows = 0;
    for (int rank = 0; rank < topology_.ranks(); ++rank) rows += chunks.RowsOf(rank, 0).size;
    return rows;
  };
  while (total > 0 && first_chunk() > chunk_rows_) ++chunks.count;
  return chunks;
}

}  // namespace moiety
