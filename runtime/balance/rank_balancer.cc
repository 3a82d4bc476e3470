#include "runtime/balance/rank_balancer.h"

#include <algorithm>
#include <mutex>

#include "core/log.h"
#include "core/text.h"
#include "kernels/arena.h"
#include "parallel/peer_memory.h"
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
        mark_(device_.NewEvent()) {}

  // Collective.
  Status Allocate() {
    const ParameterTable& table = worker_.parameters();
    for (int layer = 0; layer < std::ssize(placement_.layers); ++layer) layers_.emplace_back(table, layer);
    const int64_t bytes = MoveBufferBytes(table);
    const std::string purpose = absl::StrCat("--enable-eplb needs ", BytesText(bytes), " to receive experts");
    const StatusOr<PeerMemory*> shared = worker_.ShareMemory(bytes, MemoryTag::kWeights);
    RETURN_IF_ERROR(WithContext(shared.status(), purpose));
    const int slots = placement_.slots_per_rank();
    buffers_.resize(*shared != nullptr ? worker_.ranks_per_host() : 1);
    if (*shared != nullptr) {
      for (int member = 0; member < reach(); ++member) {
        buffers_[member] = View::Dense((*shared)->data(member), DType::kU8, slots, bytes / slots);
      }
    } else {
      memory_.Plan(buffers_.front(), DType::kU8, slots, bytes / slots);
    }
    if (reach() < placement_.ranks) memory_.Plan(outbox_, DType::kU8, 1, MoveBytesPerStep(worker_.options(), table));
    RETURN_IF_ERROR(WithContext(memory_.Allocate(device_, MemoryTag::kWeights), purpose));
    LogInfo("Expert balancing: a move buffer of ", BytesText(bytes), " on each rank",
            *shared != nullptr ? ", in peer memory" : "");
    const View loads = worker_.expert_tables().loads();
    host_memory_.Plan(counts_, loads.dtype, loads.rows, loads.cols);
    return host_memory_.AllocateHost(device_);
  }

  // NCCL connects two ranks at their first message, which takes time and device memory. So every pair that will need it
  // exchanges one at start-up, before the KV cache takes the memory.
  void Connect() {
    const View& buffer = buffers_[rank_ % reach()];
    const View half = buffer.Shaped(2, std::min<int64_t>(buffer.elements() / 2, 1 << 20));
    const auto unless_in_reach = [&](int peer, int row) {
      return InReach(peer) ? std::vector<Message>() : std::vector<Message>{{peer, half.Rows(row, 1)}};
    };
    for (int distance = 1; distance < placement_.ranks; ++distance) {
      worker_.all_ranks().Exchange(unless_in_reach((rank_ + distance) % placement_.ranks, 0),
                                   unless_in_reach((rank_ + placement_.ranks - distance) % placement_.ranks, 1));
    }
    Mark();
    AwaitMark("connecting the ranks for expert moves");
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

  // Rank 0 sets no new mark while a thread waits for the last.
  void Mark() { mark_->Record(); }
  void AwaitMark(const std::string& what) { AwaitOrAbort(*mark_, what); }

  // Any thread. Returns whether anything went to the outbox.
  StatusOr<bool> Copy(const MovePart& part) {
    AwaitMark("the work before a move of experts");
    bool in_outbox = false;
    for (const Run& run : RunsOf(part)) {
      if (run.sender != rank_) continue;
      RETURN_IF_ERROR(device_.Transfer(run.live, run.outbox ? run.outbox : run.arrival));
      in_outbox = in_outbox || run.outbox;
    }
    return in_outbox;
  }

  void Send(const MovePart& part) {
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (const Run& run : RunsOf(part)) {
      if (run.outbox) sends.push_back({run.receiver, run.outbox});
      if (run.receiver == rank_ && !InReach(run.sender)) receives.push_back({run.sender, run.arrival});
    }
    if (!sends.empty() || !receives.empty()) worker_.all_ranks().Exchange(sends, receives);
    Mark();
  }

  // Any thread.
  Status MakeRoom(const LayerSwitch& order) {
    AwaitMark("a move of experts");
    return device_.MakeRoom(CopiesOf(order), /*promised=*/0).status();
  }

  // All of it is queued between two steps, so no step sees an expert slot half changed.
  Status Switch(const LayerSwitch& order) {
    for (const PlannedCopy& copy : CopiesOf(order)) device_.Copy(copy.from, copy.to);
    worker_.expert_tables().SetLayer(order.moe_layer, order.slots);
    return layer_switched_(order.moe_layer);
  }

 private:
  // The ranks of a tensor-parallel group all count the same tokens.
  bool reports_loads() const { return worker_.parameters().topology().tp_rank() == 0; }

  // Contiguous bytes of a piece.
  struct Run {
    int sender = 0;
    int receiver = 0;
    View live;     // On the sender.
    View arrival;  // In the receiver's move buffer. Absent if that is out of this rank's reach.
    View outbox;   // Present only on a sender that cannot reach `arrival`.
  };

  int reach() const { return static_cast<int>(buffers_.size()); }
  bool InReach(int rank) const { return rank / reach() == rank_ / reach(); }

  // Where `live`, which starts at `offset` in its expert, waits to enter `slot`.
  View InBuffer(int slot, int64_t offset, const View& live) const {
    const int per_rank = placement_.slots_per_rank();
    return buffers_[slot / per_rank % reach()].Rows(slot % per_rank, 1).Cols(offset, live.cols).Shaped(1, live.cols);
  }

  // From the move buffer to this rank's expert slots that change.
  std::vector<PlannedCopy> CopiesOf(const LayerSwitch& order) const {
    const ExpertMemory& memory = layers_[order.moe_layer];
    std::vector<PlannedCopy> copies;
    for (int local = 0; local < placement_.slots_per_rank(); ++local) {
      const int slot = rank_ * placement_.slots_per_rank() + local;
      if (order.slots[slot] == placement_.layers[order.moe_layer][slot]) continue;
      memory.ForEachRun(local, {0, memory.expert_bytes()}, [&](int64_t offset, View live) {
        copies.push_back({InBuffer(slot, offset, live), live});
      });
    }
    return copies;
  }

  std::vector<Run> RunsOf(const MovePart& part) const {
    const int per_rank = placement_.slots_per_rank();
    std::vector<Run> runs;
    int64_t outbox_used = 0;
    for (const MovePiece& piece : part.pieces) {
      const auto add = [&](int64_t offset, View live) {
        Run& run = runs.emplace_back(Run{piece.from_slot / per_rank, piece.to_slot / per_rank, live});
        if (InReach(run.receiver)) {
          run.arrival = InBuffer(piece.to_slot, offset, live);
        } else if (run.sender == rank_) {
          MOIETY_CHECK(outbox_used + live.cols <= outbox_.cols, "a part of a move is over its limit");
          run.outbox = outbox_.Cols(outbox_used, live.cols).Shaped(1, live.cols);
          outbox_used += live.cols;
        }
      };
      layers_[part.moe_layer].ForEachRun(piece.from_slot % per_rank, {piece.offset, piece.bytes}, add);
    }
    return runs;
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
  // The move buffers of the ranks within reach, each U8 [a rank's expert slots, bytes of an expert].
  std::vector<View> buffers_;
  View outbox_;  // What this rank is about to send to ranks out of reach. Only the Device may read live weights.
  View counts_;  // The host's copy of the expert loads.
  std::mutex counts_mutex_;  // Guards `counts_` and `read_`.
  std::unique_ptr<Event> read_;
  std::unique_ptr<Event> mark_;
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
  worker.commands().Add(kMarkQueue, [self](NoRequest) {
    self->Mark();
    return OkStatus();
  });
  worker.commands().Add(kCopyExperts, [self](const MovePart& part) { return self->Copy(part); });
  worker.commands().Add(kSendExperts, [self](const MovePart& part) {
    self->Send(part);
    return OkStatus();
  });
  worker.commands().Add(kMakeRoomForExperts, [self](const LayerSwitch& order) { return self->MakeRoom(order); });
  worker.commands().Add(kSwitchLayer, [self](const LayerSwitch& order) { return self->Switch(order); });
  worker.commands().Add(kFinishMoves, [self](NoRequest) {
    self->Mark();
    self->AwaitMark("a move of experts");
    return OkStatus();
  });
  return mover;
}

}  // namespace moiety
