#include "runtime/balance/rank_balancer.h"

#include <algorithm>
#include <mutex>

#include "core/log.h"
#include "core/text.h"
#include "kernels/arena.h"
#include "parallel/wait.h"
#include "runtime/balance/commands.h"
#include "runtime/balance/expert_memory.h"
#include "runtime/balance/groups.h"

namespace moiety {
namespace {

class Mover final : public RankBalancer {
 public:
  Mover(Worker& worker, LayerSwitched layer_switched)
      : worker_(worker),
        device_(worker.backend().device()),
        placement_(worker.parameters().placement()),
        rank_(worker.world().rank()),
        layer_switched_(std::move(layer_switched)),
        read_(device_.NewEvent()),
        moved_(device_.NewEvent()) {}

  Status Allocate() {
    int64_t expert_bytes = 0;
    for (int layer = 0; layer < std::ssize(placement_.layers); ++layer) {
      expert_bytes = std::max(expert_bytes, layers_.emplace_back(worker_.parameters(), layer).expert_bytes());
    }
    memory_.Plan(buffer_, DType::kU8, placement_.slots_per_rank(), expert_bytes);
    RETURN_IF_ERROR(
        WithContext(memory_.Allocate(device_, MemoryTag::kWeights),
                    absl::StrCat("--enable-eplb needs ", BytesText(buffer_.bytes()), " to receive experts")));
    LogInfo("Expert balancing: a move buffer of ", BytesText(buffer_.bytes()), " on each rank");
    const View loads = worker_.expert_tables().loads();
    host_memory_.Plan(counts_, loads.dtype, loads.rows, loads.cols);
    return host_memory_.AllocateHost(device_);
  }

  // NCCL connects two ranks at their first message, which takes time and device memory. So every pair exchanges one at
  // start-up, before the KV cache takes the memory.
  void Connect() {
    const View half = buffer_.Shaped(2, std::min<int64_t>(buffer_.elements() / 2, 1 << 20));
    for (int distance = 1; distance < placement_.ranks; ++distance) {
      const Message send{(rank_ + distance) % placement_.ranks, half.Rows(0, 1)};
      const Message receive{(rank_ + placement_.ranks - distance) % placement_.ranks, half.Rows(1, 1)};
      worker_.all_ranks().Exchange({&send, 1}, {&receive, 1});
    }
    moved_->Record();
    AwaitOrAbort(*moved_, "connecting the ranks for expert moves");
  }

  void CopyLoads() {
    const std::lock_guard lock(counts_mutex_);
    const View loads = worker_.expert_tables().loads();
    if (reports_loads()) device_.Copy(loads, counts_);
    device_.Zero(loads);
    read_->Record();
  }

  // Any thread.
  std::vector<int32_t> FetchLoads() {
    if (!reports_loads()) return {};
    const std::lock_guard lock(counts_mutex_);
    AwaitOrAbort(*read_, "reading expert loads");
    return {counts_.as<int32_t>(), counts_.as<int32_t>() + counts_.elements()};
  }

  Status Move(const MoveOrder& order) {
    Transfer(layers_[order.moe_layer], order.pieces);
    if (!order.slots.empty()) RETURN_IF_ERROR(Switch(order.moe_layer, order.slots));
    if (order.wait) {
      moved_->Record();
      AwaitOrAbort(*moved_, absl::StrCat("the move of MoE layer ", order.moe_layer));
    }
    return OkStatus();
  }

 private:
  // The ranks of a tensor-parallel group all count the same tokens.
  bool reports_loads() const { return worker_.parameters().topology().tp_rank() == 0; }

  View InBuffer(int local_slot, int64_t offset, int64_t bytes) const {
    return buffer_.Rows(local_slot, 1).Cols(offset, bytes).Shaped(1, bytes);
  }

  void Transfer(const ExpertMemory& memory, const std::vector<MovePiece>& pieces) {
    const int per_rank = placement_.slots_per_rank();
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (const MovePiece& piece : pieces) {
      const int sender = piece.from_slot / per_rank;
      const int receiver = piece.to_slot / per_rank;
      memory.ForEachRun(piece.from_slot % per_rank, {piece.offset, piece.bytes}, [&](int64_t offset, View live) {
        if (sender == rank_) sends.push_back({receiver, live});
        if (receiver == rank_) receives.push_back({sender, InBuffer(piece.to_slot % per_rank, offset, live.cols)});
      });
    }
    if (!sends.empty() || !receives.empty()) worker_.all_ranks().Exchange(sends, receives);
  }

  // All of it is queued between two steps, so no step sees an expert slot half changed.
  Status Switch(int moe_layer, const std::vector<int32_t>& slots) {
    const ExpertMemory& memory = layers_[moe_layer];
    const int first = rank_ * placement_.slots_per_rank();
    for (int slot = 0; slot < placement_.slots_per_rank(); ++slot) {
      if (slots[first + slot] == placement_.layers[moe_layer][first + slot]) continue;
      memory.ForEachRun(slot, {0, memory.expert_bytes()},
                        [&](int64_t offset, View live) { device_.Copy(InBuffer(slot, offset, live.cols), live); });
    }
    worker_.expert_tables().SetLayer(moe_layer, slots);
    return layer_switched_(moe_layer);
  }

  void AwaitOrAbort(Event& event, const std::string& what) {
    World& world = worker_.world();
    // Longer than the rank timeout, so that a silent peer, the usual cause, is named first.
    const double deadline = 2 * world.timeout_seconds();
    for (Backoff backoff;;) {
      const StatusOr<bool> done = event.Done();
      if (!done.ok()) world.Abort(absl::StrCat(what, " failed on rank ", rank_, ": ", done.status().message()));
      if (*done) return;
      if (backoff.Pause() > deadline) {
        world.Abort(absl::StrCat(what, " has stalled on rank ", rank_, " for ", deadline, " s (twice --rank-timeout)"));
      }
    }
  }

  Worker& worker_;
  Device& device_;
  const Placement& placement_;
  int rank_;
  LayerSwitched layer_switched_;
  std::vector<ExpertMemory> layers_;
  Arena memory_;
  Arena host_memory_;
  View buffer_;              // The move buffer: U8 [this rank's expert slots, bytes of an expert]
  View counts_;              // The host's copy of the expert loads.
  std::mutex counts_mutex_;  // Guards `counts_` and `read_`.
  std::unique_ptr<Event> read_;
  std::unique_ptr<Event> moved_;
};

}  // namespace

StatusOr<std::unique_ptr<RankBalancer>> RankBalancer::Create(Worker& worker, LayerSwitched layer_switched) {
  if (!worker.options().enable_eplb) return std::make_unique<RankBalancer>();
  if (worker.limits().moe_layers == 0) return Invalid("--enable-eplb balances experts, and this model has none");
  RETURN_IF_ERROR(GroupSettings(worker).status());
  auto mover = std::make_unique<Mover>(worker, std::move(layer_switched));
  RETURN_IF_ERROR(worker.world().Agree(mover->Allocate()));
  mover->Connect();
  Mover* const self = mover.get();
  worker.commands().Add(kCopyLoads, [self](NoRequest) {
    self->CopyLoads();
    return OkStatus();
  });
  worker.commands().Add(kFetchLoads, [self](NoRequest) { return self->FetchLoads(); });
  worker.commands().Add(kMoveExperts, [self](const MoveOrder& order) { return self->Move(order); });
  return mover;
}

}  // namespace moiety
