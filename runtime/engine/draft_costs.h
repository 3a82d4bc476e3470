// Decides when suffix drafts pay, from the times of recent steps.
//
// Drafts cost time in two ways. Each takes a row, whose *price* is its time as a share of an ordinary decode row's:
// near 0 when a step reads every expert anyway, and near 1 when the step is bound by arithmetic. And the scheduler must
// know a sequence's latest tokens to guess the next, so it cannot run a step ahead, and the device idles between steps.
#pragma once

namespace moiety {

class DraftCosts {
 public:
  // A step that has finished.
  struct Measurement {
    int sequences = 0;
    int drafts = 0;
    bool has_prefill = false;
    double device_seconds = 0;
    double seconds_since_previous = 0;  // From the end of the step before, by the host's clock.
  };

  // Notes what the drafts of a step being planned would yield, whether or not it gets them: `drafts` more rows for
  // `sequences` decoding sequences, of which `accepted` are expected to be right.
  void Expect(int sequences, int drafts, double accepted);
  void Measure(const Measurement& step);

  // Whether drafting is expected to give more tokens a second.
  bool pays() const;
  // The probability of acceptance above which a draft is worth its row.
  double threshold() const;
  // Whether the next step should have no drafts, so that later ones can be compared with it.
  bool needs_plain_step() const { return needs_plain_step_; }

 private:
  double price() const;

  double speedup_ = 1;     // Expected, leaving out the idle time. A moving average, as is the next.
  double idle_share_ = 0;  // The device's idle time before a step with drafts, over that step's time.
  // Decaying sums over steps with drafts, of how much longer and how much larger they were than a plain step.
  double extra_time_ = 0;
  double extra_rows_ = 0;
  Measurement plain_;  // The latest step that only decoded, with no drafts.
  int plain_age_ = 0;  // In steps.
  bool needs_plain_step_ = false;
};

}  // namespace moiety
