#include "runtime/check/push_network.h"

#include <sys/socket.h>
#include <unistd.h>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <random>
#include <set>

#include "core/log.h"
#include "core/stopwatch.h"
#include "core/wire.h"
#include "parallel/network.h"
#include "runtime/check/known_data.h"
#include "runtime/server/acceptor.h"
#include "runtime/server/interfaces.h"

namespace moiety {
namespace {

constexpr int kRoundTrips = 10;
constexpr int64_t kBlockBytes = 256 << 10;
constexpr double kMostSecondsOfStream = 0.25;
constexpr double kSecondsForAllStreams = 3;
constexpr double kMostSecondsOfSilence = 5;

struct PushEndpoint {
  std::string machine;
  std::string host;  // As announced.
  int port = 0;
};

struct UploadTimes {
  double ping_seconds = 0;
  double bytes_per_second = 0;
  std::string interface;  // The sender's.
};

Status SendAll(int socket, const std::string& bytes) {
  const ssize_t sent = send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL);
  return sent == std::ssize(bytes) ? OkStatus()
                                   : absl::UnavailableError("the connection stalled or broke while sending");
}

// Fewer than `bytes` if the connection ends, or is silent for too long.
std::string Receive(int socket, int64_t bytes) {
  std::string received(bytes, '\0');
  received.resize(std::max<ssize_t>(recv(socket, received.data(), bytes, MSG_WAITALL), 0));
  return received;
}

// The receiving side. It echoes the job's `password` for each ping, and again if every block that follows is `block`.
void Answer(int socket, const std::string& password, const std::string& block) {
  for (int i = 0; i < kRoundTrips; ++i) {
    if (Receive(socket, std::ssize(password)) != password || !SendAll(socket, password).ok()) return;
  }
  std::string received;
  while ((received = Receive(socket, kBlockBytes)) == block) {
  }
  if (received.empty()) SendAll(socket, password).IgnoreError();
}

std::string InterfaceOf(int socket) {
  std::string address = LocalAddress(socket).text();
  for (const InterfaceAddress& entry : ListInterfaces()) {
    if (entry.address.text() == address) return entry.name;
  }
  return address;
}

StatusOr<UploadTimes> Upload(const PushEndpoint& to, const std::string& password, const std::string& block,
                             double seconds, double patience) {
  ASSIGN_OR_RETURN(const int socket, Dial(to.host, to.port, patience));
  const absl::Cleanup closer = [socket] { close(socket); };
  UploadTimes times = {.ping_seconds = HUGE_VAL, .interface = InterfaceOf(socket)};
  for (int i = 0; i < kRoundTrips; ++i) {
    const Stopwatch ping;
    RETURN_IF_ERROR(SendAll(socket, password));
    if (Receive(socket, std::ssize(password)) != password) return absl::UnavailableError("it did not answer");
    times.ping_seconds = std::min(times.ping_seconds, ping.Seconds());
  }
  const Stopwatch stream;
  int64_t bytes = 0;
  for (; bytes == 0 || stream.Seconds() < seconds; bytes += kBlockBytes) RETURN_IF_ERROR(SendAll(socket, block));
  shutdown(socket, SHUT_WR);
  if (Receive(socket, std::ssize(password)) != password) {
    return absl::DataLossError("small messages arrive, but large ones do not, or not intact; check the MTU");
  }
  times.bytes_per_second = static_cast<double>(bytes) / stream.Seconds();
  return times;
}

// Collective. Adds a row for each of `endpoints`, with the worst that any sender measured, and returns the senders'
// interfaces. The other two lists have this rank's results for each endpoint.
std::set<std::string> AddRows(const CheckContext& context, const std::vector<PushEndpoint>& endpoints,
                              const std::vector<std::vector<UploadTimes>>& received,
                              const std::vector<Status>& failures) {
  World& world = context.world;
  std::set<std::string> interfaces;
  for (size_t to = 0; to < endpoints.size(); ++to) {
    CheckRow row = {"Pushes to " + endpoints[to].machine, "TCP to " + endpoints[to].host};
    std::set<std::string> used;
    for (const std::string& theirs : world.AllGather(wire::Encode(received[to]))) {
      for (const UploadTimes& times : wire::Decode<std::vector<UploadTimes>>(theirs)) {
        row.seconds = std::max(row.seconds, times.ping_seconds);
        row.bytes_per_second =
            used.empty() ? times.bytes_per_second : std::min(row.bytes_per_second, times.bytes_per_second);
        used.insert(times.interface);
      }
    }
    if (!used.empty()) absl::StrAppend(&row.path, " over ", absl::StrJoin(used, ", "));
    if (!used.empty() || !world.Agree(failures[to]).ok()) context.report.Add(row, failures[to]);
    interfaces.merge(used);
  }
  return interfaces;
}

void WarnOfUnusedInfiniBand(const std::set<std::string>& used) {
  const auto is_infiniband = [](const std::string& name) { return name.starts_with("ib"); };
  const std::vector<InterfaceAddress> interfaces = ListInterfaces();
  const auto faster = std::ranges::find_if(interfaces, is_infiniband, &InterfaceAddress::name);
  const auto slower = std::ranges::find_if_not(used, is_infiniband);
  if (faster == interfaces.end() || slower == used.end()) return;
  LogWarning("pushes would go over ", *slower, " although there is InfiniBand; pass --interface ", faster->name,
             " here and to `moiety serve`, or --interface ", *slower, " if trainers can reach only that");
}

}  // namespace

void CheckPushNetwork(const CheckContext& context, const std::string& host, bool chosen) {
  World& world = context.world;
  const double patience = std::min(kMostSecondsOfSilence, world.timeout_seconds());
  const std::string block = KnownData::Bytes(0).Slice(0, kBlockBytes);
  std::string password = KnownData::Bytes(std::random_device()()).Slice(0, 16);  // Tells the job's ranks from others.
  world.Broadcast(password);

  const auto answer = [&](const std::vector<Connection>& connections) {
    for (const Connection& connection : connections) {
      MakeBlocking(connection.socket, patience);
      Answer(connection.socket, password, block);
      close(connection.socket);
    }
  };
  const bool leads = world.host_rank() == 0;
  StatusOr<std::unique_ptr<Acceptor>> acceptor = std::unique_ptr<Acceptor>();
  if (leads) acceptor = Acceptor::Start(host, 0, Acceptor::Purpose::kClients, answer);
  Status outcome = world.Agree(acceptor.status());
  if (!outcome.ok()) return context.report.Add({"Push network", "TCP"}, outcome);

  std::vector<PushEndpoint> endpoints;
  int own = 0;
  const std::vector<std::string> all =
      world.AllGather(leads ? wire::Encode(PushEndpoint{HostName(), ReachableHost(host), (*acceptor)->port()}) : "");
  for (int rank = 0; rank < world.size(); ++rank) {
    if (rank == world.rank()) own = static_cast<int>(endpoints.size());
    if (!all[rank].empty()) endpoints.push_back(wire::Decode<PushEndpoint>(all[rank]));
  }

  // In each round every host sends to one other. A lone host sends to itself.
  const int rounds = std::max(1, static_cast<int>(endpoints.size()) - 1);
  std::vector<std::vector<UploadTimes>> received(endpoints.size());
  std::vector<Status> failures(endpoints.size());
  for (int round = 1; round <= rounds && world.Agree(outcome).ok(); ++round) {
    const size_t to = (own + round) % endpoints.size();
    if (!leads) continue;
    const double seconds = std::min(kMostSecondsOfStream, kSecondsForAllStreams / rounds);
    const StatusOr<UploadTimes> times = Upload(endpoints[to], password, block, seconds, patience);
    if (times.ok()) received[to].push_back(*times);
    outcome = times.status();
    if (outcome.ok()) continue;
    failures[to] = {
        outcome.code(),
        absl::StrCat(HostName(), " cannot push to ", endpoints[to].host, ": ", outcome.message(),
                     ". Choose another network with --interface, or mend this one's names, ", "routes or firewall")};
  }

  const std::set<std::string> interfaces = AddRows(context, endpoints, received, failures);
  if (!chosen && endpoints.size() > 1) WarnOfUnusedInfiniBand(interfaces);
}

}  // namespace moiety
