#include "runtime/adapters/base_copies.h"

#include <algorithm>
#include <cstring>

#include "core/text.h"
#include "runtime/weights/loader.h"

namespace moiety {
namespace {

constexpr int64_t kBytesAtOnce = 4 << 20;

StatusOr<bool> Differs(const BaseCopy& copy, const ParameterTable& table, Device& device) {
  const std::vector<HostTensor> renamed = {{copy.parameter, copy.tensor->dtype, copy.tensor->shape, copy.tensor->data}};
  ASSIGN_OR_RETURN(const std::vector<Cut> cuts, PlanCuts(table, renamed, /*whole=*/false));
  for (const Cut& cut : cuts) {
    const View live = cut.region.live;
    const int64_t row_bytes = live.cols * SizeOf(live.dtype);
    const int64_t step = std::clamp<int64_t>(kBytesAtOnce / row_bytes, 1, live.rows);
    std::vector<std::byte> theirs(step * row_bytes);
    std::vector<std::byte> ours(step * row_bytes);
    for (int64_t row = 0; row < live.rows; row += step) {
      const int64_t rows = std::min(step, live.rows - row);
      RETURN_IF_ERROR(ReadCut(cut, row, View::Dense(theirs.data(), live.dtype, rows, live.cols)));
      RETURN_IF_ERROR(device.Transfer(live.Rows(row, rows), View::Dense(ours.data(), live.dtype, rows, live.cols)));
      if (std::memcmp(theirs.data(), ours.data(), rows * row_bytes) != 0) return true;
    }
  }
  return false;
}

}  // namespace

StatusOr<std::vector<uint8_t>> CompareWithBase(const std::vector<BaseCopy>& copies, const ParameterTable& table,
                                               Device& device) {
  std::vector<uint8_t> answers;
  for (const BaseCopy& copy : copies) {
    ASSIGN_OR_RETURN(const bool differs, Differs(copy, table, device));
    if (differs && copy.targets.empty()) {
      return Invalid("tensor ", Quoted(copy.tensor->name), " differs from the base model's, and an adapter cannot ",
                     "replace it; push it as a base weight first");
    }
    answers.push_back(differs ? 1 : 0);
  }
  return answers;
}

std::vector<uint8_t> DiffersOnAnyRank(const std::vector<std::vector<uint8_t>>& by_rank) {
  std::vector<uint8_t> combined(by_rank.front().size());
  for (const std::vector<uint8_t>& answers : by_rank) {
    for (size_t i = 0; i < std::min(answers.size(), combined.size()); ++i) combined[i] |= answers[i];
  }
  return combined;
}

}  // namespace moiety
