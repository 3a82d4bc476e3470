// The one record of whether the base weights on the ranks can be trusted. It lives on rank 0's step thread.
#pragma once

#include <cstdint>

#include "core/status.h"
#include "runtime/engine/sleep_commands.h"

namespace moiety {

// What a push of base weights contains.
struct BaseCoverage {
  bool partial = false;     // It may leave tensors out, which keep their values.
  bool has_deltas = false;  // Some tensors come as changes to the live values.
  bool draft_head = false;  // It includes the draft head, which a whole push may leave out.
};

// Transitions:
//   any state     BeginOverwrite  ->  kOverwriting
//   kOverwriting  Commit          ->  kWhole
//   kOverwriting  FailOverwrite   ->  kHalfWritten
//   any other     Sleep, level 2  ->  kDiscarded
class WeightsState {
 public:
  enum class Condition : uint8_t { kWhole, kOverwriting, kHalfWritten, kDiscarded };

  explicit WeightsState(bool dummy = false) : dummy_(dummy) {}

  Condition condition() const { return condition_; }
  bool whole() const { return condition_ == Condition::kWhole; }
  // The weights have no device memory, so nothing may touch them.
  bool asleep() const { return asleep_; }
  // Steps may run.
  bool usable() const { return whole() && !asleep_; }
  // The engine started with random weights, and no whole push has replaced them.
  bool dummy() const { return dummy_; }

  // Why new requests are refused. While whole weights are being overwritten this is OK, and requests queue.
  const Status& refusal() const { return refusal_; }
  // Why the weights cannot be read, as for a checksum.
  Status CheckReadable() const;
  // Why a push with these contents would not leave the weights whole.
  Status CheckPush(BaseCoverage push) const;

  // Live weights are about to change. A push in place repeats this when a later batch brings the draft head.
  void BeginOverwrite(BaseCoverage push);
  void Commit(BaseCoverage push);
  void FailOverwrite(const Status& cause);
  void Sleep(SleepLevel level);
  void Wake() { asleep_ = false; }

 private:
  Condition condition_ = Condition::kWhole;
  bool asleep_ = false;
  bool dummy_;
  bool draft_head_written_ = false;  // By a push that has not committed.
  Status refusal_;
};

}  // namespace moiety
