#include "runtime/engine/draft_costs.h"

#include <algorithm>
#include <cstdlib>

namespace moiety {
namespace {

constexpr double kLeastProbability = 0.1;
constexpr double kLeastGain = 0.02;
// The price of a row before any measurement, and the weight of that prior, in extra rows for each sequence. The price
// is low, since only trying drafts can correct it.
constexpr double kAssumedPrice = 0.1;
constexpr double kAssumedPriceWeight = 0.25;

constexpr double kNewShare = 1.0 / 16;  // Of a moving average.
// While drafts do not pay, each step forgets this share of the measured costs, so that they are tried again in the end.
constexpr double kForgottenShare = 1.0 / 512;
// A step is compared with a plain one that is at most this many steps older, and has nearly as many sequences.
constexpr int kOldestPlainStep = 32;
constexpr int kSequencesPerDifference = 16;

}  // namespace

void DraftCosts::Expect(int sequences, int drafts, double accepted) {
  const double speedup = sequences == 0 ? 1 : (sequences + accepted) / (sequences + price() * drafts);
  speedup_ += kNewShare * (speedup - speedup_);
}

void DraftCosts::Measure(const Measurement& step) {
  plain_age_ = std::min(plain_age_, kOldestPlainStep) + 1;
  needs_plain_step_ = step.drafts > 0 && !step.has_prefill && plain_age_ >= kOldestPlainStep;
  if (step.drafts == 0) {
    const double kept = pays() ? 1 : 1 - kForgottenShare;
    for (double* cost : {&idle_share_, &extra_time_, &extra_rows_}) *cost *= kept;
    if (step.has_prefill) return;
    plain_ = step;
    plain_age_ = 0;
    return;
  }

  if (step.device_seconds <= 0) return;
  // The bounds keep a pause or a commit from counting for much.
  const double idle_share = std::clamp(step.seconds_since_previous / step.device_seconds - 1, 0.0, 1.0);
  idle_share_ += kNewShare * (idle_share - idle_share_);
  if (step.has_prefill || plain_age_ > kOldestPlainStep ||
      std::abs(step.sequences - plain_.sequences) * kSequencesPerDifference > plain_.sequences) {
    return;
  }
  const double rows = static_cast<double>(step.drafts) / step.sequences;
  const double time = std::clamp(step.device_seconds / plain_.device_seconds - 1, 0.0, 1 + rows);
  extra_rows_ = extra_rows_ * (1 - kNewShare) + rows;
  extra_time_ = extra_time_ * (1 - kNewShare) + time;
}

double DraftCosts::price() const {
  return (extra_time_ + kAssumedPrice * kAssumedPriceWeight) / (extra_rows_ + kAssumedPriceWeight);
}

bool DraftCosts::pays() const { return speedup_ > 1 + idle_share_ + kLeastGain; }

// A draft raises throughput if its expected tokens per second of its row's time exceed those of the whole step.
double DraftCosts::threshold() const { return std::max(price() * speedup_, kLeastProbability); }

}  // namespace moiety
