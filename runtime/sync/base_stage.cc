#include "runtime/sync/base_stage.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <optional>

#include "core/codes.h"
#include "core/host_memory.h"
#include "core/text.h"
#include "runtime/sync/checksum.h"
#include "runtime/sync/delta.h"
#include "runtime/sync/import_cut.h"

namespace moiety {
namespace {

// Pinning host memory holds a lock in the CUDA driver that stalls steps, so staging memory comes in pieces.
constexpr int64_t kBufferBytes = 256 << 20;
constexpr int64_t kAlignment = 256;
constexpr int kCopyingThreads = 6;  // So that one copy runs while others start or are packed.

int CodesOf(const Parameter& parameter, int index) {
  return parameter.role == Role::kScales ? parameter.partner : index;
}

int64_t StagedBytes(View live) { return RoundUp(live.bytes(), kAlignment); }

Status DiffersFromTwin(const std::string& name) {
  return Invalid("tensor ", Quoted(name), " differs from the one that tie_word_embeddings ties it to");
}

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
  size_t arrival = 0;  // The index of the tensor, if it is a delta or on the device.
  const std::string* name = nullptr;
  Action action = Action::kLeave;
  View target;
  const void* allocation = nullptr;  // That holds `target`, if it is to be written.
  uint64_t checksum = 0;
  int64_t changed_codes = 0;

  // The elements that count for QuantisationCounts.
  int64_t QuantisedElements() const {
    const bool codes = cut.piece.quantise && cut.parameter->role == Role::kCodes;
    if (!codes || !cut.region.primary || action == Action::kCompare) return 0;
    return target.elements() * InputsPerElement(cut.parameter->format());
  }

  // Where the elements of the shard, from this row on, lie in the incoming tensor.
  Indexing IndexingFrom(int64_t row) const {
    const Indexing whole{cut.piece.offset, cut.piece.row_step, cut.piece.col_step};
    return whole.From(cut.region.rows.begin + row, cut.region.cols.begin);
  }
};

BaseStage::BaseStage(const ParameterTable& table, Device& device, BaseWrite write, int64_t device_bytes)
    : table_(table), device_(device), write_(write), device_bytes_(device_bytes), coverage_(table) {}

bool BaseStage::WritesLive(int parameter) const {
  return write_ == BaseWrite::kInPlace || (write_ == BaseWrite::kOverDiscarded && !table_.InDraftHead(parameter));
}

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
        if (!WritesLive(piece.parameter) && (!spec.delta || spec.changed > 0))
          awaited_bytes_ += StagedBytes(region.live);
      }
    }
    needs.needed.push_back(needed ? 1 : 0);
    needs.stored_dtypes.push_back(std::move(stored));
  }
  return needs;
}

int64_t BaseStage::awaited_host_bytes() const {
  return std::max<int64_t>(batch_bytes_ + awaited_bytes_ - device_bytes_, 0);
}

// `on_host` lists the arrivals that are whole tensors in host memory. It is empty for a batch in device memory.
StatusOr<std::vector<BaseStage::Task>> BaseStage::PlanTasks(const std::vector<Arrival>& arrivals,
                                                            const std::vector<HostTensor>& on_host) const {
  std::vector<Task> tasks;
  ASSIGN_OR_RETURN(const std::vector<Cut> cuts, PlanCuts(table_, on_host, /*whole=*/false));
  tasks.reserve(cuts.size());
  for (const Cut& cut : cuts) tasks.push_back({.cut = cut, .name = &cut.tensor->name});
  for (size_t i = 0; i < arrivals.size(); ++i) {
    const TensorSpec& spec = *arrivals[i].spec;
    if (!spec.delta && (!on_host.empty() || arrivals[i].data == nullptr)) continue;
    ASSIGN_OR_RETURN(const Resolution resolution, table_.Resolve(spec.name, spec.dtype, spec.shape));
    for (const Piece& piece : resolution.pieces) {
      for (const Region& region : table_.Regions(piece.parameter, piece.expert)) {
        const Cut cut{.piece = piece, .region = region, .parameter = &table_.parameters()[piece.parameter]};
        Task& task = tasks.emplace_back(Task{.cut = cut, .arrival = i, .name = &spec.name});
        if (spec.delta) task.delta.emplace(arrivals[i]);
        if (piece.quantise) task.cut.codes = &table_.parameters()[CodesOf(*cut.parameter, piece.parameter)];
      }
    }
  }
  std::erase_if(tasks, [](const Task& task) { return task.cut.region.live.elements() == 0; });
  return tasks;
}

StatusOr<View> BaseStage::AllocateCopy(View live, int64_t bytes_to_come) {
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
  const View copy = View::Dense(free_, live.dtype, live.rows, live.cols);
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
    } else if (WritesLive(task.cut.piece.parameter)) {
      task.action = Task::Action::kWriteDevice;
      task.allocation = task.cut.parameter->storage;
    } else {
      ASSIGN_OR_RETURN(place->second, AllocateCopy(live, batch_bytes_));
      batch_bytes_ -= StagedBytes(live);
      task.action = free_on_host_ ? Task::Action::kWriteHost : Task::Action::kWriteDevice;
      task.allocation = buffers_.back().get();
      copies_.push_back({place->second, live});
    }
    task.target = place->second;
  }
  batch_bytes_ = 0;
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
  return std::memcmp(twin.data, host.data, host.bytes()) == 0 ? OkStatus() : DiffersFromTwin(*task.name);
}

// Call it before `codes` can have overwritten the live ones.
Status BaseStage::CountChangedCodes(Task& task, Range rows, View codes) {
  if (task.QuantisedElements() == 0) return OkStatus();
  Scratch scratch;
  const View live = ScratchLike(codes, scratch);
  RETURN_IF_ERROR(device_.Transfer(task.cut.region.live.Rows(rows.begin, rows.size), live));
  const WeightFormat format = task.cut.parameter->format();
  const int64_t bytes = codes.bytes();
  int64_t changed = 0;
  for (int64_t i = 0; i < bytes; ++i) changed += ChangedCodes(live.as<uint8_t>()[i], codes.as<uint8_t>()[i], format);
  std::atomic_ref(task.changed_codes) += changed;
  return OkStatus();
}

Status BaseStage::RunOnHost(std::span<Task*> tasks, const ThreadLimit& thread_limit) {
  std::vector<std::pair<Task*, Range>> blocks;
  for (Task* task : tasks) {
    for (const Range& rows : RowBlocks(task->target)) blocks.emplace_back(task, rows);
  }
  std::vector<Scratch> scratch(thread_limit.threads);
  return ParallelFor(std::ssize(blocks), thread_limit,
                     [&](int thread, int64_t i) { return Run(*blocks[i].first, blocks[i].second, scratch[thread]); });
}

Status BaseStage::RunOnDevice(std::span<Task*> tasks, const std::vector<Arrival>& arrivals, DeviceInbox& inbox,
                              const ThreadLimit& thread_limit) {
  std::vector<Import> imports;
  for (const Task* task : tasks) {
    Import& import = imports.emplace_back(ImportOf(task->cut, arrivals[task->arrival], task->target));
    import.allocation = task->allocation;
    import.compare = task->action == Task::Action::kCompare;
    if (task->QuantisedElements() > 0) import.old_codes = task->cut.region.live;
  }
  ASSIGN_OR_RETURN(const std::vector<ImportResult> results, inbox.Run(imports, thread_limit));
  for (size_t i = 0; i < tasks.size(); ++i) {
    Task& task = *tasks[i];
    if (results[i].source_not_finite) return NotFinite(*task.name, task.cut.codes->dtype());
    if (results[i].bad_value) return BadValues(*task.cut.parameter, *task.name);
    if (results[i].differs) return DiffersFromTwin(*task.name);
    task.changed_codes = results[i].changed_codes;
  }
  return OkStatus();
}

StatusOr<StagedBatch> BaseStage::Stage(const std::vector<Arrival>& arrivals, const ThreadLimit& thread_limit,
                                       DeviceInbox* inbox) {
  std::vector<HostTensor> on_host;
  std::vector<Delta> deltas;
  for (const Arrival& arrival : arrivals) {
    if (arrival.data == nullptr) continue;
    if (arrival.spec->delta) {
      deltas.emplace_back(arrival);
    } else if (inbox == nullptr) {
      on_host.push_back({arrival.spec->name, arrival.spec->dtype, arrival.spec->shape, arrival.data});
    }
  }
  RETURN_IF_ERROR(ParallelFor(std::ssize(deltas), thread_limit, [&](int, int64_t i) { return deltas[i].Check(); }));
  ASSIGN_OR_RETURN(std::vector<Task> tasks, PlanTasks(arrivals, on_host));
  const size_t earlier_copies = copies_.size();
  RETURN_IF_ERROR(ChooseTargets(tasks));

  for (const bool comparing : {false, true}) {
    std::vector<Task*> due;
    for (Task& task : tasks) {
      if ((task.action == Task::Action::kCompare) == comparing) due.push_back(&task);
    }
    RETURN_IF_ERROR(inbox != nullptr ? RunOnDevice(due, arrivals, *inbox, thread_limit) : RunOnHost(due, thread_limit));
  }
  ASSIGN_OR_RETURN(extension_bytes_, device_.MakeRoom(std::span(copies_).subspan(earlier_copies), extension_bytes_));
  StagedBatch staged{.delta_checksums = std::vector<uint64_t>(arrivals.size())};
  for (const Task& task : tasks) {
    staged.delta_checksums[task.arrival] += task.checksum;
    staged.quantised.elements += task.QuantisedElements();
    staged.quantised.changed_codes += task.changed_codes;
  }
  return staged;
}

Status BaseStage::Apply() {
  RETURN_IF_ERROR(device_.Synchronize());
  return ParallelFor(std::ssize(copies_), {kCopyingThreads},
                     [&](int, int64_t i) { return device_.Transfer(copies_[i].from, copies_[i].to); });
}

}  // namespace moiety
