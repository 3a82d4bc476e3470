// The CPU's Device. Allocations are anonymous mappings, an event is a time stamp, and a graph is a stored function.
#include "kernels/cpu/device.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "core/host_memory.h"
#include "kernels/cpu/work.h"

namespace moiety::cpu {
namespace {

class HostEvent : public Event {
 public:
  void Record() override { time_ = std::chrono::steady_clock::now(); }
  StatusOr<bool> Done() override { return true; }
  double SecondsSince(const Event& earlier) const override {
    return std::chrono::duration<double>(time_ - static_cast<const HostEvent&>(earlier).time_).count();
  }

 private:
  std::chrono::steady_clock::time_point time_;
};

class HostGraph : public Graph {
 public:
  explicit HostGraph(std::function<void()> work) : work_(std::move(work)) {}
  void Launch() override { work_(); }

 private:
  std::function<void()> work_;
};

// How many bytes of a mapping are not yet resident. Linux still counts them as free, so Memory subtracts them.
int64_t UntouchedBytes(void* data, int64_t bytes) {
  const int64_t page_size = sysconf(_SC_PAGESIZE);
  std::vector<unsigned char> pages(CeilDiv(bytes, page_size));
  if (mincore(data, bytes, pages.data()) != 0) return 0;
  return page_size * std::ranges::count_if(pages, [](unsigned char flags) { return (flags & 1) == 0; });
}

// Allocations are anonymous mappings, so a page costs nothing until it is written.
class HostDevice : public Device {
 public:
  explicit HostDevice(int threads) : threads_(threads), total_bytes_(HostMemory().total_bytes) {}

  bool is_gpu() const override { return false; }
  std::string name() const override {
    return absl::StrCat("CPU (", threads_, threads_ == 1 ? " thread)" : " threads)");
  }
  void* stream() const override { return nullptr; }

  MemoryInfo Memory() const override {
    const HostMemoryInfo host = HostMemory();
    MemoryInfo info{host.free_bytes, host.total_bytes};
    const std::lock_guard lock(mutex_);
    for (const auto& [data, mapping] : mappings_) {
      info.free_bytes -= UntouchedBytes(data, mapping.bytes);
      info.allocated_bytes += mapping.bytes;
    }
    info.free_bytes = std::max<int64_t>(info.free_bytes, 0);
    return info;
  }

  StatusOr<Buffer> Allocate(int64_t bytes, MemoryTag tag) override {
    bytes = std::max<int64_t>(bytes, 1);
    constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* data = bytes <= total_bytes_ ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, kFlags, -1, 0) : MAP_FAILED;
    if (data == MAP_FAILED) {
      return absl::ResourceExhaustedError(absl::StrCat("cannot allocate ", CeilDiv(bytes, 1 << 20),
                                                       " MiB of host memory; ", Memory().free_bytes >> 20,
                                                       " MiB are free, of ", total_bytes_ >> 20));
    }
    // Weights are read faster from huge pages, but those would make the KV cache take memory in large jumps. Failure is
    // harmless.
    madvise(data, bytes, tag == MemoryTag::kWeights ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    const std::lock_guard lock(mutex_);
    mappings_[data] = {bytes, tag};
    return Buffer(data, [this](void* freed) { Free(freed); });
  }

  StatusOr<Buffer> AllocateHost(int64_t bytes) override { return Allocate(bytes, MemoryTag::kScratch); }

  StatusOr<ForeignMemory> OpenForeign(const std::string& /*handle*/) override {
    return absl::FailedPreconditionError("the engine runs on the CPU");
  }

  // Sleep with `keep` saves a device's contents in host memory. Here they are there already, so it frees nothing.
  Status Sleep(MemoryTag tag, bool keep) override {
    if (keep) return OkStatus();
    const std::lock_guard lock(mutex_);
    for (const auto& [data, mapping] : mappings_) {
      if (mapping.tag == tag && madvise(data, mapping.bytes, MADV_DONTNEED) != 0)
        return ErrnoError("cannot release memory");
    }
    return OkStatus();
  }
  Status Wake(MemoryTag /*tag*/) override { return OkStatus(); }

  void Copy(View from, View to) override {
    MOIETY_CHECK(from.rows == to.rows && from.cols == to.cols && from.dtype == to.dtype, NameOf(from.dtype), " [",
                 from.rows, ", ", from.cols, "] to ", NameOf(to.dtype), " [", to.rows, ", ", to.cols, "]");
    if (from.elements() == 0) return;
    if (from.dense() && to.dense()) {
      std::memmove(to.data, from.data, from.bytes());
      return;
    }
    const int64_t row_bytes = from.cols * SizeOf(from.dtype);
    for (int64_t r = 0; r < from.rows; ++r) std::memmove(to.Rows(r, 1).data, from.Rows(r, 1).data, row_bytes);
  }
  void Zero(View view) override { FillZeros(view); }
  Status Transfer(View from, View to) override {
    Copy(from, to);
    return OkStatus();
  }

  std::unique_ptr<Event> NewEvent() override { return std::make_unique<HostEvent>(); }
  Status Synchronize() override { return OkStatus(); }
  StatusOr<std::unique_ptr<Graph>> Capture(const std::function<void()>& work) override {
    return std::make_unique<HostGraph>(work);
  }

 private:
  struct Mapping {
    int64_t bytes = 0;
    MemoryTag tag = MemoryTag::kScratch;
  };

  void Free(void* data) {
    std::unique_lock lock(mutex_);
    const int64_t bytes = mappings_.extract(data).mapped().bytes;
    lock.unlock();
    munmap(data, bytes);
  }

  int threads_;
  int64_t total_bytes_;
  mutable std::mutex mutex_;
  std::map<void*, Mapping> mappings_;
};

}  // namespace

std::unique_ptr<Device> MakeDevice(int threads) { return std::make_unique<HostDevice>(threads); }

}  // namespace moiety::cpu
