#include "core/parallel_for.h"

#include <sched.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

namespace moiety {

int CoresFor(int sharers) {
  const int share = std::max(static_cast<int>(std::thread::hardware_concurrency()) / sharers, 1);
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof(allowed), &allowed) == 0 ? std::min(share, CPU_COUNT(&allowed)) : share;
}

void RunDetached(std::function<void()> work) {
  const auto shared = std::make_shared<std::function<void()>>(std::move(work));
  const auto run = [shared] { std::exchange(*shared, nullptr)(); };
  try {
    std::thread(run).detach();
  } catch (const std::system_error&) {
    run();
  }
}

Status CatchExhaustion(const std::function<Status()>& work) {
  try {
    return work();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("out of host memory");
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(absl::StrCat("out of host memory or threads: ", error.what()));
  }
}

Status ParallelFor(int64_t count, const ThreadLimit& thread_limit,
                   const std::function<Status(int thread, int64_t index)>& work) {
  std::atomic<int64_t> next = 0;
  std::mutex mutex;
  int64_t failed_at = count;
  Status failure;
  const auto run = [&](int thread) {
    for (int64_t index = next++; index < count; index = next++) {
      const bool cancelled = thread_limit.cancelled != nullptr && *thread_limit.cancelled;
      Status status =
          cancelled ? absl::CancelledError("called off") : CatchExhaustion([&] { return work(thread, index); });
      if (status.ok()) continue;
      next = count;
      const std::lock_guard lock(mutex);
      if (index < failed_at) {
        failed_at = index;
        failure = std::move(status);
      }
    }
  };
  RETURN_IF_ERROR(CatchExhaustion([&] {
    std::vector<std::jthread> others;
    for (int thread = 1; thread < std::min<int64_t>(thread_limit.threads, count); ++thread)
      others.emplace_back(run, thread);
    run(0);
    return OkStatus();
  }));
  return failure;
}

}  // namespace moiety
