#include "parallel/hosts.h"

#include <absl/strings/numbers.h>

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "core/log.h"

namespace moiety {
namespace {

constexpr const char* kVariable = "MOIETY_RANKS_PER_HOST";

}  // namespace

StatusOr<int> RanksPerHostFromEnvironment() {
  const char* text = std::getenv(kVariable);
  int ranks = 0;
  if (text == nullptr || *text == '\0') return 0;
  if (!absl::SimpleAtoi(text, &ranks) || ranks < 1)
    return Invalid(kVariable, " must be a positive whole number, not \"", text, "\"");
  return ranks;
}

StatusOr<int> RanksPerHost(World& world) {
  const std::vector<int>& leaders = world.host_leaders();
  int run = world.size();
  for (int rank = 1; rank < world.size(); ++rank) {
    if (leaders[rank] != leaders[rank - 1]) run = std::gcd(run, rank);
  }
  const StatusOr<int> asked = RanksPerHostFromEnvironment();
  RETURN_IF_ERROR(world.Agree(asked.status()));
  const std::vector<std::string> all = world.AllGather(std::to_string(*asked));
  if (std::ranges::count(all, all.front()) < world.size())
    return Invalid(kVariable, " differs between ranks; pass it to all of them, as with `mpirun -x`");
  if (*asked > 0 && run % *asked != 0)
    return Invalid(kVariable, " is ", *asked, ", but must divide the ", run, " consecutive ranks that share a host");
  if (*asked > 0) return *asked;
  if (world.rank() == 0 && run < world.host_size()) {
    LogWarning("the hosts do not have equal runs of consecutive ranks, so only runs of ", run,
               " count as one host, and more tensors travel as they do between hosts");
  }
  return run;
}

}  // namespace moiety
