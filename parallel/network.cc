#include "parallel/network.h"

#include <mpi.h>
#include <net/if.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <optional>
#include <vector>

#include "core/text.h"

namespace moiety {
namespace {

constexpr const char* kOpenMpiExcludes = "127.0.0.1/8,sppp";  // Open MPI's default for btl_tcp_if_exclude.

// The value of one of Open MPI's parameters, wherever it was set. Needs MPI_T_init_thread.
std::optional<std::string> ReadMpiParameter(const char* name) {
  int index = 0;
  int length = 0;
  MPI_T_cvar_handle handle = MPI_T_CVAR_HANDLE_NULL;
  if (MPI_T_cvar_get_index(name, &index) != MPI_SUCCESS) return std::nullopt;
  if (MPI_T_cvar_handle_alloc(index, nullptr, &handle, &length) != MPI_SUCCESS) return std::nullopt;
  std::vector<char> value(length + 1);
  if (MPI_T_cvar_read(handle, value.data()) != MPI_SUCCESS) return std::nullopt;
  return value.data();
}

// Whether nobody has chosen the interfaces for Open MPI's TCP transport. The choice may be in a configuration file, and
// Open MPI refuses to have both an include list and an exclude list, so only it can tell. A child process asks, because
// the library reads its environment once and the caller has yet to change it.
bool MpiInterfacesAreDefault() {
  const pid_t child = fork();
  if (child == 0) {
    int provided = 0;
    const bool is_default = MPI_T_init_thread(MPI_THREAD_SINGLE, &provided) == MPI_SUCCESS &&
                            ReadMpiParameter("btl_tcp_if_include") == "" &&
                            ReadMpiParameter("btl_tcp_if_exclude") == kOpenMpiExcludes;
    std::_Exit(is_default ? EXIT_SUCCESS : EXIT_FAILURE);
  }
  int status = -1;
  return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

bool MpirunUsesOneHost() {
  const char* ranks = std::getenv("OMPI_COMM_WORLD_SIZE");
  const char* ranks_here = std::getenv("OMPI_COMM_WORLD_LOCAL_SIZE");
  return ranks != nullptr && ranks_here != nullptr && std::string(ranks) == ranks_here;
}

void ExcludeLocalBridges() {
  std::string bridges;
  for (const char* name : {"docker0", "virbr0"}) {
    if (if_nametoindex(name) != 0) absl::StrAppend(&bridges, ",", name);
  }
  if (bridges.empty() || MpirunUsesOneHost() || !MpiInterfacesAreDefault()) return;
  setenv("OMPI_MCA_btl_tcp_if_exclude", (kOpenMpiExcludes + bridges).c_str(), /*replace=*/0);
}

rlimit LockedMemoryLimit() {
  rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  return limit;
}

}  // namespace

std::string HostName() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

bool HasInfiniBand(const std::string& root) {
  std::error_code error;
  return !std::filesystem::is_empty(root + "sys/class/infiniband", error) && !error;
}

void SetNetworkDefaults() {
  ExcludeLocalBridges();
  setenv("NCCL_GRAPH_REGISTER", "0", /*replace=*/0);
  rlimit limit = LockedMemoryLimit();
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_MEMLOCK, &limit);
}

std::string LockedMemoryWarning(World& world, const std::string& root) {
  if (world.host_size() == world.size()) return "";
  const rlim_t limit = LockedMemoryLimit().rlim_cur;
  const std::vector<std::string> limits =
      world.AllGather(HasInfiniBand(root) && limit != RLIM_INFINITY ? BytesText(static_cast<int64_t>(limit)) : "");
  const auto first = std::ranges::find_if_not(limits, [](const std::string& text) { return text.empty(); });
  if (first == limits.end()) return "";
  return absl::StrCat("rank ", first - limits.begin(), " may lock only ", *first,
                      " of memory (ulimit -l), and InfiniBand can fail for lack of it; set memlock to unlimited in "
                      "/etc/security/limits.conf, and under Slurm set LimitMEMLOCK=infinity for slurmd");
}

}  // namespace moiety
