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
#include "runtime/engine/pools.h"
#include "runtime/engine/request.h"
#include "runtime/engine/sleep_commands.h"
#include "tests/runtime/engine/fake_states.h"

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

// Stands for what biases, bans and counts do to a draw.
inline uint64_t Adjustment(std::span<const TokenBias> biases, const std::map<int32_t, int32_t>& counts) {
  uint64_t hash = 0;
  for (const TokenBias& entry : biases) hash = RandomBits(hash, entry.token) + (std::isinf(entry.bias) ? 1 : 0);
  for (const auto& [token, count] : counts) hash = RandomBits(hash + count, token);
  return hash;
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
  Model(const EngineLimits& limits, const Adapters& adapters)
      : limits_(limits), pools_(PoolsOf(limits)), adapters_(adapters) {
    LoseCache();
  }

  int64_t base = 0;
  int32_t poison = kNoToken - 1;  // A token after which the logits are NaN.
  bool mixed_allowed = false;     // Whether a running sequence may read what other weights computed.
  bool weights_show = true;       // In routes and prompt scores.
  std::vector<std::string> commands;
  std::vector<int64_t> rows_of_group;

  void LoseCache() {
    Group empty = {
        .slots = std::vector<Slot>(limits_.max_num_seqs, {.pages = std::vector<std::vector<int32_t>>(pools_.size())})};
    for (const PoolShape& pool : pools_) empty.cells.emplace_back(pool.pages * pool.page_tokens);
    groups_.assign(limits_.groups, empty);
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

  EncodedReplies CallEncoded(const char* name, std::string /*request*/) override {
    commands.emplace_back(name);
    if (commands.back() == kSleep.name) LoseCache();
    return std::vector<std::string>(1);
  }

  void StartEncoded(const char* /*name*/, std::string /*request*/, Completion done) override {
    done(std::vector<std::string>(1));
  }

 private:
  struct Cell {
    uint64_t context = 0;
    uint64_t weights = 0;  // 0 if it saw the work of other weights.
    int32_t token = 0;
    int32_t next = kNoToken;  // The token that the draft head saw here.
  };
  struct Slot {
    std::vector<std::vector<int32_t>> pages;  // [pool][index]
    std::set<int32_t> seen;
    std::vector<TokenBias> biases;
    std::map<int32_t, int32_t> counts;
    int32_t last_token = 0;
    int position = 0;  // Of that token.
    int good_drafts = 0;
    uint64_t seed = 0;  // Has taken in the last token.
  };
  struct Group {
    std::vector<std::vector<Cell>> cells;  // [pool][page * page_tokens + token]
    std::vector<Slot> slots;
    States states;
  };
  struct Flight {
    StepResult result;
    std::map<int, uint64_t> adapters;
  };

  bool HeadDrafted(const SequenceStep& step) const { return step.verifies && !limits_.suffix_drafts; }

  void CheckShape(const GroupPlan& plan) const {
    EXPECT_LE(std::ssize(plan.tokens), limits_.max_num_batched_tokens);
    const auto kind = [this](const SequenceStep& step) {
      return std::pair(!HeadDrafted(step), step.rows > 1 && !step.verifies);
    };
    EXPECT_TRUE(std::ranges::is_sorted(plan.sequences, {}, kind));
    std::set<int> slots;
    int sample_rows = 0;
    for (const SequenceStep& step : plan.sequences) {
      EXPECT_TRUE(slots.insert(step.sequence_index).second && step.rows > 0 && step.limit < limits_.max_model_len);
      EXPECT_TRUE(HeadDrafted(step) ? step.rows == limits_.draft_tokens + 1 : step.position + step.rows <= step.limit);
      EXPECT_TRUE(!step.verifies || step.rows <= limits_.draft_tokens + 1);
      sample_rows += step.verifies ? step.rows : 1;
    }
    EXPECT_LE(sample_rows, limits_.most_decode_rows());
    std::set<std::tuple<int, int, int>> places;
    for (const PageUpdate& update : plan.pages)
      EXPECT_TRUE(places.emplace(update.pool, update.sequence_index, update.index).second);
    int64_t most_updates = 0;
    for (const PoolShape& pool : pools_) most_updates += PagesInStep(pool, limits_, limits_.max_num_seqs);
    EXPECT_LE(std::ssize(plan.pages), most_updates);
  }

  Cell& CellOf(Group& group, const SequenceStep& step, size_t pool, int position) const {
    const int tokens = pools_[pool].page_tokens;
    return group.cells[pool].at(group.slots.at(step.sequence_index).pages[pool].at(position / tokens) * tokens +
                                position % tokens);
  }

  void Write(Group& group, const SequenceStep& step, int position, const Cell& cell) const {
    for (size_t pool = 0; pool < pools_.size(); ++pool) {
      if (!pools_[pool].recurrent) CellOf(group, step, pool, position) = cell;
    }
  }

  // Follows the rows from `first` that RunRows has just written to the first pool.
  void RunStates(Group& group, const SequenceStep& step, int first, const Cell& before) const {
    if (!pools_.back().recurrent) return;
    std::vector<States::State> after;
    for (int position = first; position < std::min(first + step.rows, step.limit); ++position) {
      const Cell& cell = CellOf(group, step, 0, position);
      after.push_back({cell.context, cell.weights});
    }
    group.states.Run(group.slots[step.sequence_index].pages.back(), pools_.back().page_tokens, first, !step.verifies,
                     {before.context, before.weights}, after);
  }

  // Checks what a row at `end` reads in every pool. Returns the context, and 0 for the weights if they were mixed.
  Cell Read(Group& group, const SequenceStep& step, int end, uint64_t weights) const {
    Cell so_far = {.weights = weights};
    bool intact = true;
    for (int position = 0; position < end; ++position) {
      const int32_t token = CellOf(group, step, 0, position).token;
      so_far.context = Extend(so_far.context, token);
      intact &= limits_.head_drafts() == 0 || position == 0 || so_far.next == token;
      so_far.next = CellOf(group, step, 0, position).next;
      for (size_t pool = 0; pool < pools_.size(); ++pool) {
        if (pools_[pool].recurrent || (pools_[pool].window > 0 && position <= end - pools_[pool].window)) continue;
        const Cell& cell = CellOf(group, step, pool, position);
        intact &= cell.context == so_far.context && cell.next == so_far.next;
        if (cell.weights != weights) so_far.weights = 0;
      }
    }
    EXPECT_TRUE(intact) << "a page was overwritten, or belongs to another prefix";
    return so_far;
  }

  GroupResult Run(const GroupPlan& plan, LoraStages stages, Group& group) {
    std::set<int> admitted;
    group.states.BeginStep();
    for (const PageUpdate& update : plan.pages) {
      std::vector<int32_t>& table = group.slots.at(update.sequence_index).pages.at(update.pool);
      table.resize(CeilDiv(limits_.max_model_len, pools_[update.pool].page_tokens));
      table.at(update.index) = update.page;
      if (update.pool == 0 && update.index == 0) admitted.insert(update.sequence_index);
    }
    for (const SeenTokens& seen : plan.seen)
      group.slots[seen.sequence_index].seen = {seen.tokens.begin(), seen.tokens.end()};
    for (const LogitAdjustments& sent : plan.adjustments) {
      Slot& slot = group.slots.at(sent.sequence_index);
      slot.biases = sent.biases;
      if (sent.counted) slot.counts.clear();
      for (size_t i = 0; i < sent.counts.size(); i += 2) slot.counts[sent.counts[i]] = sent.counts.at(i + 1);
    }
    GroupResult result;
    std::span<const int32_t> tokens = plan.tokens;
    for (const SequenceStep& step : plan.sequences) {
      const uint64_t weights = WeightsFor(step, stages);
      const int first = HeadDrafted(step) ? group.slots.at(step.sequence_index).position : step.position;
      const Cell before = Read(group, step, std::min(first, step.limit), weights);
      EXPECT_TRUE(before.weights != 0 || (mixed_allowed && !admitted.contains(step.sequence_index)))
          << "other weights' work";
      RunRows(plan, step, tokens.first(step.rows), before, weights, group, result);
      RunStates(group, step, first, before);
      tokens = tokens.subspan(step.rows);
    }
    // A device writes all rows before any reads, so no sequence may have spoilt another's.
    for (const SequenceStep& step : plan.sequences) {
      if (!HeadDrafted(step)) Read(group, step, step.position, 0);
    }
    EXPECT_TRUE(tokens.empty() && result.scores.size() == plan.targets.size());
    return result;
  }

  // `cell` is what Read gave.
  void RunRows(const GroupPlan& plan, const SequenceStep& step, std::span<const int32_t> tokens, Cell cell,
               uint64_t weights, Group& group, GroupResult& result) {
    Slot& slot = group.slots.at(step.sequence_index);
    const bool drafting = limits_.head_drafts() > 0;
    const int first = HeadDrafted(step) ? slot.position : step.position;
    EXPECT_GE(first, step.position);
    if (!HeadDrafted(step)) slot.seed = step.sampling.seed;
    if (!step.verifies && tokens[0] == kLastSampled) slot.seed = SeedAfter(slot.seed, first, slot.last_token);
    const size_t sampled_before = result.tokens.size();
    bool accepted = true;
    for (int row = 0; row < step.rows; ++row) {
      const bool right = drafting ? row <= slot.good_drafts : row == 0 || tokens[row] == slot.last_token;
      accepted &= first + row < step.limit && (!step.verifies || right);
      if (!accepted) {
        if (first + row < step.limit) Write(group, step, first + row, {});
        AddRow(plan, 0, weights, false, result);
        continue;
      }
      cell.token = tokens[row] == kLastSampled ? slot.last_token : tokens[row];
      EXPECT_TRUE(!drafting || first + row == 0 || cell.next == cell.token) << "the head saw another token";
      cell.context = Extend(cell.context, cell.token);
      AddRow(plan, cell.context, weights, row < step.scored_rows, result);
      const bool last = row + 1 == step.rows;
      const bool samples = step.verifies || (last && step.sample);
      if (samples) {
        slot.position = first + row + 1;
        Sample(step, cell, weights, slot, result);
        slot.seed = SeedAfter(slot.seed, slot.position, slot.last_token);
        accepted = slot.last_token != kNoToken;
      }
      if (drafting) cell.next = samples ? slot.last_token : last ? step.next_token : tokens[row + 1];
      Write(group, step, first + row, cell);
    }
    if (!step.sample) return;
    result.counts.push_back(static_cast<int32_t>(result.tokens.size() - sampled_before));
    if (!drafting) return;
    slot.good_drafts = static_cast<int>(RandomBits(1, draws_++) % (limits_.draft_tokens + 2));
    const int end = std::min(slot.position + limits_.draft_tokens - 1, step.limit);
    for (int position = slot.position; position < end; ++position) Write(group, step, position, {});
  }

  uint64_t WeightsFor(const SequenceStep& step, LoraStages stages) {
    if (step.adapter_slot < 0) return WeightsOf({base});
    const uint64_t id = flights_.back().adapters[step.adapter_slot] = adapters_.InSlot(step.adapter_slot);
    EXPECT_GE(stages, id % 2 == 0 ? LoraStages::kAttention : LoraStages::kAll);
    return WeightsOf({base, static_cast<int64_t>(id)});
  }

  void AddRow(const GroupPlan& plan, uint64_t context, uint64_t weights, bool scored, GroupResult& result) const {
    if (weights_show) context ^= weights;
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
    const bool counted = step.sampling.needs_counts();
    const uint64_t adjustment = Adjustment(std::span(slot.biases).first(step.sampling.BiasesAt(slot.position)),
                                           counted ? slot.counts : std::map<int32_t, int32_t>());
    slot.last_token =
        Draw(last.context, weights, slot.seed + adjustment, penalised ? slot.seen.size() : 0, limits_.vocab_size);
    if (last.token == poison) slot.last_token = kNoToken;
    if (penalised) slot.seen.insert(slot.last_token);
    if (counted) ++slot.counts[slot.last_token];
    for (int place = 0; place < step.sampling.alternatives; ++place) {
      result.alternative_tokens.push_back(Route(last.context, place));
      result.alternative_logprobs.push_back(Score(last.context ^ weights, place));
    }
    result.tokens.push_back(slot.last_token);
    result.logprobs.push_back(Score(last.context ^ weights, slot.last_token));
  }

  EngineLimits limits_;
  std::vector<PoolShape> pools_;
  uint64_t draws_ = 0;
  const Adapters& adapters_;
  std::vector<Group> groups_;
  std::deque<Flight> flights_;
};

}  // namespace moiety::fake
