#include "lora/slot_plan.h"

#include <absl/strings/str_split.h>

#include <algorithm>
#include <deque>

#include "core/text.h"

namespace moiety {
namespace {

constexpr int kDefaultRank = 32;
constexpr int kDefaultSlots = 2;

int Padded(int rank) { return static_cast<int>(RoundUp(rank, kLoraRankAlignment)); }

int HighestRank(const std::vector<Pair>& pairs) {
  int rank = 0;
  for (const Pair& pair : pairs) rank = std::max(rank, pair.rank());
  return rank;
}

// The modules that --lora-target-modules selects. An entry selects those that have it in their path.
class Selection {
 public:
  explicit Selection(const std::vector<std::string>& words) {
    for (const std::string& word : words) {
      for (const absl::string_view entry : absl::StrSplit(word, ',', absl::SkipEmpty())) entries_.emplace_back(entry);
    }
  }

  bool given() const { return !entries_.empty(); }

  bool Names(const std::string& module) const {
    return std::ranges::any_of(entries_, [&](const std::string& entry) { return Matches(entry, module); });
  }
  bool NamesAny(const std::vector<std::string>& modules) const {
    return std::ranges::any_of(modules, [this](const std::string& module) { return Names(module); });
  }
  bool NamesPart(const LoraTarget& target, const MatrixShard& part) const {
    return NamesAny(part.modules) ||
           NamesAny(!target.base.routed() ? target.fused_modules : target.base.fused_parameters);
  }
  bool NamesShared(const LoraTarget& target, const MatrixShard& part) const {
    return NamesAny(part.shared_modules) || NamesAny(target.fused_modules);
  }
  bool NamesWhole(const MatrixShard& part) const {
    return std::ranges::any_of(entries_, [&](const std::string& entry) {
      const auto matches = [&entry](const std::string& module) { return Matches(entry, module); };
      return entry.ends_with(".weight") && std::ranges::any_of(part.modules, matches);
    });
  }

  Status RequireKnown(const ModelTargets& model) const {
    std::vector<std::string> modules;
    std::vector<std::string> leaves;
    for (int index = 0; index < model.size(); ++index) {
      for (const MatrixShard& part : model[index].base.parts) {
        modules.insert(modules.end(), part.modules.begin(), part.modules.end());
        modules.insert(modules.end(), part.shared_modules.begin(), part.shared_modules.end());
        leaves.push_back(modules.back().substr(modules.back().rfind('.') + 1));
      }
      modules.insert(modules.end(), model[index].fused_modules.begin(), model[index].fused_modules.end());
      modules.insert(modules.end(), model[index].base.fused_parameters.begin(),
                     model[index].base.fused_parameters.end());
    }
    for (const std::string& entry : entries_) {
      if (std::ranges::any_of(modules, [&entry](const std::string& module) { return Matches(entry, module); }))
        continue;
      return Invalid("--lora-target-modules names ", Quoted(entry), ", which is no linear weight of this model",
                     DidYouMean(entry, leaves));
    }
    return OkStatus();
  }

 private:
  static bool Matches(const std::string& entry, const std::string& module) {
    if (entry == "all-linear") return true;
    std::string path = absl::StrCat(".", module, ".weight.");
    if (const size_t at = path.find("{e}."); at != std::string::npos) path.erase(at, 4);
    const auto has = [&path](const std::string& name) { return path.find("." + name + ".") != std::string::npos; };
    const auto stacks = [&](std::string_view fused, std::initializer_list<const char*> leaves) {
      if (!entry.ends_with(fused)) return false;
      const std::string parent = entry.substr(0, entry.size() - fused.size());
      return std::ranges::any_of(leaves, [&](const char* leaf) { return has(parent + leaf); });
    };
    return has(entry) || stacks("qkv_proj", {"q_proj", "k_proj", "v_proj"}) ||
           stacks("gate_up_proj", {"gate_proj", "up_proj"});
  }

  std::vector<std::string> entries_;
};

// One way to fill in what the flags leave open.
struct Choice {
  int slots = 0;
  int rank = 0;  // The LoRA rank for the weights that no adapter in --lora-modules adapts.
  bool routed_experts = true;
};

// Factors with shapes but no values: the largest that a target is to have room for. Laying them out gives their size.
class LargestFactors {
 public:
  explicit LargestFactors(const LoraTarget& target) : target_(target) {
    factors_.parts.resize(target.base.parts.size());
  }

  const TargetFactors& factors() const { return factors_; }

  void AddPair(size_t index, int rank, bool bias) {
    const MatrixShard& part = target_.base.parts[index];
    factors_.parts[index].pairs = {{Blank(rank, part.in), Blank(part.out, rank), bias ? Blank(1, part.out) : Matrix{}}};
  }
  void AddShared(size_t index, int rank) {
    const MatrixShard& part = target_.base.parts[index];
    const int64_t out = part.out * target_.base.shared_experts;
    factors_.parts[index].shared = {Blank(rank, part.in * target_.base.shared_experts), Blank(out, rank),
                                    Blank(1, out)};
  }
  void Fuse(int rank) {
    AddPair(0, rank, false);
    AddPair(1, rank, false);
    factors_.parts[1].pairs[0].a = factors_.parts[0].pairs[0].a;
  }
  void AddReplacement() {
    const MatrixShard& part = target_.base.parts[0];
    const bool embedding = target_.base.axis == ShardAxis::kEmbedding;
    factors_.replacement = (embedding ? Blank(part.in, part.out) : Blank(part.out, part.in)).tensor;
  }

 private:
  Matrix Blank(int64_t rows, int64_t cols) {
    return Matrix::Of(tensors_.emplace_back(HostTensor{.shape = {rows, cols}}));
  }

  const LoraTarget& target_;
  std::deque<HostTensor> tensors_;
  TargetFactors factors_;
};

class Planner {
 public:
  Planner(const SlotFlags& flags, std::span<const Adapter* const> named, const ModelTargets& model,
          const Sharding& sharding)
      : flags_(flags), selection_(flags.target_modules), named_(named), model_(model), widest_(sharding) {
    widest_.topology.rank = 0;  // No rank's shard of a factor is larger than rank 0's.
    needs_.resize(model.size());
    need_bytes_.resize(model.size());
    for (const Adapter* adapter : named) {
      int64_t total = 0;
      for (int index = 0; index < model.size(); ++index) {
        const int64_t bytes = TargetLayout(model[index], adapter->targets[index], sharding).bytes();
        need_bytes_[index] = std::max(need_bytes_[index], bytes);
        total += bytes;
        AddNeeds(adapter->targets[index], needs_[index]);
      }
      largest_named_ = std::max(largest_named_, total);
    }
  }

  Status CheckFlags() const {
    if (flags_.max_lora_rank < 0 || flags_.max_lora_rank > kMaxLoraRank) {
      return Invalid("--max-lora-rank must be from 1 to ", kMaxLoraRank, ", not ", flags_.max_lora_rank);
    }
    if (flags_.max_loras > kMostSlots) return Invalid("--max-loras must be at most ", kMostSlots);
    if (flags_.max_loras == 0 && !named_.empty())
      return Invalid("--max-loras 0 leaves no adapter slot for --lora-modules");
    return selection_.RequireKnown(model_);
  }

  // The choices to try, from the most generous to the smallest.
  std::vector<Choice> Choices() const {
    const bool counted = flags_.max_loras > 0;
    std::vector<Choice> choices;
    if (!named_.empty()) {
      const int wanted = std::clamp(static_cast<int>(named_.size()), flags_.serving ? kDefaultSlots : 1, kMostSlots);
      const int rank = std::min(highest_named_ > 0 ? highest_named_ : kDefaultRank, kMaxLoraRank);
      for (int slots = counted ? flags_.max_loras : wanted; slots >= (counted ? flags_.max_loras : 1);
           slots -= std::max(1, slots / 8)) {
        choices.push_back({slots, rank});
      }
      return choices;
    }
    for (const bool routed_experts : {true, false}) {
      if (!routed_experts && selection_.given()) break;
      const int lowest = flags_.max_lora_rank > 0 ? kDefaultRank : kLoraRankAlignment;
      for (int rank = kDefaultRank; rank >= lowest; rank /= 2) {
        choices.push_back({counted ? flags_.max_loras : kDefaultSlots, rank, routed_experts});
      }
      if (!counted) choices.push_back({1, lowest, routed_experts});
    }
    return choices;
  }

  SlotPlan Make(const Choice& choice) const {
    SlotPlan plan = {.slots = choice.slots};
    for (int index = 0; index < model_.size(); ++index) {
      LargestFactors largest(model_[index]);
      plan.rooms.push_back(MakeRoom(index, choice, largest));
      const int64_t bytes = TargetLayout(model_[index], largest.factors(), widest_).bytes();
      // A later adapter may combine the targets of all the named ones.
      plan.slot_bytes += flags_.serving ? std::max(bytes, need_bytes_[index]) : bytes;
    }
    plan.slot_bytes = std::max(plan.slot_bytes, largest_named_);
    plan.summary = Summary(plan, choice);
    return plan;
  }

 private:
  static constexpr int kMostSlots = 1024;

  void AddNeeds(const TargetFactors& factors, TargetRoom& needs) {
    for (size_t i = 0; i < factors.parts.size(); ++i) {
      needs.ranks[i] = std::max(needs.ranks[i], HighestRank(factors.parts[i].pairs));
      needs.shared_ranks[i] = std::max(needs.shared_ranks[i], factors.parts[i].shared.rank());
      needs.max_rank = std::max({needs.max_rank, needs.ranks[i], needs.shared_ranks[i]});
    }
    needs.replaces |= factors.replacement != nullptr;
    highest_named_ = std::max(highest_named_, needs.max_rank);
  }

  bool Chosen(bool selected, bool needed) const { return selection_.given() ? selected : named_.empty() || needed; }

  // The LoRA rank to reserve for adapters that arrive later, or 0 if the adapters in --lora-modules decide the size.
  int OpenRank(int needed, const Choice& choice) const {
    if (flags_.max_lora_rank > 0) return flags_.max_lora_rank;
    return needed > 0 ? 0 : choice.rank;
  }

  TargetRoom MakeRoom(int index, const Choice& choice, LargestFactors& largest) const {
    const LoraTarget& target = model_[index];
    const TargetRoom& needs = needs_[index];
    const bool routed = target.base.routed();
    TargetRoom room;
    std::array<int, kMaxLoraParts> open = {};
    for (size_t i = 0; i < target.base.parts.size(); ++i) {
      const MatrixShard& part = target.base.parts[i];
      if (Chosen(selection_.NamesPart(target, part), needs.ranks[i] > 0) && (!routed || choice.routed_experts)) {
        open[i] = OpenRank(needs.ranks[i], choice);
        room.ranks[i] = open[i] > 0 ? open[i] : needs.ranks[i];
        if (open[i] > 0) largest.AddPair(i, open[i], flags_.serving);
      }
      if (!part.shared_modules.empty() && Chosen(selection_.NamesShared(target, part), needs.shared_ranks[i] > 0)) {
        const int rank = OpenRank(needs.shared_ranks[i], choice);
        room.shared_ranks[i] = rank > 0 ? rank : needs.shared_ranks[i];
        if (rank > 0) largest.AddShared(i, rank);
      }
      room.max_rank = std::max({room.max_rank, room.ranks[i], room.shared_ranks[i]});
    }
    // PEFT doubles the LoRA rank when it fuses gate and up.
    if (flags_.serving && routed && open[0] > 0 && open[1] > 0 && open[0] < kMaxLoraRank) {
      const int doubled = std::min(2 * open[0], kMaxLoraRank);
      if (doubled == 2 * open[0]) largest.Fuse(doubled);
      room.max_rank = std::max(room.max_rank, doubled);
    }
    if (target.replaceable &&
        Chosen(selection_.NamesPart(target, target.base.parts[0]), needs.replaces || needs.max_rank > 0)) {
      const bool asked = selection_.NamesWhole(target.base.parts[0]);
      room.replaces = needs.replaces || flags_.serving || asked;
      // The embedding and the head are large. Unless the flag asks, they must fit in what an adapter leaves free.
      if (asked || (flags_.serving && !model_.IsVocabulary(index))) largest.AddReplacement();
    }
    if (room.max_rank > 0 || room.replaces) {
      room.max_rank = std::min(Padded(std::max({room.max_rank, needs.max_rank, 1})), kMaxLoraRank);
    }
    return room;
  }

  std::string Summary(const SlotPlan& plan, const Choice& choice) const {
    std::string text =
        absl::StrCat(plan.slots, plan.slots == 1 ? " slot" : " slots", " of ", BytesText(plan.slot_bytes));
    const int rank = flags_.max_lora_rank > 0 ? flags_.max_lora_rank : named_.empty() ? choice.rank : 0;
    if (rank > 0) absl::StrAppend(&text, ", rank ", rank);
    if (selection_.given()) return text + ", on --lora-target-modules";
    if (!named_.empty()) return text + ", for what the named adapters target";
    return text + (choice.routed_experts ? ", on every linear weight" : ", on every linear weight but routed experts");
  }

  const SlotFlags& flags_;
  Selection selection_;
  std::span<const Adapter* const> named_;
  const ModelTargets& model_;
  Sharding widest_;
  std::vector<TargetRoom> needs_;  // What the adapters in --lora-modules need, without padding.
  std::vector<int64_t> need_bytes_;
  int64_t largest_named_ = 0;
  int highest_named_ = 0;
};

}  // namespace

StatusOr<SlotPlan> PlanSlots(const SlotFlags& flags, std::span<const Adapter* const> named, const ModelTargets& model,
                             const Sharding& sharding, const FitsMemory& fits) {
  const Planner planner(flags, named, model, sharding);
  RETURN_IF_ERROR(planner.CheckFlags());
  SlotPlan plan = {.rooms = std::vector<TargetRoom>(model.size()), .summary = "no slots"};
  if (flags.max_loras == 0 || (named.empty() && !flags.serving)) return plan;

  const std::vector<Choice> choices = planner.Choices();
  for (const bool comfortably : {true, false}) {
    // If no choice fits comfortably, only the smallest is tried.
    for (size_t i = comfortably ? 0 : choices.size() - 1; i < choices.size(); ++i) {
      SlotPlan candidate = planner.Make(choices[i]);
      if (!fits(candidate.bytes(), comfortably)) continue;
      if (i > 0) candidate.summary += ", which is as much as fits";
      return candidate;
    }
  }
  if (named.empty() && flags.max_loras < 0 && flags.max_lora_rank == 0 && flags.target_modules.empty()) {
    plan.summary = "no slots, since none fits";
    return plan;
  }
  return absl::ResourceExhaustedError(
      absl::StrCat("adapters need ", planner.Make(choices.back()).summary, ", but the memory is not there; lower ",
                   "--max-loras or --max-lora-rank, narrow --lora-target-modules, or add --fully-sharded-loras"));
}

}  // namespace moiety
