#include "runtime/sync/staging_pool.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>

#include "core/text.h"

#ifndef F_SEAL_FUTURE_WRITE  // glibc has it from 2.30 on.
#define F_SEAL_FUTURE_WRITE 0x10
#endif

namespace moiety {
namespace {

constexpr int64_t kLeastSegmentBytes = 4 << 20;
constexpr size_t kMostSegments = 16;
constexpr int kMostSpares = 2;
constexpr std::chrono::minutes kSpareLife{10};
constexpr std::chrono::milliseconds kSweepPeriod{500};

}  // namespace

StatusOr<std::shared_ptr<Segment>> Segment::Create(int64_t bytes) {
  auto segment = std::make_shared<Segment>();
  ASSIGN_OR_RETURN(segment->file_, SharedFile::Create());
  RETURN_IF_ERROR(segment->file_->Grow(bytes));
  segment->address_ = segment->file_->address();
  ASSIGN_OR_RETURN(segment->mapping_, WritableMapping::Create(*segment->file_, bytes));
  segment->data_ = {segment->mapping_, segment->mapping_->data()};
  // From now on this mapping is the only way to write. Linux knows the seal since 5.1.
  if (fcntl(segment->address_.fd, F_ADD_SEALS, F_SEAL_GROW | F_SEAL_FUTURE_WRITE) != 0 && errno != EINVAL) {
    return ErrnoError("cannot seal staging memory");
  }
  return segment;
}

StatusOr<std::shared_ptr<Segment>> Segment::Open(const SharedFileAddress& address) {
  auto segment = std::make_shared<Segment>();
  segment->address_ = address;
  ASSIGN_OR_RETURN(segment->data_, MapSharedFile(address));
  return segment;
}

StagingPool::StagingPool() : sweeper_([this](const std::stop_token& stop) { Sweep(stop); }) {}

std::shared_ptr<Segment> StagingPool::TakeSpare(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  for (Held& held : held_) {
    const WritableMapping* const mapping = held.segment->mapping().get();
    if (!held.spare() || mapping == nullptr || !held.segment->warm() || mapping->bytes() != bytes) continue;
    held.last_used = std::chrono::steady_clock::now();
    return held.segment;
  }
  return nullptr;
}

StatusOr<std::shared_ptr<Segment>> StagingPool::Create(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  if (bytes < kLeastSegmentBytes || held_.size() >= kMostSegments) return nullptr;
  ASSIGN_OR_RETURN(std::shared_ptr<Segment> segment, Segment::Create(bytes));
  held_.push_back({segment});
  added_.notify_one();
  return segment;
}

StatusOr<std::shared_ptr<Segment>> StagingPool::Open(const SharedFileAddress& address) {
  const std::lock_guard lock(mutex_);
  for (Held& held : held_) {
    if (held.segment->address().name != address.name) continue;
    held.last_used = std::chrono::steady_clock::now();
    return held.segment;
  }
  ASSIGN_OR_RETURN(std::shared_ptr<Segment> segment, Segment::Open(address));
  held_.push_back({segment});
  added_.notify_one();
  return segment;
}

void StagingPool::Sweep(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (added_.wait(lock, stop, [this] { return !held_.empty(); }) && !stop.stop_requested()) {
    added_.wait_for(lock, stop, kSweepPeriod, [] { return false; });
    const auto now = std::chrono::steady_clock::now();
    std::ranges::stable_sort(held_, std::greater(), &Held::last_used);
    std::vector<std::shared_ptr<Segment>> unwanted;
    int spares = 0;
    for (Held& held : held_) {
      if (!held.spare()) {
        held.last_used = now;
      } else if (!held.segment->warm() || now - held.last_used > kSpareLife || ++spares > kMostSpares) {
        unwanted.push_back(std::move(held.segment));
      }
    }
    std::erase_if(held_, [](const Held& held) { return held.segment == nullptr; });
    lock.unlock();
    unwanted.clear();
    lock.lock();
  }
}

}  // namespace moiety
