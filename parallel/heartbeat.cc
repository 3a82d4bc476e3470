#include <algorithm>
#include <chrono>
#include <utility>

#include "parallel/mpi_transport.h"

namespace moiety {

Heartbeat::Heartbeat(World& world, std::vector<std::string> host_names)
    : world_(world), host_names_(std::move(host_names)) {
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
  // If rank 0 falls silent, rank 1 reports it. Higher ranks wait a little longer, so that the user sees one message.
  const double limit = timeout + (world_.rank() > 1 ? 3 * period : -period);
  // Each peer's silence is counted in this thread's own beats, not by the clock, so a job whose ranks were all
  // suspended can resume.
  std::vector<double> silence(world_.size(), 0);

  std::unique_lock lock(mutex_);
  do {
    for (int peer = first_peer; peer <= last_peer; ++peer) {
      MPI_Request request = MPI_REQUEST_NULL;
      MPI_Isend(nullptr, 0, MPI_BYTE, peer, 0, comm_, &request);
      MPI_Request_free(&request);
      silence[peer] += period;
    }
    // A probe that finds nothing may itself have made a message arrive, so the queue is empty only after two misses in
    // a row.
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
      world_.Abort(absl::StrCat("rank ", peer, " on ", host_names_[peer], " has been silent for ", timeout,
                                " s (--rank-timeout); ending the job"));
    }
  } while (!wake_.wait_for(lock, std::chrono::duration<double>(period), [this] { return stop_; }));
}

}  // namespace moiety
