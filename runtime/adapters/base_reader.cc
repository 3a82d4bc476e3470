#include "runtime/adapters/base_reader.h"

#include <algorithm>
#include <cstring>
#include <mutex>

#include "core/text.h"
#include "runtime/weights/loader.h"

namespace moiety {
namespace {

constexpr int64_t kStepBytes = 4 << 20;

}  // namespace

Status BaseReader::Compare(std::vector<BaseCopy>& copies) {
  const std::shared_lock lock(mutex_);
  for (BaseCopy& copy : copies) {
    if (asleep_ || !whole_) {
      return absl::FailedPreconditionError(absl::StrCat(
          "tensor ", Quoted(copy.tensor->name), " has to be compared with the base weights, which are ",
          asleep_ ? "asleep; wake them" : "discarded or half written; push all of them", " first, or leave it out"));
    }
    ASSIGN_OR_RETURN(copy.differs, Differs(copy));
    if (copy.differs && copy.targets.empty()) {
      return Invalid("tensor ", Quoted(copy.tensor->name), " differs from the base model's, and an adapter cannot ",
                     "replace it; push it as a base weight first");
    }
  }
  return OkStatus();
}

void BaseReader::SetAsleep(bool asleep) {
  const std::lock_guard lock(mutex_);
  asleep_ = asleep;
}

void BaseReader::SetWhole(bool whole) {
  if (whole == whole_) return;
  const std::lock_guard lock(mutex_);
  whole_ = whole;
}

StatusOr<bool> BaseReader::Differs(const BaseCopy& copy) {
  const std::vector<HostTensor> renamed = {{copy.parameter, copy.tensor->dtype, copy.tensor->shape, copy.tensor->data}};
  ASSIGN_OR_RETURN(const std::vector<Cut> cuts, PlanCuts(table_, renamed, /*whole=*/false));
  for (const Cut& cut : cuts) {
    const View live = cut.region.live;
    const int64_t row_bytes = live.cols * SizeOf(live.dtype);
    const int64_t step = std::clamp<int64_t>(kStepBytes / row_bytes, 1, live.rows);
    std::vector<std::byte> theirs(step * row_bytes);
    std::vector<std::byte> ours(step * row_bytes);
    for (int64_t row = 0; row < live.rows; row += step) {
      const int64_t rows = std::min(step, live.rows - row);
      RETURN_IF_ERROR(ReadCut(cut, row, View::Dense(theirs.data(), live.dtype, rows, live.cols)));
      RETURN_IF_ERROR(device_.Transfer(live.Rows(row, rows), View::Dense(ours.data(), live.dtype, rows, live.cols)));
      if (std::memcmp(theirs.data(), ours.data(), rows * row_bytes) != 0) return true;
    }
  }
  return false;
}

}  // namespace moiety
