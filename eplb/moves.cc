#include "eplb/moves.h"

#include <algorithm>
#include <tuple>

namespace moiety {

MoveSchedule::MoveSchedule(std::span<const int32_t> from, std::span<const int32_t> to, std::span<const int> hosts,
                           MoveLimits limits)
    : ranks_(hosts.size()), per_rank_(from.size() / hosts.size()), step_bytes_(limits.step_bytes) {
  MOIETY_CHECK(step_bytes_ > 0, "a move needs a budget");
  std::vector<int> sent(ranks_);
  for (int slot = 0; slot < std::ssize(to); ++slot) {
    if (from[slot] == to[slot]) continue;
    const auto cost = [&](int source) {
      const int sender = source / per_rank_;
      const int receiver = slot / per_rank_;
      return std::tuple(sender != receiver, hosts[sender] != hosts[receiver], sent[sender]);
    };
    int best = -1;
    for (int source = 0; source < std::ssize(from); ++source) {
      if (from[source] == to[slot] && (best < 0 || cost(source) < cost(best))) best = source;
    }
    MOIETY_CHECK(best >= 0, "no expert slot holds expert ", to[slot]);
    ++sent[best / per_rank_];
    left_.push_back({.from_slot = best, .to_slot = slot, .bytes = limits.expert_bytes});
  }
}

std::vector<MovePiece> MoveSchedule::NextStep() {
  std::vector<int64_t> may_send(ranks_, step_bytes_);
  std::vector<int64_t> may_receive(ranks_, step_bytes_);
  std::vector<MovePiece> pieces;
  for (MovePiece& rest : left_) {
    int64_t& send = may_send[rest.from_slot / per_rank_];
    int64_t& receive = may_receive[rest.to_slot / per_rank_];
    const int64_t bytes = std::min({rest.bytes, send, receive});
    if (bytes == 0) continue;
    pieces.push_back({rest.from_slot, rest.to_slot, rest.offset, bytes});
    send -= bytes;
    receive -= bytes;
    rest.offset += bytes;
    rest.bytes -= bytes;
  }
  std::erase_if(left_, [](const MovePiece& rest) { return rest.bytes == 0; });
  return pieces;
}

int64_t CountMoves(std::span<const int32_t> from, std::span<const int32_t> to) {
  int64_t moves = 0;
  for (size_t slot = 0; slot < from.size(); ++slot) moves += from[slot] != to[slot];
  return moves;
}

int64_t CountMoves(const Placement& from, const Placement& to) {
  int64_t moves = 0;
  for (size_t layer = 0; layer < from.layers.size(); ++layer) moves += CountMoves(from.layers[layer], to.layers[layer]);
  return moves;
}

}  // namespace moiety
