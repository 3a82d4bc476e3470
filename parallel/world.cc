#include "parallel/world.h"

#include <algorithm>
#include <cstdlib>

#include "core/log.h"
#include "core/wire.h"

namespace moiety {
namespace {

// A Status in a form that can be sent to other ranks.
struct SentStatus {
  absl::StatusCode code = absl::StatusCode::kOk;
  std::string message;
};

}  // namespace

int World::host_rank() const {
  return static_cast<int>(std::count(host_leaders().begin(), host_leaders().begin() + rank(), host_leaders()[rank()]));
}

int World::host_size() const { return static_cast<int>(std::ranges::count(host_leaders(), host_leaders()[rank()])); }

std::vector<std::string> World::Gather(const std::string& message) {
  return GatherOnRankZero(message, /*has_deadline=*/true);
}

std::vector<std::string> World::AllGather(const std::string& message) {
  std::string all = wire::Encode(GatherOnRankZero(message, /*has_deadline=*/false));
  Broadcast(all);
  return wire::Decode<std::vector<std::string>>(all);
}

Status World::Agree(const Status& mine) {
  const std::vector<std::string> all = AllGather(wire::Encode(SentStatus{mine.code(), std::string(mine.message())}));
  for (size_t rank = 0; rank < all.size(); ++rank) {
    const auto theirs = wire::Decode<SentStatus>(all[rank]);
    if (theirs.code == absl::StatusCode::kOk) continue;
    const Status error(theirs.code, theirs.message);
    return std::ranges::count(all, all[rank]) == size() ? error : WithContext(error, absl::StrCat("rank ", rank));
  }
  return OkStatus();
}

void World::Abort(const std::string& cause) {
  LogError(cause);
  EndOtherRanks();
  std::_Exit(EXIT_FAILURE);
}

}  // namespace moiety
