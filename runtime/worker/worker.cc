#include "runtime/worker/worker.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "core/host_memory.h"
#include "core/log.h"
#include "core/text.h"
#include "core/wire.h"
#include "parallel/hosts.h"
#include "parallel/split_product.h"
#include "parallel/traffic.h"
#include "parallel/wait.h"
#include "runtime/engine/pools.h"
#include "runtime/engine/sleep_commands.h"
#include "runtime/weights/fingerprint.h"
#include "runtime/weights/loader.h"
#include "runtime/worker/binding.h"
#include "runtime/worker/cluster.h"
#include "runtime/worker/commands.h"
#include "runtime/worker/parked_head.h"
#include "runtime/worker/sizing.h"

namespace moiety {
namespace {

constexpr int kMostLoadThreads = 8;

// The step that needs the most memory: every row is in use, and every sequence samples. The page tables are still all
// zeros when it runs, so a KV cache of one page is enough.
StepPlan LargestStep(const EngineLimits& limits, LoraStages stages) {
  GroupPlan group;
  int rows_left = limits.max_num_batched_tokens;
  for (int index = 0; index < limits.max_num_seqs; ++index) {
    const int rows = std::min(limits.max_model_len, rows_left - (limits.max_num_seqs - 1 - index));
    group.sequences.push_back({.sequence_index = index, .rows = rows, .sample = true, .limit = limits.max_model_len});
    rows_left -= rows;
  }
  std::ranges::reverse(group.sequences);
  for (int row = 0; row < limits.max_num_batched_tokens - rows_left; ++row)
    group.tokens.push_back(row % limits.vocab_size);
  return {std::vector(limits.groups, group), stages};
}

class RankWorker final : public Worker {
 public:
  RankWorker(EngineOptions options, World& world, Binding binding)
      : options_(std::move(options)),
        world_(world),
        binding_(std::move(binding)),
        free_at_start_(device().Memory().free_bytes) {}
  ~RankWorker() override {
    const Status last = Synchronize(device(), world_);
    if (!last.ok()) LogWarning("rank ", world_.rank(), " ends with a failed device: ", last.message());
  }

  Status Load() {
    RETURN_IF_ERROR(world_.Agree(Declare()));
    ASSIGN_OR_RETURN(const TensorSet checkpoint, TakeCheckpoint());
    RETURN_IF_ERROR(Connect());
    RETURN_IF_ERROR(world_.Agree(FillWeights(checkpoint)));
    constexpr const char* kNoMemory = "no memory for a step; lower --max-num-batched-tokens";
    RETURN_IF_ERROR(WithContext(MakeExchange(), kNoMemory));
    RETURN_IF_ERROR(world_.Agree(WithContext(AllocateStepMemory(), kNoMemory)));
    AddOwnCommands();
    return OkStatus();
  }

  Status Start() override {
    const bool on_gpu = device().is_gpu();
    if (on_gpu) RETURN_IF_ERROR(WarmUp());
    RETURN_IF_ERROR(ChoosePages(options_, SpareBytes(), caches_->page_bytes(), on_gpu, limits_));
    RETURN_IF_ERROR(world_.Agree(WithContext(AllocateCaches(), "no memory for the KV cache")));
    if (on_gpu && !options_.enforce_eager) RETURN_IF_ERROR(runner_->CaptureGraphs(limits_, BoundStages()));
    if (expert_tables_.loads()) device().Zero(expert_tables_.loads());
    traffic_ = {};
    if (exchange_) exchange_->ResetCount();
    LogInfo("KV cache: ", int64_t{limits_.pages} * kPageSize, " tokens, ", BytesText(caches_->bytes()),
            " on each rank");
    for (const PoolShape& pool : limits_.more_pools) {
      if (!pool.recurrent) continue;
      const int sharers = pool.pages * kSharersOfASpare / (kSharersOfASpare + 1);
      LogInfo("That includes ", pool.pages, " recurrent states, enough for about ",
              std::min(sharers, limits_.max_num_seqs), " samples at once, or ",
              std::min(pool.pages / kStatesToRun, limits_.max_num_seqs), " with a snapshot each");
    }
    return world_.Agree(Synchronize(device(), world_));
  }

  const EngineOptions& options() const override { return options_; }
  const ServedConfig& served_config() const override { return model_.served; }
  const EngineLimits& limits() const override { return limits_; }
  World& world() override { return world_; }
  Backend& backend() override { return *binding_.backend; }
  Communicator& all_ranks() override { return *all_ranks_; }
  int ranks_per_host() const override { return ranks_per_host_; }
  ParameterTable& parameters() override { return *model_.table; }
  ExpertTables& expert_tables() override { return expert_tables_; }
  DType weight_dtype() const override { return model_.weight_dtype; }

  StatusOr<PeerMemory*> ShareMemory(int64_t bytes, MemoryTag tag) override {
    if (options_.disable_custom_all_reduce) return nullptr;
    ASSIGN_OR_RETURN(std::unique_ptr<PeerMemory> memory, MapPeerMemory(world_, device(), ranks_per_host_, bytes));
    return memory ? peer_memories_.emplace_back(tag, std::move(memory)).second.get() : nullptr;
  }

  int64_t SpareBytes() override {
    world_.AllGather("");  // Waits until the ranks that share this device have made their allocations.
    const MemoryInfo memory = device().Memory();
    const auto allowed =
        static_cast<int64_t>(options_.gpu_memory_utilization * static_cast<double>(memory.total_bytes));
    const int64_t within_share = allowed - (free_at_start_ - memory.free_bytes);
    // CUDA graphs and libraries allocate some memory later. Leave them a margin even if another program has taken the
    // part of the device that --gpu-memory-utilization left free.
    const int64_t margin = std::min(memory.total_bytes - allowed, memory.free_bytes / 10);
    int64_t least = std::min(within_share, memory.free_bytes - margin) / binding_.sharers;
    for (const std::string& theirs : world_.AllGather(wire::Encode(least)))
      least = std::min(least, wire::Decode<int64_t>(theirs));
    return std::max<int64_t>(least, 0);
  }

  CommandTable& commands() override { return commands_; }

  std::unique_ptr<Executor> Lead() override { return LeadRanks({world_, topology(), *runner_, commands_}); }
  void Follow() override { FollowOrders({world_, topology(), *runner_, commands_}); }

 private:
  Device& device() const { return binding_.backend->device(); }
  const Topology& topology() const { return model_.table->topology(); }

  Status Declare() {
    ASSIGN_OR_RETURN(model_, OpenModel(options_, world_.rank(), world_.size(), device().is_gpu()));
    ASSIGN_OR_RETURN(limits_, ChooseLimits(options_, model_, device().is_gpu()));
    if (options_.enable_expert_parallel && limits_.moe_layers == 0)
      LogWarning("--enable-expert-parallel has no effect on a model without experts");
    return OkStatus();
  }

  Status Connect() {
    ASSIGN_OR_RETURN(ranks_per_host_, RanksPerHost(world_));
    ASSIGN_OR_RETURN(all_ranks_, ConnectRuns(world_.size()));
    tensor_group_ = all_ranks_;
    if (topology().dp_size > 1) {
      ASSIGN_OR_RETURN(tensor_group_, ConnectRuns(topology().tp_size));
    }
    return OkStatus();
  }

  // Gives each run of `ranks` consecutive ranks a communicator.
  StatusOr<Communicator*> ConnectRuns(int ranks) {
    const int on_host = std::gcd(ranks, ranks_per_host_);
    const bool sums = ranks == topology().tp_size;  // Others only send messages.
    const CommunicatorOptions options{.ordered = sums && options_.deterministic,
                                      .peer_memory = sums && !options_.disable_custom_all_reduce && on_host == ranks};
    ASSIGN_OR_RETURN(std::unique_ptr<Communicator> connected,
                     MakeCommunicator(world_, backend(), world_.rank() / ranks, options));
    return communicators_.emplace_back(CountTraffic(std::move(connected), on_host, traffic_)).get();
  }

  // Collective. Returns the checkpoint's tensors (none for dummy weights) once all ranks are known to see the same
  // ones.
  StatusOr<TensorSet> TakeCheckpoint() {
    TensorSet checkpoint = std::move(model_.checkpoint);
    const StatusOr<std::string> mine = Fingerprint(options_.model, checkpoint);
    RETURN_IF_ERROR(world_.Agree(mine.status()));
    const std::vector<std::string> all = world_.AllGather(*mine + wire::Encode(parameters().placement().layers));
    const auto other = std::ranges::find_if(all, [&all](const std::string& theirs) { return theirs != all.front(); });
    if (other == all.end()) return checkpoint;
    return absl::FailedPreconditionError(
        absl::StrCat("rank ", other - all.begin(), " sees a different checkpoint in ", options_.model,
                     options_.expert_map.empty() ? "" : ", or a different --expert-map,", " than rank 0 does"));
  }

  Status FillWeights(const TensorSet& checkpoint) {
    RETURN_IF_ERROR(parameters().Allocate(device()));
    if (options_.dummy_weights) return LoadDummy(parameters(), backend());
    const int threads = std::min(binding_.threads, kMostLoadThreads);
    return WithContext(LoadCheckpoint(parameters(), checkpoint, device(), threads), options_.model);
  }

  // Collective.
  Status MakeExchange() {
    if (limits_.moe_layers == 0) return OkStatus();
    ExchangeOptions options = ChooseExchange(options_, model_, limits_, ranks_per_host_, device().is_gpu());
    exchange_ = std::make_unique<TokenExchange>(options, topology());
    PeerMemory* peers = nullptr;
    if (exchange_->shared_bytes() > 0) {
      ASSIGN_OR_RETURN(peers, ShareMemory(exchange_->shared_bytes(), MemoryTag::kKvCache));
      options.peer_memory = peers != nullptr;
      exchange_ = std::make_unique<TokenExchange>(options, topology());
    }
    RETURN_IF_ERROR(world_.Agree(exchange_->Allocate({&backend(), all_ranks_, tensor_group_, peers, &world_})));
    return peers != nullptr ? SplitHead() : OkStatus();
  }

  // Collective. Groups that exchange tokens run their steps together, so they can also share the work of the LM head.
  Status SplitHead() {
    const std::optional<SplitProduct::Shape> shape = ChooseSplitHead(options_, model_, ranks_per_host_);
    if (!shape) return OkStatus();
    auto split = std::make_unique<SplitProduct>(*shape, topology(), ranks_per_host_);
    ASSIGN_OR_RETURN(PeerMemory* const peers, ShareMemory(split->shared_bytes(), MemoryTag::kKvCache));
    if (peers == nullptr) return OkStatus();
    split_head_ = std::move(split);
    LogInfo("The groups of a host split the LM head in decode steps of up to ", shape->max_rows, " rows each");
    return world_.Agree(split_head_->Allocate(backend(), *peers));
  }

  Status AllocateStepMemory() {
    LogInfo(model_.config.model_type, options_.dummy_weights ? " with dummy weights" : "", " in ",
            NameOf(weight_dtype()), " on ", device().name(),
            device().runs_portable_kernels() ? " with the portable kernels" : "", ": TP ", topology().tp_size, " x DP ",
            topology().dp_size, topology().expert_parallel ? " + EP, " : ", ", BytesText(parameters().bytes()),
            " of weights on each rank");
    RETURN_IF_ERROR(expert_tables_.Allocate(parameters().placement(), options_.enable_eplb, device()));
    caches_ = std::make_unique<CacheMemory>(model_.caches, backend().activation_dtype(), limits_);
    RETURN_IF_ERROR(caches_->AllocateTables(device()));
    pass_ = std::make_unique<ForwardPass>(PassParts{&model_.config, model_.decoder.get(), model_.draft_head.get(),
                                                    caches_.get(), &backend(), tensor_group_, exchange_.get(),
                                                    &expert_tables_, split_head_.get()});
    RETURN_IF_ERROR(pass_->Allocate(limits_));
    runner_ = std::make_unique<StepRunner>(*pass_, topology(), world_);
    return runner_->Allocate(limits_);
  }

  Status AllocateCaches() { return caches_->Allocate(PoolsOf(limits_), device()); }

  // Runs the largest step, so that the back end and NCCL take the memory that they need before the KV cache takes the
  // rest. Some products take other kernels with adapters, so an engine that has slots runs it without them too.
  Status WarmUp() {
    RETURN_IF_ERROR(world_.Agree(AllocateCaches()));
    for (const LoraStages stages : std::set{LoraStages::kNone, BoundStages().back()}) {
      runner_->Launch(LargestStep(limits_, stages));
      if (topology().tp_rank() == 0) runner_->Collect();
    }
    return world_.Agree(Synchronize(device(), world_));
  }

  // The kinds of adapter work that a step can have, each of which needs CUDA graphs of its own.
  std::vector<LoraStages> BoundStages() {
    std::set<LoraStages> stages = {LoraStages::kNone};
    for (const LoraTarget& target : parameters().lora_targets()) {
      if (target.binding.table != nullptr) stages.insert(target.stage);
    }
    return {stages.begin(), stages.end()};
  }

  // Collective. The tag kKvCache also covers the buffers that hold nothing between steps.
  Status Wake(MemoryTag tag) {
    RETURN_IF_ERROR(world_.Agree(device().Wake(tag)));
    for (const auto& [its_tag, memory] : peer_memories_) {
      if (its_tag == tag) RETURN_IF_ERROR(memory->Wake());
    }
    return OkStatus();
  }

  void AddOwnCommands() {
    commands_.Add(kReportRank, [this](NoRequest) {
      const MemoryInfo info = device().Memory();
      int64_t allocated = info.allocated_bytes;
      for (const auto& [tag, memory] : peer_memories_) allocated += memory->stride();
      return RankReport{parameters().bytes(),
                        caches_->bytes(),
                        runner_->graph_steps(),
                        traffic_.collectives,
                        traffic_.sent_bytes,
                        traffic_.sent_bytes_between_hosts,
                        exchange_ ? exchange_->chunked_exchanges() : 0,
                        allocated,
                        info.extension_bytes};
    });
    commands_.Add(kSynchronizeDevice, [this](NoRequest) { return Synchronize(device(), world_); });
    commands_.Add(kSpareGpuBytes, [this](NoRequest) { return device().is_gpu() ? SpareBytes() : 0; });
    commands_.Add(kCheckSleep, [this](SleepLevel level) {
      if (level != SleepLevel::kMoveWeightsToHost || !device().is_gpu()) return OkStatus();
      return RequireHostBytes(parameters().bytes() * world_.host_size(), "keeping the weights", "sleep at level 2");
    });
    commands_.Add(kSleep, [this](SleepLevel level) {
      const bool keep_weights = level == SleepLevel::kMoveWeightsToHost;
      if (!keep_weights) RETURN_IF_ERROR(parked_head_.Save(parameters(), device()));
      RETURN_IF_ERROR(device().Sleep(MemoryTag::kKvCache, /*keep=*/false));
      for (const auto& [tag, memory] : peer_memories_) memory->Sleep();
      return device().Sleep(MemoryTag::kWeights, keep_weights);
    });
    commands_.Add(kWake, [this](SleepingMemory memory) {
      if (memory == SleepingMemory::kKvCache) return Wake(MemoryTag::kKvCache);
      RETURN_IF_ERROR(Wake(MemoryTag::kWeights));
      return parked_head_.Restore(device());
    });
  }

  // The order matters, since members are destroyed last to first: CUDA graphs must go before the communicators, and all
  // device memory before the device.
  EngineOptions options_;
  World& world_;
  Binding binding_;
  int64_t free_at_start_;
  Model model_;
  EngineLimits limits_;
  Traffic traffic_;
  std::vector<std::unique_ptr<Communicator>> communicators_;
  int ranks_per_host_ = 1;
  Communicator* all_ranks_ = nullptr;
  Communicator* tensor_group_ = nullptr;
  std::vector<std::pair<MemoryTag, std::unique_ptr<PeerMemory>>> peer_memories_;
  ExpertTables expert_tables_;
  std::unique_ptr<TokenExchange> exchange_;
  std::unique_ptr<SplitProduct> split_head_;
  std::unique_ptr<CacheMemory> caches_;
  std::unique_ptr<ForwardPass> pass_;
  std::unique_ptr<StepRunner> runner_;
  ParkedHead parked_head_;
  CommandTable commands_;
};

}  // namespace

StatusOr<std::unique_ptr<Worker>> Worker::Load(const EngineOptions& options, World& world) {
  ASSIGN_OR_RETURN(Binding binding, BindDevice(options, world));
  auto worker = std::make_unique<RankWorker>(options, world, std::move(binding));
  RETURN_IF_ERROR(worker->Load());
  return worker;
}

}  // namespace moiety
