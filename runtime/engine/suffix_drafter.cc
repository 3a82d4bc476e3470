#include "runtime/engine/suffix_drafter.h"

#include <absl/hash/hash.h>

#include <algorithm>
#include <tuple>

#include "kernels/attention_args.h"
#include "kernels/noise.h"

namespace moiety {
namespace {

constexpr float kMostTries = 1024;  // A record's counts are then halved, so that recent guesses weigh more.

}  // namespace

SuffixDrafter::SuffixDrafter(const EngineLimits& limits)
    : most_drafts_(limits.draft_tokens),
      min_probability_(limits.min_draft_probability),
      table_(int64_t{limits.pages} * kPageSize * limits.groups, limits.vocab_size) {}

void SuffixDrafter::Join(Job& job) {
  const Request& request = job.request;
  // The first token comes from the prefill and the last is never computed, so two tokens leave no room for a draft.
  if (request.max_tokens && *request.max_tokens <= 2) return;
  job.sibling_key = absl::HashOf(request.prompt_token_ids, request.adapter, request.cache_salt);
  Siblings& siblings = siblings_[job.sibling_key];
  if (siblings.jobs++ == 0) {
    siblings.text = MixBits(++texts_);
    table_.Add(siblings.text, request.prompt_token_ids, 1);
  }
  job.suffix_text = siblings.text;
}

void SuffixDrafter::Leave(const Job& job) {
  if (job.suffix_text == 0) return;
  const auto found = siblings_.find(job.sibling_key);
  if (--found->second.jobs == 0) siblings_.erase(found);
}

void SuffixDrafter::Learn(Sequence& sequence, int count) {
  if (sequence.job->suffix_text == 0) return;
  const int first = sequence.length() - count;
  for (int i = 0; i < std::min<int64_t>(count, std::ssize(sequence.guesses)); ++i) {
    Record& record = records_[sequence.guesses[i].kind];
    if (record.tried >= kMostTries) record = {record.right / 2, record.tried / 2};
    ++record.tried;
    if (sequence.guesses[i].token != sequence.tokens[first + i]) break;
    ++record.right;
  }
  sequence.guesses.clear();
  table_.Add(sequence.job->suffix_text, sequence.tokens, first);
}

void SuffixDrafter::BeginStep(bool steps_in_flight) {
  may_draft_ = !steps_in_flight && (min_probability_ || (costs_.pays() && !costs_.needs_plain_step()));
  drafted_ = false;
  step_ = {};
}

void SuffixDrafter::GuessAhead(Sequence& sequence, int owner, std::vector<Candidate>& candidates) {
  const double threshold = min_probability_.value_or(costs_.threshold());
  const int most = std::min(most_drafts_, sequence.max_length - 1 - sequence.length());
  context_.assign(sequence.tokens.end() - std::min(sequence.length(), SuffixTable::kLengths.back()),
                  sequence.tokens.end());
  sequence.guesses.clear();
  float probability = 1;
  for (int depth = 0; depth < most; ++depth) {
    const SuffixTable::Match match = table_.Find(sequence.job->suffix_text, context_);
    sequence.guesses.push_back(match);
    probability *= records_[match.kind].right / records_[match.kind].tried;
    if (probability < threshold) return;
    candidates.push_back({probability, depth, owner});
    context_.push_back(match.token);
  }
}

std::vector<int> SuffixDrafter::Choose(std::span<Sequence* const> sequences, int rows) {
  std::vector<Candidate> candidates;
  for (int owner = 0; owner < std::ssize(sequences); ++owner) GuessAhead(*sequences[owner], owner, candidates);
  if (std::ssize(candidates) > rows) {
    // Ties go to the lower depth, so a guess is never chosen without the earlier guesses of its sequence.
    std::ranges::nth_element(candidates, candidates.begin() + rows, {}, [](const Candidate& candidate) {
      return std::tuple(-candidate.probability, candidate.depth, candidate.owner);
    });
    candidates.resize(rows);
  }
  step_.sequences += static_cast<int>(sequences.size());
  step_.drafts += static_cast<int>(candidates.size());
  std::vector<int> counts(sequences.size());
  for (const Candidate& candidate : candidates) {
    step_.accepted += candidate.probability;
    if (may_draft_) ++counts[candidate.owner];
  }
  return counts;
}

void SuffixDrafter::EndStep() {
  drafted_ = may_draft_ && step_.drafts > 0;
  costs_.Expect(step_.sequences, step_.drafts, step_.accepted);
}

void SuffixDrafter::Measure(const StepPlan& plan, double device_seconds) {
  const auto now = std::chrono::steady_clock::now();
  DraftCosts::Measurement measured = {
      .device_seconds = device_seconds,
      .seconds_since_previous = std::chrono::duration<double>(now - std::exchange(last_measured_, now)).count()};
  for (const GroupPlan& group : plan.groups) {
    for (const SequenceStep& step : group.sequences) {
      ++measured.sequences;
      measured.drafts += step.verifies ? step.rows - 1 : 0;
      measured.has_prefill |= !step.verifies && step.rows > 1;
    }
  }
  costs_.Measure(measured);
}

}  // namespace moiety
