#include "runtime/sync/base_stage.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <optional>

#include "core/host_memory.h"
#include "core/text.h"
#include "runtime/sync/checksum.h"
#include "runtime/sync/delta.h"

namespace moiety {
namespace {

// Pinning host memory holds a lock in the CUDA driver that stalls steps, so staging memory comes in pieces.
constexpr int64_t kBufferBytes = 256 << 20;
constexpr int64_t kAlignment = 256;

int64_t StagedBytes(View live) { return RoundUp(live.bytes(), kAlignment); }

}  // namespace

// The work on one shard of one incoming tensor.
struct BaseStage::Task {
  enum class Action : uint8_t {
    kWriteHost,    // `target` is host memory.
    kWriteDevice,  // `target` may be device memory.
    kLeave,        // A delta changes nothing here.
    kCompare,      // The second name of a tied weight, whose values must equal those in `target`.
  };

  Cut cut;
  std::optional<Delta> delta;
  size_t arrival = 0;  // The index of the tensor, if it is a delta.
  const std::string* name = nullptr;
  Action action = Action::kLeave;
  View target;
  uint64_t checksum = 0;
  QuantisationCounts quantised;

  // Where the elements of the shard, from this row on, lie in the incoming tensor.
  Indexing IndexingFrom(int64_t row) const {
    const Indexing whole{cut.piece.offset, cut.piece.row_step, cut.piece.col_step};
    return whole.From(cut.region.rows.begin + row, cut.region.cols.begin);
  }
};

BaseStage::BaseStage(const ParameterTable& table, Device& device, bool in_place, int64_t device_bytes)
    : table_(table), device_(device), in_place_(in_place), device_bytes_(device_bytes), coverage_(table) {}

StatusOr<Needs> BaseStage::Declare(std::span<const TensorSpec> specs) {
  Needs needs;
  for (const TensorSpec& spec : specs) {
    ASSIGN_OR_RETURN(const Resolution resolution, table_.Resolve(spec.name, spec.dtype, spec.shape));
    RETURN_IF_ERROR(coverage_.Add(spec.name, resolution));
    bool needed = false;
    std::string stored;
    for (const Piece& piece : resolution.pieces) {
      const DType dtype = table_.parameters()[piece.parameter].dtype();
      if (spec.delta && piece.quantise) {
        return Invalid("the engine would have to quantise ", Quoted(spec.name),
                       ", so it takes no delta of it; send it whole, or send a delta of its packed form");
      }
      if (spec.delta && spec.dtype != dtype) {
        return Invalid("the delta of ", Quoted(spec.name), " is in ", NameOf(spec.dtype), ", but the engine stores ",
                       NameOf(dtype), "; a delta must have the stored type");
      }
      const bool repeated = piece.col_step == 0;  // A client that is told no stored type sends the tensor whole.
      if (spec.delta && repeated) return Invalid(Quoted(spec.name), " has a scale for each row; send it whole");
      if (stored.empty() && !repeated) stored = NameOf(dtype);  // Codes come before their scales.
      for (const Region& region : table_.Regions(piece.parameter, piece.expert)) {
        needed = true;
        if (!in_place_ && (!spec.delta || spec.changed > 0)) awaited_bytes_ += StagedBytes(region.live);
      }
    }
    needs.needed.push_back(needed ? 1 : 0);
    needs.stored_dtypes.push_back(std::move(stored));
  }
  return needs;
}

int64_t BaseStage::awaited_host_bytes() const { return std::max<int64_t>(awaited_bytes_ - device_bytes_, 0); }

StatusOr<std::vector<BaseStage::Task>> BaseStage::PlanTasks(const std::vector<Arrival>& arrivals,
                                                            const std::vector<HostTensor>& dense) const {
  std::vector<Task> tasks;
  ASSIGN_OR_RETURN(const std::vector<Cut> cuts, PlanCuts(table_, dense, /*whole=*/false));
  tasks.reserve(cuts.size());
  for (const Cut& cut : cuts) tasks.push_back({.cut = cut, .name = &cut.tensor->name});
  for (size_t i = 0; i < arrivals.size(); ++i) {
    const TensorSpec& spec = *arrivals[i].spec;
    if (!spec.delta) continue;
    ASSIGN_OR_RETURN(const Resolution resolution, table_.Resolve(spec.name, spec.dtype, spec.shape));
    for (const Piece& piece : resolution.pieces) {
      for (const Region& region : table_.Regions(piece.parameter, piece.expert)) {
        const Cut cut{.piece = piece, .region = region, .parameter = &table_.parameters()[piece.parameter]};
        tasks.push_back({.cut = cut, .delta = Delta(arrivals[i]), .arrival = i, .name = &spec.name});
      }
    }
  }
  std::erase_if(tasks, [](const Task& task) { return task.cut.region.live.elements() == 0; });
  return tasks;
}

StatusOr<BaseStage::Copy> BaseStage::AllocateCopy(View live, int64_t bytes_to_come) {
  const int64_t bytes = StagedBytes(live);
  if (bytes > free_bytes_) {
    const int64_t size = std::max(bytes, std::min(bytes_to_come, kBufferBytes));
    StatusOr<Buffer> buffer;
    if (size <= device_bytes_) buffer = device_.Allocate(size, MemoryTag::kScratch);
    free_on_host_ = !buffer.ok();
    if (free_on_host_) {
      RETURN_IF_ERROR(RequireHostBytes(size, "staging", "push in place, or a part at a time"));
      buffer = device_.AllocateHost(size);
      RETURN_IF_ERROR(WithContext(buffer.status(), "cannot stage the weights"));
    } else {
      device_bytes_ -= size;
    }
    free_ = static_cast<char*>(buffer->get());
    free_bytes_ = size;
    buffers_.push_back(*std::move(buffer));
  }
  const Copy copy{View::Dense(free_, live.dtype, live.rows, live.cols), live, free_on_host_};
  free_ += bytes;
  free_bytes_ -= bytes;
  return copy;
}

Status BaseStage::ChooseTargets(std::vector<Task>& tasks) {
  for (Task& task : tasks) {
    const View live = task.cut.region.live;
    const auto [place, first] = new_values_.try_emplace(live.data, live);
    if (!first) {
      task.action = Task::Action::kCompare;
    } else if (task.delta && !task.delta->Touches(live, task.IndexingFrom(0))) {
      task.action = Task::Action::kLeave;
    } else if (in_place_) {
      task.action = Task::Action::kWriteDevice;
    } else {
      ASSIGN_OR_RETURN(const Copy copy, AllocateCopy(live, awaited_bytes_));
      awaited_bytes_ -= StagedBytes(live);
      task.action = copy.on_host ? Task::Action::kWriteHost : Task::Action::kWriteDevice;
      place->second = copy.staged;
      copies_.push_back(copy);
    }
    task.target = place->second;
  }
  awaited_bytes_ = 0;
  return OkStatus();
}

Status BaseStage::Run(Task& task, Range rows, Scratch& scratch) {
  const View target = task.target.Rows(rows.begin, rows.size);
  const View host = task.action == Task::Action::kWriteHost ? target : ScratchLike(target, scratch);
  if (task.delta) {
    const Indexing indexing = task.IndexingFrom(rows.begin);
    RETURN_IF_ERROR(device_.Transfer(task.cut.region.live.Rows(rows.begin, rows.size), host));
    task.delta->Apply(host, indexing);
    RETURN_IF_ERROR(CheckValues(*task.cut.parameter, host, *task.name));
    if (task.cut.region.primary) std::atomic_ref(task.checksum) += Checksum(host, indexing);
  } else {
    RETURN_IF_ERROR(ReadCut(task.cut, rows.begin, host));
    RETURN_IF_ERROR(CountChangedCodes(task, rows, host));
  }
  if (task.action == Task::Action::kWriteDevice) return device_.Transfer(host, target);
  if (task.action != Task::Action::kCompare) return OkStatus();

  Scratch other;
  const View twin = ScratchLike(target, other);
  RETURN_IF_ERROR(device_.Transfer(target, twin));
  if (std::memcmp(twin.data, host.data, host.bytes()) == 0) return OkStatus();
  return Invalid("tensor ", Quoted(*task.name), " differs from the one that tie_word_embeddings ties it to");
}

// Call it before `codes` can have overwritten the live ones.
Status BaseStage::CountChangedCodes(Task& task, Range rows, View codes) {
  const Cut& cut = task.cut;
  const bool counts = cut.piece.quantise && cut.parameter->role == Role::kCodes && cut.region.primary;
  if (!counts || task.action == Task::Action::kCompare) return OkStatus();
  Scratch scratch;
  const View live = ScratchLike(codes, scratch);
  RETURN_IF_ERROR(device_.Transfer(cut.region.live.Rows(rows.begin, rows.size), live));
  const bool two_per_byte = cut.parameter->format() != WeightFormat::kFp8;
  const auto* const before = live.as<uint8_t>();
  const auto* const after = codes.as<uint8_t>();
  const int64_t bytes = codes.bytes();
  int64_t changed = 0;
  for (int64_t i = 0; i < bytes; ++i) {
    const int difference = before[i] ^ after[i];
    changed += two_per_byte ? int{(difference & 0x0f) != 0} + int{(difference & 0xf0) != 0} : int{difference != 0};
  }
  std::atomic_ref(task.quantised.elements) += two_per_byte ? 2 * bytes : bytes;
  std::atomic_ref(task.quantised.changed_codes) += changed;
  return OkStatus();
}

StatusOr<StagedBatch> BaseStage::Stage(const std::vector<Arrival>& arrivals, const ThreadLimit& thread_limit) {
  std::vector<HostTensor> dense;
  std::vector<Delta> deltas;
  for (const Arrival& arrival : arrivals) {
    if (arrival.data == nullptr) continue;
    if (arrival.spec->delta) {
      deltas.emplace_back(arrival);
    } else {
      dense.push_back({arrival.spec->name, arrival.spec->dtype, arrival.spec->shape, arrival.data});
    }
  }
  RETURN_IF_ERROR(ParallelFor(std::ssize(deltas), thread_limit, [&](int, int64_t i) { return deltas[i].Check(); }));
  ASSIGN_OR_RETURN(std::vector<Task> tasks, PlanTasks(arrivals, dense));
  RETURN_IF_ERROR(ChooseTargets(tasks));

  std::vector<Scratch> scratch(thread_limit.threads);
  for (const bool comparing : {false, true}) {
    std::vector<std::pair<Task*, Range>> blocks;
    for (Task& task : tasks) {
      if ((task.action == Task::Action::kCompare) != comparing) continue;
      for (const Range& rows : RowBlocks(task.target)) blocks.emplace_back(&task, rows);
    }
    RETURN_IF_ERROR(ParallelFor(std::ssize(blocks), thread_limit, [&](int thread, int64_t i) {
      return Run(*blocks[i].first, blocks[i].second, scratch[thread]);
    }));
  }
  StagedBatch staged{.delta_checksums = std::vector<uint64_t>(arrivals.size())};
  for (const Task& task : tasks) {
    staged.delta_checksums[task.arrival] += task.checksum;
    staged.quantised.elements += task.quantised.elements;
    staged.quantised.changed_codes += task.quantised.changed_codes;
  }
  return staged;
}

Status BaseStage::Apply() {
  for (const Copy& copy : copies_) device_.Copy(copy.staged, copy.live);
  return device_.Synchronize();
}

}  // namespace moiety
