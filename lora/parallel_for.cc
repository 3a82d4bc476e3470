#include "lora/parallel_for.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <thread>
#include <vector>

namespace moiety {

Status ParallelFor(int64_t count, int threads, const std::function<Status(int thread, int64_t index)>& work) {
  std::atomic<int64_t> next = 0;
  std::mutex mutex;
  int64_t failed_at = count;
  Status failure;
  const auto run = [&](int thread) {
    for (int64_t index = next++; index < count; index = next++) {
      Status status = work(thread, index);
      if (status.ok()) continue;
      next = count;
      const std::lock_guard lock(mutex);
      if (index < failed_at) {
        failed_at = index;
        failure = std::move(status);
      }
    }
  };
  {
    std::vector<std::jthread> others;
    for (int thread = 1; thread < std::min<int64_t>(threads, count); ++thread) others.emplace_back(run, thread);
    run(0);
  }
  return failure;
}

}  // namespace moiety
