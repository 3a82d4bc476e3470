#include "runtime/check/links.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "core/log.h"
#include "core/stopwatch.h"
#include "core/wire.h"
#include "parallel/network.h"
#include "parallel/wait.h"
#include "runtime/check/known_data.h"

namespace moiety {
namespace {

constexpr int kPings = 10;
constexpr int kLargeRuns = 3;
constexpr int64_t kPingBytes = 16;
constexpr int64_t kLeastBytes = 64 << 10;
constexpr int64_t kMostGpuBytes = 32 << 20;
constexpr int64_t kMostCpuBytes = 2 << 20;
constexpr double kSecondsForAllPairs = 5;
// A link is reported as slow if it takes this many times as long as a typical one, and the gap exceeds the noise.
constexpr double kSlowFactor = 4;
constexpr double kGpuNoiseSeconds = 0.5e-3;
constexpr double kCpuNoiseSeconds = 50e-3;

// One pair's times, with both ranks sending at once.
struct PairTimes {
  int low = 0;
  int high = 0;
  double ping_seconds = 0;
  double large_seconds = 0;
};

template <typename T>
std::vector<T> GatherLists(World& world, const std::vector<T>& mine) {
  std::vector<T> all;
  for (const std::string& theirs : world.Gather(wire::Encode(mine))) {
    for (T& entry : wire::Decode<std::vector<T>>(theirs)) all.push_back(std::move(entry));
  }
  return all;
}

class PairCheck {
 public:
  PairCheck(const CheckContext& context, Communicator& all, View memory)
      : context_(context), world_(context.world), all_(all), out_(memory.Rows(0, 1)), in_(memory.Rows(1, 1)) {}

  void Run(const NcclLog& log) {
    ChooseSize();
    // In round r, ranks whose numbers add up to r form a pair.
    for (int round = 0; round < world_.size(); ++round) {
      const int peer = (round + world_.size() - world_.rank()) % world_.size();
      if (peer != world_.rank()) TryPeer(peer);
    }
    times_ = GatherLists(world_, times_);
    connections_ = GatherLists(world_, ParseNcclConnections(log.Read()));
    const bool infiniband = std::ranges::count(world_.AllGather(HasInfiniBand() ? "yes" : ""), "yes") == world_.size();
    if (std::ranges::count(world_.AllGather(world_.host_size() > 1 ? "yes" : ""), "yes") > 0) Report(false);
    if (world_.host_size() == world_.size()) return;
    Report(true);
    if (const std::string warning = NcclNetworkWarning(Transports(true), infiniband); !warning.empty())
      LogWarning(warning);
  }

 private:
  bool Apart(int a, int b) const { return world_.host_leaders()[a] != world_.host_leaders()[b]; }

  // Opens every link at once, and shortens the large messages if the network is too slow for all pairs to have a turn.
  void ChooseSize() {
    const int64_t each = std::min(kLeastBytes, in_.cols / world_.size());
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (int peer = 0; peer < world_.size(); ++peer) {
      if (peer == world_.rank()) continue;
      sends.push_back({peer, out_.Cols(0, each)});
      receives.push_back({peer, in_.Cols(peer * each, each)});
    }
    const auto to_all = [&] { all_.Exchange(sends, receives); };
    TimeTogether(context_, to_all);
    const double fitting =
        static_cast<double>(each) * kSecondsForAllPairs / kLargeRuns / TimeTogether(context_, to_all);
    const auto bytes = static_cast<int64_t>(std::clamp<double>(fitting, kLeastBytes, static_cast<double>(in_.cols)));
    out_ = out_.Shaped(1, bytes / kLeastBytes * kLeastBytes);
    in_ = in_.Shaped(1, out_.cols);
  }

  void Swap(int peer, int64_t bytes) {
    const Message send = {peer, out_.Cols(0, bytes)};
    const Message receive = {peer, in_.Cols(0, bytes)};
    all_.Exchange({&send, 1}, {&receive, 1});
  }

  void TryPeer(int peer) {
    Device& device = context_.device();
    const auto data = [this](int from, int to) { return KnownData::Bytes(uint64_t{1} * from * world_.size() + to); };
    Status& outcome = outcomes_[Apart(world_.rank(), peer) ? 1 : 0];
    outcome.Update(data(world_.rank(), peer).Write(out_, device));
    std::vector<std::unique_ptr<Event>> marks;
    const auto mark = [&] { marks.emplace_back(device.NewEvent())->Record(); };
    {
      Watchdog watchdog(
          world_, 2 * world_.timeout_seconds(),
          absl::StrCat("the link between ranks ", world_.rank(), " and ", peer, " carried nothing in twice ",
                       "--rank-timeout, or rank ", peer, " is stuck on another"));
      const Watchdog::Scope watched(watchdog);
      Swap(peer, kPingBytes);  // From here on, the two are in step.
      mark();
      for (int i = 0; i < kPings; ++i) Swap(peer, kPingBytes);
      mark();
      for (int i = 0; i < kLargeRuns; ++i) {
        Swap(peer, out_.cols);
        mark();
      }
      outcome.Update(device.Synchronize());
    }
    outcome.Update(data(peer, world_.rank()).Expect(in_, device, absl::StrCat("rank ", peer)));
    if (peer < world_.rank()) return;
    PairTimes times = {world_.rank(), peer, marks[1]->SecondsSince(*marks[0]) / kPings, HUGE_VAL};
    for (size_t i = 2; i < marks.size(); ++i) {
      times.large_seconds = std::min(times.large_seconds, marks[i]->SecondsSince(*marks[i - 1]));
    }
    times_.push_back(times);
  }

  std::set<std::string> Transports(bool apart) const {
    std::set<std::string> transports;
    for (const NcclConnection& connection : connections_) {
      const bool known = std::max(connection.from, connection.to) < world_.size();
      if (known && Apart(connection.from, connection.to) == apart) transports.insert(connection.transport);
    }
    return transports;
  }

  // Adds the rows of the pairs that are on different hosts, or on the same one. Only rank 0 has their times.
  void Report(bool apart) const {
    std::vector<PairTimes> pairs = times_;
    std::erase_if(pairs, [&](const PairTimes& pair) { return Apart(pair.low, pair.high) != apart; });
    if (pairs.empty()) pairs.emplace_back();
    std::ranges::sort(pairs, {}, &PairTimes::large_seconds);
    const PairTimes& usual = pairs[(pairs.size() - 1) / 2];
    const PairTimes& slowest = pairs.back();
    const auto rate = [this](const PairTimes& pair) { return static_cast<double>(out_.cols) / pair.large_seconds; };
    const std::string transports = absl::StrJoin(Transports(apart), ", ");
    const std::string path = absl::StrCat(context_.library(), transports.empty() ? "" : ": ", transports);
    const std::string ranks = absl::StrCat("ranks ", slowest.low, " and ", slowest.high);
    context_.report.Add(
        {absl::StrCat(apart ? "Links between hosts" : "Links within a host", ", median of ", pairs.size()), path,
         usual.ping_seconds, rate(usual)},
        outcomes_[apart ? 1 : 0]);
    if (pairs.size() > 1) context_.report.Detail({"  the slowest: " + ranks, "", slowest.ping_seconds, rate(slowest)});
    const double noise = context_.device().is_gpu() ? kGpuNoiseSeconds : kCpuNoiseSeconds;
    if (slowest.large_seconds > std::max(kSlowFactor * usual.large_seconds, usual.large_seconds + noise)) {
      LogWarning("the link between ", ranks, " carries ", RateText(rate(slowest)), " where the usual one carries ",
                 RateText(rate(usual)), ", and every collective goes at the pace of its slowest link");
    }
  }

  const CheckContext& context_;
  World& world_;
  Communicator& all_;
  View out_;
  View in_;
  std::array<Status, 2> outcomes_;  // Of the links within a host, and of those between hosts.
  std::vector<PairTimes> times_;
  std::vector<NcclConnection> connections_;
};

}  // namespace

void CheckControlMessages(const CheckContext& context) {
  World& world = context.world;
  Status outcome;
  // As a step's plan goes out and its results come back.
  const auto round_trip = [&](uint64_t key, int64_t bytes) {
    const std::string wanted = KnownData::Bytes(key).Slice(0, bytes);
    std::string message = world.rank() == 0 ? wanted : "";
    const Stopwatch stopwatch;
    world.Broadcast(message);
    const std::vector<std::string> echoes = world.Gather(message);
    const double seconds = stopwatch.Seconds();
    for (size_t rank = 0; rank < echoes.size(); ++rank) {
      if (echoes[rank] != wanted) outcome.Update(absl::DataLossError(absl::StrCat("wrong data from rank ", rank)));
    }
    return seconds;
  };
  double ping = HUGE_VAL;
  for (int i = 0; i < kPings; ++i) ping = std::min(ping, round_trip(i, kPingBytes));
  double large = HUGE_VAL;
  for (int i = 0; i < kLargeRuns; ++i) large = std::min(large, round_trip(i, kLeastBytes));
  context.report.Add(
      {"Control messages, to all ranks and back", "MPI", ping, 2.0 * kLeastBytes * (world.size() - 1) / large},
      outcome);
}

Status CheckHostCopies(const CheckContext& context) {
  Device& device = context.device();
  ASSIGN_OR_RETURN(const Buffer on_device, context.Allocate(kMostGpuBytes));
  const StatusOr<Buffer> on_host = device.AllocateHost(kMostGpuBytes);
  RETURN_IF_ERROR(context.world.Agree(on_host.status()));
  const View from = View::Dense(on_host->get(), DType::kU8, 1, kMostGpuBytes);
  const View to = View::Dense(on_device.get(), DType::kU8, 1, kMostGpuBytes);
  const auto prepare = [&](uint64_t seed) {
    std::ranges::copy(KnownData::Bytes(seed).Slice(0, from.bytes()), from.as<char>());
    return OkStatus();
  };
  RunTrial(context,
           {"Host to GPU, on all ranks at once", "pinned memory", from.bytes(), prepare, [&] { device.Copy(from, to); },
            [&](uint64_t seed) { return KnownData::Bytes(seed).Expect(to, device, "the host"); }});
  return OkStatus();
}

Status CheckRankPairs(const CheckContext& context, Communicator& all, const NcclLog& log) {
  const int64_t bytes = context.device().is_gpu() ? kMostGpuBytes : kMostCpuBytes;
  ASSIGN_OR_RETURN(const Buffer memory, context.Allocate(2 * bytes));
  PairCheck(context, all, View::Dense(memory.get(), DType::kU8, 2, bytes)).Run(log);
  return OkStatus();
}

}  // namespace moiety
