#include <algorithm>
#include <chrono>

#include "parallel/transport.h"

namespace moiety {

Heartbeat::Heartbeat(World& world) : world_(world) {
  MPI_Comm_dup(MPI_COMM_WORLD, &comm_);
  thread_ = std::thread([this] { Run(); });
}

Heartbeat::~Heartbeat() {
  {
    const std::lock_guard lock(mutex_);
    stop_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

void Heartbeat::Run() {
  const double timeout = world_.timeout_seconds();
  const double period = std::min(1.0, timeout / 10);
  const int first_peer = world_.rank() == 0 ? 1 : 0;
  const int last_peer = world_.rank() == 0 ? world_.size() - 1 : 0;
  // Rank 1 reports a silent rank 0; the rest wait a little longer, so that one message appears.
  const double limit = timeout + (world_.rank() > 1 ? 3 * period : -period);
  // Counted in our own beats rather than by the clock, so a job that is suspended whole can resume.
  std::vector<double> silence(world_.size(), 0);

  std::unique_lock lock(mutex_);
  do {
    for (int peer = first_peer; peer <= last_peer; ++peer) {
      MPI_Request request = MPI_REQUEST_NULL;
      MPI_Isend(nullptr, 0, MPI_BYTE, peer, 0, comm_, &request);
      MPI_Request_free(&request);
      silence[peer] += period;
    }
    // A probe that finds nothing still moves messages along, so only a second miss means that none is there.
    for (int misses = 0; misses < 2;) {
      int found = 0;
      MPI_Status status;
      MPI_Iprobe(MPI_ANY_SOURCE, 0, comm_, &found, &status);
      misses = found != 0 ? 0 : misses + 1;
      if (found == 0) continue;
      MPI_Recv(nullptr, 0, MPI_BYTE, status.MPI_SOURCE, 0, comm_, MPI_STATUS_IGNORE);
      silence[status.MPI_SOURCE] = 0;
    }
    if (const auto worst = std::ranges::max_element(silence); *worst > limit) {
      const auto peer = worst - silence.begin();
      world_.Abort(absl::StrCat("rank ", peer, " on ", world_.state().host_names[peer], " has been silent for ",
                                timeout, " s (--rank-timeout); ending the job"));
    }
  } while (!wake_.wait_for(lock, std::chrono::duration<double>(period), [this] { return stop_; }));
}

}  // namespace moiety
