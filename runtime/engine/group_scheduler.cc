#include "runtime/engine/group_scheduler.h"

#include <algorithm>
#include <tuple>

namespace moiety {
namespace {

// How far a plan looks past sequences that wait for an adapter.
constexpr int kMostPassedOver = 1024;

int AdapterSlotOf(const Sequence& sequence) { return sequence.adapter_slot ? sequence.adapter_slot->slot() : -1; }

// Gives a sequence its job's scores if it needs any. Returns the other sample that it must wait for, or null.
const Sequence* JoinScores(Sequence& sequence) {
  Job& job = *sequence.job;
  if (!job.request.prompt_logprobs || sequence.has_token()) return nullptr;
  if (!sequence.scores) {
    if (!job.scores) job.scores = std::make_shared<PromptScores>(PromptScores{.scorer = &sequence});
    sequence.scores = job.scores;
  }
  return sequence.scoring() ? nullptr : sequence.scores->scorer;
}

}  // namespace

GroupScheduler::GroupScheduler(const EngineLimits& limits, bool prefix_caching, SlotBroker& slots,
                               EngineCounters& counters)
    : max_num_seqs_(limits.max_num_seqs),
      max_num_batched_tokens_(limits.max_num_batched_tokens),
      draft_tokens_(limits.draft_tokens),
      adapter_slots_(slots),
      counters_(counters),
      cache_(limits, prefix_caching) {
  for (int slot = max_num_seqs_ - 1; slot >= 0; --slot) free_slots_.push_back(slot);
}

bool GroupScheduler::wants_work() const { return load() - std::min(without_adapter_, kMostPassedOver) < max_num_seqs_; }

bool GroupScheduler::has_started_jobs() const {
  return !running_.empty() ||
         std::any_of(waiting_.begin(), waiting_.end(), [](const Sequence* waiting) { return waiting->job->started; });
}

void GroupScheduler::Add(Job& job) {
  for (Sequence& sequence : job.samples) waiting_.push_back(&sequence);
}

void GroupScheduler::Plan(bool admit, GroupPlan& plan, std::vector<PlannedRows>& rows) {
  picks_.clear();
  budget_ = max_num_batched_tokens_;
  for (Sequence* sequence : running_) cache_.Slide(*sequence);
  if (PickRunning(plan)) PickWaiting(admit, plan);

  const auto place = [](const Pick& pick) {
    return std::tuple(!pick.sequence->drafted, pick.rows > 1, AdapterSlotOf(*pick.sequence));
  };
  const auto before = [&place](const Pick& a, const Pick& b) { return place(a) < place(b); };
  if (!std::is_sorted(picks_.begin(), picks_.end(), before)) std::stable_sort(picks_.begin(), picks_.end(), before);
  plan.sequences.reserve(picks_.size());
  plan.tokens.reserve(max_num_batched_tokens_ - budget_);
  rows.reserve(picks_.size());
  for (const Pick& pick : picks_) {
    Emit(pick, plan);
    rows.push_back({pick.sequence, pick.sequence->run, pick.sequence->adapter_slot});
  }
}

void GroupScheduler::Requeue(Sequence& sequence) {
  Unseat(sequence);
  waiting_.push_front(&sequence);
}

void GroupScheduler::Remove(Sequence& sequence) {
  if (sequence.running()) {
    Unseat(sequence);
  } else {
    waiting_.erase(std::find(waiting_.begin(), waiting_.end(), &sequence));
  }
}

bool GroupScheduler::PickRunning(GroupPlan& plan) {
  const int before = running();
  for (int i = 0; i < running() && budget_ > 0; ++i) {
    Sequence& sequence = *running_[i];
    if (sequence.known() + sequence.pending >= sequence.end) continue;  // Its last token is on its way.
    const int least_rows = sequence.drafted ? draft_tokens_ + 1 : 1;
    if (least_rows > budget_ || !adapter_slots_.Obtain(sequence)) continue;
    while (sequence.running() && cache_.Reach(sequence) < Needed(sequence, least_rows)) {
      Requeue(*running_.back());
      ++counters_.preemptions;
    }
    if (!sequence.running()) break;
    Take(sequence, plan);
  }
  return running() == before;
}

void GroupScheduler::PickWaiting(bool admit, GroupPlan& plan) {
  without_adapter_ = 0;
  int reserved = 0;  // Slots kept for sequences that will start within a few steps.
  for (auto next = waiting_.begin(); next != waiting_.end() && budget_ > 0 && running() + reserved < max_num_seqs_;) {
    Sequence& sequence = **next++;
    const Job& job = *sequence.job;
    if (!admit && !job.started) continue;
    if (sequence.pending > 0) return;
    if (!adapter_slots_.Obtain(sequence)) {
      ++without_adapter_;
      continue;
    }
    const Sequence* scorer = JoinScores(sequence);
    const KvCache::Seating seating =
        scorer != nullptr ? KvCache::Seating::kPrefixComing : cache_.Seat(sequence, Needed(sequence, sequence.known()));
    if (seating == KvCache::Seating::kSeated) {
      next = waiting_.erase(next - 1);
      Start(sequence, plan);
      continue;
    }
    sequence.adapter_slot.reset();
    if (seating == KvCache::Seating::kNoRoom) return;
    if (scorer == nullptr || scorer->running()) ++reserved;
  }
}

void GroupScheduler::Start(Sequence& sequence, GroupPlan& plan) {
  sequence.slot = free_slots_.back();
  free_slots_.pop_back();
  running_.push_back(&sequence);
  if (sequence.sampling.repetition_penalty != 1) plan.seen.push_back({sequence.slot, sequence.tokens});
  if (!std::exchange(sequence.started, true)) {
    sequence.job->started = true;
    sequence.output.cached_tokens = sequence.planned;
    counters_.prompt_tokens += sequence.known();
    counters_.cached_tokens += sequence.planned;
  }
  Take(sequence, plan);
}

int GroupScheduler::Needed(const Sequence& sequence, int rows) const {
  int end = sequence.planned + rows;
  if (end < sequence.known() + sequence.pending) return end;
  // A step in flight may accept all its drafts, and the head computes a position for each new draft but the first.
  end += sequence.pending * draft_tokens_ + std::max(draft_tokens_ - 1, 0);
  return std::min(end, sequence.end - 1);
}

void GroupScheduler::Take(Sequence& sequence, GroupPlan& plan) {
  int rows = draft_tokens_ + 1;
  if (!sequence.drafted) {
    rows = std::min(sequence.known() + sequence.pending - sequence.planned, budget_);
    if (const int64_t reach = cache_.Reach(sequence); reach < Needed(sequence, rows)) {
      rows = static_cast<int>(std::min<int64_t>(rows - 1, reach - sequence.planned));
    }
  }
  cache_.Extend(sequence, Needed(sequence, rows), plan.pages);
  picks_.push_back({&sequence, rows});
  budget_ -= rows;
}

void GroupScheduler::Emit(const Pick& pick, GroupPlan& plan) {
  Sequence& sequence = *pick.sequence;
  const Job& job = *sequence.job;
  const int begin = sequence.planned;
  const int end = begin + pick.rows;
  SequenceStep step = {.slot = sequence.slot,
                       .position = begin,
                       .rows = pick.rows,
                       .adapter_slot = AdapterSlotOf(sequence),
                       .sample = end >= sequence.known() + sequence.pending,
                       .verifies = sequence.drafted,
                       .limit = sequence.end - 1,
                       .sampling = sequence.sampling};
  const auto tokens = sequence.tokens.begin();
  if (!step.sample) step.next_token = tokens[end];
  if (step.verifies || sequence.pending > 0) {
    plan.tokens.insert(plan.tokens.end(), pick.rows, kLastSampled);
  } else {
    plan.tokens.insert(plan.tokens.end(), tokens + begin, tokens + end);
  }
  if (sequence.scoring() && begin < job.prompt_length() - 1) {
    step.scored_rows = std::min(end, job.prompt_length() - 1) - begin;
    plan.targets.insert(plan.targets.end(), tokens + begin + 1, tokens + begin + 1 + step.scored_rows);
    plan.top_logprobs = std::max(plan.top_logprobs, job.request.prompt_logprobs.value_or(0));
  }
  plan.return_routes |= job.request.return_routed_experts;
  plan.sequences.push_back(step);
  sequence.planned = step.verifies ? begin + 1 : end;
  sequence.drafted = step.sample && draft_tokens_ > 0;
  sequence.pending += step.sample ? 1 : 0;
  counters_.prefill_chunks += step.sample ? 0 : 1;
}

void GroupScheduler::Unseat(Sequence& sequence) {
  running_.erase(std::find(running_.begin(), running_.end(), &sequence));
  cache_.Release(sequence);
  sequence.drafted = false;
  free_slots_.push_back(std::exchange(sequence.slot, -1));
  sequence.adapter_slot.reset();
}

}  // namespace moiety
