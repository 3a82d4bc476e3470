#include "runtime/check/settings.h"

#include <unistd.h>

#include <absl/strings/str_join.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "core/log.h"
#include "core/text.h"
#include "core/wire.h"
#include "parallel/network.h"

namespace moiety {
namespace {

struct NamedValue {
  std::string name;
  std::string value;
};

std::vector<NamedValue> NetworkVariables() {
  std::vector<NamedValue> variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    const size_t equals = text.find('=');
    if (equals == std::string::npos || !(text.starts_with("NCCL_") || text.starts_with("CUDA_VISIBLE_DEVICES=")))
      continue;
    variables.push_back({text.substr(0, equals), text.substr(equals + 1)});
  }
  return variables;
}

// Whether a variable names something of one host or rank, and so may have different values.
bool IsLocal(const std::string& name) {
  return std::ranges::any_of(std::array{"DEVICES", "IFNAME", "HCA", "GID_INDEX", "HOSTID", "FILE"},
                             [&name](const char* end) { return name.ends_with(end); });
}

}  // namespace

void CompareEnvironments(World& world) {
  std::map<std::string, std::map<int, std::string>> values;  // By name, then by rank.
  const std::vector<std::string> all = world.Gather(wire::Encode(NetworkVariables()));
  for (int rank = 0; rank < std::ssize(all); ++rank) {
    for (const NamedValue& variable : wire::Decode<std::vector<NamedValue>>(all[rank])) {
      values[variable.name][rank] = variable.value;
    }
  }
  for (const auto& [name, by_rank] : values) {
    const auto& [first, value] = *by_rank.begin();
    for (int rank = 0; rank < world.size(); ++rank) {
      const auto theirs = by_rank.find(rank);
      if (theirs == by_rank.end()) {
        LogWarning(name, " is set on rank ", first, " but not on rank ", rank, "; mpirun forwards it only with -x ",
                   name);
        break;
      }
      if (theirs->second != value && !IsLocal(name)) {
        LogWarning(name, " is ", Quoted(value), " on rank ", first, " but ", Quoted(theirs->second), " on rank ", rank,
                   ", and NCCL can hang if ranks disagree");
        break;
      }
    }
  }
}

void ListHosts(const CheckContext& context) {
  World& world = context.world;
  const std::vector<std::string> hosts = world.AllGather(HostName());
  const std::vector<std::string> devices = world.AllGather(context.device().name());
  for (const int leader : std::set(world.host_leaders().begin(), world.host_leaders().end())) {
    std::vector<int> ranks;
    std::set<std::string> models;
    for (int rank = 0; rank < world.size(); ++rank) {
      if (world.host_leaders()[rank] != leader) continue;
      ranks.push_back(rank);
      models.insert(devices[rank]);
    }
    context.report.Line(absl::StrCat(hosts[leader], ranks.size() == 1 ? ": rank " : ": ranks ",
                                     absl::StrJoin(ranks, ", "), " on ", absl::StrJoin(models, ", ")));
  }
}

}  // namespace moiety
