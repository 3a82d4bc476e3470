#include "runtime/sync/parallel_for.h"

#include <algorithm>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>

namespace moiety {

Status CatchExhaustion(const std::function<Status()>& work) {
  try {
    return work();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("out of host memory");
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(absl::StrCat("out of host memory or threads: ", error.what()));
  }
}

Status ParallelFor(size_t count, const Crew& crew, const std::function<Status(size_t, Scratch&)>& work) {
  std::atomic<size_t> next = 0;
  std::mutex mutex;
  Status result;
  const auto run = [&] {
    const Status status = CatchExhaustion([&] {
      Scratch scratch;
      for (size_t i = next++; i < count; i = next++) {
        if (crew.cancelled != nullptr && *crew.cancelled) return absl::CancelledError("called off");
        RETURN_IF_ERROR(work(i, scratch));
      }
      return OkStatus();
    });
    next = count;
    const std::lock_guard lock(mutex);
    result.Update(status);
  };
  RETURN_IF_ERROR(CatchExhaustion([&] {
    std::vector<std::jthread> others;
    for (size_t i = 1; i < std::min<size_t>(crew.threads, count); ++i) others.emplace_back(run);
    run();
    return OkStatus();
  }));
  return result;
}

}  // namespace moiety
