#include "runtime/sync/device_inbox.h"

#include <algorithm>
#include <random>
#include <utility>

namespace moiety {
namespace {

constexpr int64_t kScratchBytes = 256 << 20;  // Enough work to keep a GPU busy.
constexpr int64_t kScratchAlignment = 16;
constexpr int64_t kPatternBytes = 64 << 10;

View PatternAt(void* data) { return View::Dense(data, DType::kU8, 1, kPatternBytes); }

Status WritePattern(Device& device, const std::string& handle, void* to) {
  std::mt19937 random(std::hash<std::string>()(handle));
  std::vector<uint8_t> pattern(kPatternBytes);
  std::ranges::generate(pattern, random);
  return device.Transfer(PatternAt(pattern.data()), PatternAt(to));
}

// A list of copies. One whose source and target both follow on from the previous copy's is merged with it.
class CopyList {
 public:
  void Add(View from, View to, const void* allocation) {
    const bool together = std::exchange(allocation_, allocation) == allocation && allocation != nullptr;
    const auto ends_at = [](View a, View b) {
      return a.dtype == b.dtype && a.dense() && b.dense() && a.cols == b.cols && a.as<char>() + a.bytes() == b.data;
    };
    if (!together || !ends_at(copies_.back().first, from) || !ends_at(copies_.back().second, to)) {
      copies_.emplace_back(from, to);
      return;
    }
    for (View* joined : {&copies_.back().first, &copies_.back().second}) {
      *joined = joined->Shaped(joined->rows + from.rows, from.cols);
    }
  }

  Status Run(Device& device, const ThreadLimit& thread_limit) const {
    return ParallelFor(std::ssize(copies_), thread_limit,
                       [&](int, int64_t i) { return device.Transfer(copies_[i].first, copies_[i].second); });
  }

 private:
  std::vector<std::pair<View, View>> copies_;
  const void* allocation_ = nullptr;  // Of the last copy.
};

// As many imports as fit the scratch memory. They write there, and `after` copies the results to their real targets.
struct Round {
  std::vector<Import> imports;
  std::vector<size_t> origins;  // For each, the caller's import of which it does some rows.
  CopyList before;
  CopyList after;
  int64_t bytes = 0;
};

std::vector<Round> PlanRounds(std::span<const Import> imports, char* scratch, int64_t scratch_bytes) {
  std::vector<Round> rounds;
  for (size_t i = 0; i < imports.size(); ++i) {
    const View target = imports[i].target;
    const int64_t row_bytes = target.Rows(0, 1).bytes();
    MOIETY_CHECK(row_bytes <= scratch_bytes, "a row of a weight does not fit the scratch memory");
    for (int64_t row = 0; row < target.rows;) {
      if (rounds.empty() || rounds.back().bytes + row_bytes > scratch_bytes) rounds.emplace_back();
      Round& round = rounds.back();
      const View place = target.Rows(row, std::min(target.rows - row, (scratch_bytes - round.bytes) / row_bytes));
      Import& part = round.imports.emplace_back(imports[i]);
      part.target = View::Dense(scratch + round.bytes, place.dtype, place.rows, place.cols);
      part.first_row += row;
      if (part.old_codes) part.old_codes = part.old_codes.Rows(row, place.rows);
      part.compare ? round.before.Add(place, part.target, part.allocation)
                   : round.after.Add(part.target, place, part.allocation);
      round.origins.push_back(i);
      round.bytes += RoundUp(place.bytes(), kScratchAlignment);
      row += place.rows;
    }
  }
  return rounds;
}

}  // namespace

DeviceInbox::DeviceInbox(Device& device)
    : device_(device), importer_(device.is_gpu() ? MakeCudaImporter(device) : MakeCpuImporter()) {}

std::optional<SharedBuffer> DeviceInbox::Reserve(int64_t bytes) {
  bytes = std::max<int64_t>(bytes, 1);
  if (bytes <= own_.bytes) return own_;
  own_ = {};
  const int64_t room = device_.Memory().free_bytes / 2;
  if (bytes > room) return std::nullopt;
  // Batches differ a little in size, and the margin saves allocating again.
  StatusOr<SharedBuffer> buffer = importer_->AllocateShared(std::min(bytes + bytes / 16, room));
  if (!buffer.ok()) return std::nullopt;
  return own_ = *std::move(buffer);
}

std::string DeviceInbox::Offer() {
  const std::optional<SharedBuffer> inbox = Reserve(kPatternBytes);
  return inbox && WritePattern(device_, inbox->handle, inbox->memory.get()).ok() ? inbox->handle : "";
}

bool DeviceInbox::Prepare(const std::string& handle, int64_t weight_bytes) {
  scratch_bytes_ = std::clamp(weight_bytes, kPatternBytes, kScratchBytes);
  if (handle.empty() || scratch_bytes_ > device_.Memory().free_bytes / 2) return false;
  const StatusOr<Buffer> inbox = Map(handle);
  if (!inbox.ok()) return false;
  scratch_ = device_.Allocate(scratch_bytes_, MemoryTag::kScratch).value_or(nullptr);
  if (!scratch_ || !WritePattern(device_, handle, scratch_.get()).ok()) return false;
  const Import trial{.source = inbox->get(),
                     .source_type = DType::kU8,
                     .target = PatternAt(scratch_.get()),
                     .kind = ImportKind::kCodes,
                     .compare = true};
  const StatusOr<std::vector<ImportResult>> results = importer_->Run({&trial, 1});
  return results.ok() && !results->front().differs;
}

StatusOr<Buffer> DeviceInbox::Map(const std::string& handle) const {
  if (own_.memory) return own_.memory;
  return importer_->MapShared(handle);
}

StatusOr<std::vector<ImportResult>> DeviceInbox::Run(std::span<const Import> imports, const ThreadLimit& thread_limit) {
  std::vector<ImportResult> results(imports.size());
  for (const Round& round : PlanRounds(imports, static_cast<char*>(scratch_.get()), scratch_bytes_)) {
    RETURN_IF_ERROR(round.before.Run(device_, thread_limit));
    ASSIGN_OR_RETURN(const std::vector<ImportResult> parts, importer_->Run(round.imports));
    for (size_t i = 0; i < parts.size(); ++i) {
      ImportResult& result = results[round.origins[i]];
      const int64_t changed_before = std::exchange(result, parts[i]).changed_codes;
      result.changed_codes += changed_before;
      if (result.source_not_finite || result.bad_value || result.differs) return results;
    }
    RETURN_IF_ERROR(round.after.Run(device_, thread_limit));
  }
  return results;
}

void DeviceInbox::Release() {
  own_ = {};
  scratch_.reset();
}

}  // namespace moiety
