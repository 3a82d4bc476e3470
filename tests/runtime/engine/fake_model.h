// A model made of hashes, which keeps KV pages as a device would and checks every plan against them.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "kernels/attention_args.h"
#include "kernels/noise.h"
#include "runtime/engine/adapter_directory.h"
#include "runtime/engine/executor.h"
#include "runtime/engine/request.h"

namespace moiety::fake {

// A context is the hash of all tokens so far.
inline uint64_t Extend(uint64_t context, int32_t token) { return RandomBits(context, token); }
inline uint64_t WeightsOf(const Versions& versions) {
  return RandomBits(versions.base, versions.adapter.value_or(-1) + 1);
}
inline float Score(uint64_t context, int32_t token) { return UniformNoise(context, token) - 1; }
inline int32_t Route(uint64_t context, int column) { return static_cast<int32_t>(RandomBits(context, column) % 64); }

inline int32_t Draw(uint64_t context, uint64_t weights, uint64_t seed, size_t seen, int vocab_size) {
  return static_cast<int32_t>(RandomBits(context ^ weights ^ seed, seen) % vocab_size);
}

// Version numbers double as ids, so they differ between names. A load takes a few ticks.
class Adapters final : public AdapterDirectory {
 public:
  explicit Adapters(int slots) : slots_(slots) {}

  void Push(const std::string& name) { names_[name] = ++last_id_; }
  void Unload(const std::string& name) { names_.erase(name); }
  void Break(const std::string& name) { broken_.insert(names_.at(name)); }
  void Tick() { ++clock_; }
  uint64_t InSlot(int slot) const { return slots_[slot].ready_at <= clock_ ? slots_[slot].id : 0; }
  bool Claimed(int slot) const { return slots_[slot].claims > 0; }
  bool unused() const {
    return std::ranges::all_of(references_, [](const auto& entry) { return entry.second == 0; }) &&
           std::ranges::all_of(slots_, [](const Slot& slot) { return slot.claims == 0; });
  }

  StatusOr<AdapterVersion> Acquire(const std::string& name) override {
    if (!names_.contains(name)) return absl::NotFoundError("unknown adapter");
    const uint64_t id = names_[name];
    ++references_[id];
    return AdapterVersion{id, static_cast<int64_t>(id), id % 2 == 0 ? LoraStages::kAttention : LoraStages::kAll};
  }
  void Release(uint64_t id) override { EXPECT_GE(--references_[id], 0); }

  StatusOr<SlotClaim> ClaimSlot(uint64_t id) override {
    EXPECT_GT(references_[id], 0);
    if (broken_.contains(id)) return absl::InternalError("broken adapter");
    auto slot = std::ranges::find(slots_, id, &Slot::id);
    if (slot == slots_.end()) {
      slot = std::ranges::find_if(slots_, [this](const Slot& s) { return s.claims == 0 && s.ready_at < clock_; });
      if (slot == slots_.end()) return SlotClaim{SlotClaim::State::kNoFreeSlot};
      *slot = {.id = id, .ready_at = clock_ + 2};
    }
    if (slot->ready_at > clock_) return SlotClaim{SlotClaim::State::kLoading};
    ++slot->claims;
    return SlotClaim{SlotClaim::State::kReady, static_cast<int>(slot - slots_.begin())};
  }
  void ReleaseSlot(uint64_t id) override {
    EXPECT_GT(references_[id], 0);
    EXPECT_GE(--std::ranges::find(slots_, id, &Slot::id)->claims, 0);
  }

 private:
  struct Slot {
    uint64_t id = 0;
    int64_t ready_at = -1;
    int claims = 0;
  };

  std::vector<Slot> slots_;
  std::map<std::string, uint64_t> names_;
  std::map<uint64_t, int> references_;
  std::set<uint64_t> broken_;
  uint64_t last_id_ = 0;
  int64_t clock_ = 0;
};

class Model final : public Executor {
 public:
  Model(const EngineLimits& limits, const Adapters& adapters) : limits_(limits), adapters_(adapters) { LoseCache(); }

  int64_t base = 0;
  int32_t poison = kNoToken - 1;  // A token after which the logits are NaN.
  bool mixed_allowed = false;     // Whether a running sequence may read what other weights computed.
  std::vector<std::string> commands;
  std::vector<int64_t> rows_of_group;

  void LoseCache() {
    groups_.assign(limits_.groups,
                   {std::vector<Cell>(limits_.pages * kPageSize), std::vector<Slot>(limits_.max_num_seqs)});
    rows_of_group.resize(limits_.groups);
  }

  void Launch(const StepPlan& plan) override {
    ASSERT_LT(flights_.size(), kStepsInFlight);
    flights_.emplace_back();
    for (int group = 0; group < limits_.groups; ++group) {
      CheckShape(plan.groups[group]);
      flights_.back().result.groups.push_back(Run(plan.groups[group], plan.lora, groups_[group]));
      rows_of_group[group] += std::ssize(plan.groups[group].tokens);
    }
  }

  StepResult Collect() override {
    Flight flight = std::move(flights_.front());
    flights_.pop_front();
    for (const auto& [slot, id] : flight.adapters) EXPECT_TRUE(adapters_.Claimed(slot) && adapters_.InSlot(slot) == id);
    return std::move(flight.result);
  }

  StatusOr<std::vector<std::string>> Call(const std::string& command, const std::string& argument) override {
    commands.push_back(command + " " + argument);
    if (command == "sleep") LoseCache();
    return std::vector<std::string>(1);
  }

 private:
  struct Cell {
    uint64_t context = 0;
    uint64_t weights = 0;  // 0 if it saw the work of other weights.
    int32_t token = 0;
  };
  struct Slot {
    std::map<int, int32_t> pages;
    std::set<int32_t> seen;
    int32_t last_token = 0;
  };
  struct Group {
    std::vector<Cell> cells;
    std::vector<Slot> slots;
  };
  struct Flight {
    StepResult result;
    std::map<int, uint64_t> adapters;
  };

  void CheckShape(const GroupPlan& plan) const {
    EXPECT_LE(std::ssize(plan.tokens), limits_.max_num_batched_tokens);
    EXPECT_TRUE(std::ranges::is_partitioned(plan.sequences, [](const SequenceStep& step) { return step.rows == 1; }));
    std::set<int> slots;
    for (const SequenceStep& step : plan.sequences) {
      EXPECT_TRUE(slots.insert(step.slot).second && step.rows > 0 && step.position + step.rows < limits_.max_model_len);
    }
    std::set<std::pair<int, int>> places;
    for (const PageUpdate& update : plan.pages) EXPECT_TRUE(places.emplace(update.slot, update.index).second);
  }

  GroupResult Run(const GroupPlan& plan, LoraStages stages, Group& group) {
    std::set<int> seated;
    for (const PageUpdate& update : plan.pages) {
      group.slots.at(update.slot).pages[update.index] = update.page;
      if (update.index == 0) seated.insert(update.slot);
    }
    for (const SeenTokens& seen : plan.seen) group.slots[seen.slot].seen = {seen.tokens.begin(), seen.tokens.end()};
    GroupResult result;
    auto token = plan.tokens.begin();
    for (const SequenceStep& step : plan.sequences) {
      Slot& slot = group.slots.at(step.slot);
      const auto cell = [&](int position) -> Cell& {
        return group.cells.at(slot.pages.at(position / kPageSize) * kPageSize + position % kPageSize);
      };
      const uint64_t weights = WeightsFor(step, stages);
      uint64_t context = 0;
      bool pure = true;
      for (int position = 0; position < step.position; ++position) {
        context = Extend(context, cell(position).token);
        pure &= cell(position).weights == weights;
        EXPECT_EQ(cell(position).context, context) << "a page was overwritten, or belongs to another prefix";
      }
      EXPECT_TRUE(pure || (mixed_allowed && !seated.contains(step.slot))) << "a page holds other weights' work";
      for (int row = 0; row < step.rows; ++row, ++token) {
        const int32_t input = *token == kLastSampled ? slot.last_token : *token;
        context = Extend(context, input);
        cell(step.position + row) = {context, pure ? weights : 0, input};
        AddRow(plan, context, row < step.scored_rows, result);
      }
      if (step.sample) Sample(step, cell(step.position + step.rows - 1), weights, slot, result);
    }
    EXPECT_TRUE(token == plan.tokens.end() && result.scores.size() == plan.targets.size());
    return result;
  }

  uint64_t WeightsFor(const SequenceStep& step, LoraStages stages) {
    if (step.adapter_slot < 0) return WeightsOf({base});
    const uint64_t id = flights_.back().adapters[step.adapter_slot] = adapters_.InSlot(step.adapter_slot);
    EXPECT_GE(stages, id % 2 == 0 ? LoraStages::kAttention : LoraStages::kAll);
    return WeightsOf({base, static_cast<int64_t>(id)});
  }

  void AddRow(const GroupPlan& plan, uint64_t context, bool scored, GroupResult& result) const {
    for (int column = 0; plan.return_routes && column < limits_.moe_layers * limits_.top_k; ++column) {
      result.routes.push_back(Route(context, column));
    }
    if (!scored) return;
    result.scores.push_back(Score(context, plan.targets.at(result.scores.size())));
    for (int place = 0; place < plan.top_logprobs; ++place) {
      result.top_tokens.push_back(Route(context, place));
      result.top_logprobs.push_back(Score(context, place));
    }
  }

  void Sample(const SequenceStep& step, const Cell& last, uint64_t weights, Slot& slot, GroupResult& result) const {
    const bool penalised = step.sampling.repetition_penalty != 1;
    slot.last_token =
        Draw(last.context, weights, step.sampling.seed, penalised ? slot.seen.size() : 0, limits_.vocab_size);
    if (last.token == poison) slot.last_token = kNoToken;
    if (penalised) slot.seen.insert(slot.last_token);
    result.tokens.push_back(slot.last_token);
    result.logprobs.push_back(Score(last.context ^ weights, slot.last_token));
  }

  EngineLimits limits_;
  const Adapters& adapters_;
  std::vector<Group> groups_;
  std::deque<Flight> flights_;
};

}  // namespace moiety::fake
