// Peer memory for ranks that are threads of the test process.
#pragma once

#include <atomic>
#include <vector>

#include "parallel/peer_memory.h"

namespace moiety {

// The memory that the threads of one host share, in place of GPUs'.
struct HostOfThreads {
  HostOfThreads(int members, int64_t bytes) : stride(bytes), memory(members * bytes), signals(members) {}

  int64_t stride;
  std::vector<char> memory;
  std::vector<std::atomic<int>> signals;  // How many each member has given.
};

class ThreadPeerMemory final : public PeerMemory {
 public:
  ThreadPeerMemory(HostOfThreads& host, int member) : host_(host), own_(host.signals[member]) {}

  char* data(int member) const override { return host_.memory.data() + member * host_.stride; }
  int64_t stride() const override { return host_.stride; }
  void Signal() override {
    ++own_;
    own_.notify_all();
  }
  void Wait() override {
    for (const std::atomic<int>& theirs : host_.signals) theirs.wait(own_ - 1);
  }
  void Barrier() override {
    Signal();
    Wait();
  }
  void Sleep() override {}
  Status Wake() override { return OkStatus(); }

 private:
  HostOfThreads& host_;
  std::atomic<int>& own_;
};

}  // namespace moiety
