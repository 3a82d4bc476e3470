#include "runtime/check/nccl_log.h"

#include <re2/re2.h>
#include <sys/mman.h>
#include <unistd.h>

#include <absl/strings/match.h>

#include <algorithm>
#include <cstdlib>

#include "core/files.h"

namespace moiety {

NcclLog::NcclLog() {
  const char* level = std::getenv("NCCL_DEBUG");
  const bool detailed =
      level != nullptr && (absl::EqualsIgnoreCase(level, "INFO") || absl::EqualsIgnoreCase(level, "TRACE"));
  if (detailed || std::getenv("NCCL_DEBUG_FILE") != nullptr) return;
  file_ = memfd_create("nccl-log", MFD_CLOEXEC);
  setenv("NCCL_DEBUG", "INFO", /*replace=*/1);
  setenv("NCCL_DEBUG_SUBSYS", "INIT,P2P,SHM,NET", /*replace=*/1);
  setenv("NCCL_DEBUG_FILE", path().c_str(), /*replace=*/1);
}

NcclLog::~NcclLog() {
  if (file_ >= 0) close(file_);
}

std::string NcclLog::path() const { return absl::StrCat("/proc/self/fd/", file_); }

std::string NcclLog::Read() const { return file_ < 0 ? "" : ReadFile(path()).value_or(""); }

std::vector<NcclConnection> ParseNcclConnections(const std::string& log) {
  const RE2 line(R"(: (\d+)\[\w+\] -> (\d+)\[\w+\](?: \[\w+\])? via (\S+))");
  const RE2 details(R"(/\d+(\(\d+\))?|/Shared|/read|/direct$)");  // Such as the number of the network card.
  std::set<NcclConnection> connections;
  re2::StringPiece rest = log;
  for (NcclConnection next; RE2::FindAndConsume(&rest, line, &next.from, &next.to, &next.transport);) {
    RE2::GlobalReplace(&next.transport, details, "");
    connections.insert(next);
  }
  return {connections.begin(), connections.end()};
}

std::string NcclNetworkWarning(const std::set<std::string>& transports, bool has_infiniband) {
  const auto any_has = [&transports](const char* word) {
    return std::ranges::any_of(transports, [word](const std::string& name) { return absl::StrContains(name, word); });
  };
  if (any_has("NET/Socket")) {
    return has_infiniband ? "NCCL uses TCP between hosts that have InfiniBand; check NCCL_IB_DISABLE and NCCL_IB_HCA, "
                            "and that libibverbs and /dev/infiniband are there, also inside a container"
                          : "";
  }
  return any_has("NET/") && !any_has("GDRDMA")
             ? "NCCL copies through host memory between hosts, without GPUDirect RDMA; load the nvidia-peermem module, "
               "and check NCCL_NET_GDR_LEVEL"
             : "";
}

}  // namespace moiety
