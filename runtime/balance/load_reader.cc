#include "runtime/balance/load_reader.h"

#include <algorithm>

#include "core/wire.h"

namespace moiety {
namespace {

constexpr int64_t kMostStepsUnread = 256;  // The devices count in 32 bits.

}  // namespace

LoadReader::LoadReader(Executor& executor, int groups, const Placement& shape, int64_t window_steps)
    : executor_(executor),
      groups_(groups),
      counts_size_(shape.layers.size() * shape.experts),
      window_(shape.layers.size(), shape.experts, window_steps) {}

Status LoadReader::Poll(int64_t steps, bool wanted) {
  if (busy()) return Ask({});
  const int64_t unread = steps - steps_read_;
  const bool due = unread >= (wanted ? 1 : std::min(window_.steps_per_reading(), kMostStepsUnread));
  return due ? Start(steps, /*wait=*/false) : OkStatus();
}

Status LoadReader::CatchUp(int64_t steps) {
  if (busy()) RETURN_IF_ERROR(Ask({.wait = true}));
  return steps > steps_read_ ? Start(steps, /*wait=*/true) : OkStatus();
}

Status LoadReader::Start(int64_t steps, bool wait) {
  steps_started_ = steps;
  replies_due_ = groups_;
  counts_.assign(counts_size_, 0);
  return Ask({.start = true, .wait = wait});
}

Status LoadReader::Ask(ReadOrder order) {
  ASSIGN_OR_RETURN(const std::vector<std::string> replies, executor_.Call(kReadLoadsCommand, wire::Encode(order)));
  for (std::string_view reply : replies) {
    if (reply.empty()) continue;
    --replies_due_;
    for (int64_t& count : counts_) {
      int32_t theirs = 0;
      wire::Read(reply, theirs);
      count += theirs;
    }
  }
  if (busy()) return OkStatus();
  window_.Add(std::move(counts_), steps_started_ - steps_read_);
  steps_read_ = steps_started_;
  return OkStatus();
}

}  // namespace moiety
