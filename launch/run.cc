#include "launch/run.h"

#include <absl/strings/str_join.h>
#include <malloc.h>
#include <sysexits.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <iostream>

#include "core/files.h"
#include "core/log.h"
#include "core/log_capture.h"
#include "core/text.h"
#include "launch/command_line.h"
#include "launch/endpoint.h"
#include "runtime/check/check.h"

namespace moiety {
namespace {

constexpr int kUsageStatus = 2;

// A command that starts no MPI may still be run under mpirun or srun. Only the first of its processes should do the
// work.
bool IsFirstRank() {
  for (const char* name : {"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"}) {
    if (const char* rank = std::getenv(name)) return std::string_view(rank) == "0";
  }
  return true;
}

// Ranks exchange raw structs, and each derives its share of the model from its own flags. Ranks with different builds
// or flags would therefore compute wrong results without any error.
Status CheckRanksAlike(const std::vector<std::string>& arguments, World& world) {
  if (world.size() == 1) return OkStatus();
  const std::string my_flags = absl::StrJoin(arguments, " ");
  const std::string my_build = absl::StrCat(std::hash<std::string>()(ReadFile("/proc/self/exe").value_or("")));
  const std::vector<std::string> flags = world.AllGather(my_flags);
  const std::vector<std::string> builds = world.AllGather(my_build);
  for (int rank = 1; rank < world.size(); ++rank) {
    if (builds[rank] != builds[0]) {
      return Invalid("rank ", rank, " runs another build of moiety than rank 0; install the same one on every host");
    }
    if (flags[rank] != flags[0]) {
      const size_t differs = std::ranges::mismatch(flags[rank], flags[0]).in1 - flags[rank].begin();
      const size_t flag = flags[0].rfind("--", differs);
      const size_t from = flag == std::string::npos ? 0 : std::min(flag, differs);
      return Invalid("rank ", rank, " was started with ", Quoted(flags[rank].substr(from)), " where rank 0 has ",
                     Quoted(flags[0].substr(from)), "; give every rank the same flags");
    }
  }
  return OkStatus();
}

// gRPC's threads come and go, and each of malloc's arenas keeps the memory that its threads have freed. With glibc's
// default of eight arenas for each core, a server's resident memory would creep up for a long time.
void LimitArenas() {
  constexpr int kArenas = 4;
  if (std::getenv("MALLOC_ARENA_MAX") == nullptr) mallopt(M_ARENA_MAX, kArenas);
}

Status RunAlone(const CommandLine& line) {
  if (line.command == Subcommand::kPlan) return RunPlan(line.plan);
  if (line.command == Subcommand::kInspect) return RunInspect(line.inspect, std::cout);
  std::cout << line.text;
  return OkStatus();
}

Status Check(const CommandLine& line, World& world) {
  ServerOptions server = line.serve.server;
  if (server.host.empty()) server.host = world.host_size() < world.size() ? "0.0.0.0" : ServerOptions().host;
  ASSIGN_OR_RETURN(server, EndpointOfHost(server, line.serve.interface, world));
  return RunCheck({server.host, !line.serve.interface.empty()}, line.engine, world, std::cout);
}

Status RunOnRanks(const CommandLine& line, World& world) {
  if (line.command == Subcommand::kCheck) return Check(line, world);
  if (line.command == Subcommand::kBench) return RunBench(line.bench, line.engine, world);
  if (line.command == Subcommand::kServe) return RunServe(line.serve, line.engine, world);
  return RunGenerate(line.generate, line.engine, world);
}

int Report(const Status& status, bool first_rank) {
  if (status.ok()) return EXIT_SUCCESS;
  if (first_rank) LogError(status.message());
  return absl::IsCancelled(status) ? EX_TEMPFAIL : EXIT_FAILURE;
}

}  // namespace

int Run(const std::vector<std::string>& arguments) {
  // When these signals are ignored, the write that would raise them returns an error instead.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);

  const StatusOr<CommandLine> line = ParseCommandLine(arguments);
  if (line.ok() && !line->needs_ranks()) return IsFirstRank() ? Report(RunAlone(*line), true) : EXIT_SUCCESS;

  if (line.ok() && line->command == Subcommand::kServe) LimitArenas();
  if (line.ok() && line->command == Subcommand::kCheck) CaptureWarnings();

  // MPI starts even after a usage error. If another rank exited first, the launcher would kill rank 0 before it had
  // printed the error.
  const StatusOr<std::unique_ptr<World>> started =
      World::Start((line.ok() ? line->engine : EngineOptions()).rank_timeout);
  if (!started.ok()) return Report(started.status(), true);
  World& world = **started;
  Status usage = world.Agree(line.status());
  if (usage.ok()) usage = CheckRanksAlike(arguments, world);
  if (!usage.ok()) {
    Report(usage, world.rank() == 0);
    return kUsageStatus;
  }
  return Report(RunOnRanks(*line, world), world.rank() == 0);
}

}  // namespace moiety
