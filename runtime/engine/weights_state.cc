#include "runtime/engine/weights_state.h"

namespace moiety {
namespace {

Status Asleep() { return absl::FailedPreconditionError("the weights are asleep; wake the tag \"weights\" first"); }

}  // namespace

Status WeightsState::CheckReadable() const {
  if (asleep_) return Asleep();
  if (whole()) return OkStatus();
  if (condition_ == Condition::kOverwriting) {
    return absl::FailedPreconditionError("a push in place is overwriting the weights; wait for its commit");
  }
  return absl::FailedPreconditionError(
      "the engine has no whole set of weights, since they are discarded or half written; push all of them first");
}

Status WeightsState::CheckPush(BaseCoverage push) const {
  if (asleep_) return Asleep();
  if ((push.partial || push.has_deltas) && !refusal_.ok()) {
    return absl::FailedPreconditionError("the engine has no whole set of weights; push all of them first");
  }
  if (draft_head_written_ && !push.draft_head) {
    return absl::FailedPreconditionError(
        "a failed push has half written the draft head; send it with the other weights");
  }
  return OkStatus();
}

void WeightsState::BeginOverwrite(BaseCoverage push) {
  MOIETY_CHECK(!asleep_, "sleeping weights cannot be overwritten");
  condition_ = Condition::kOverwriting;
  draft_head_written_ |= push.draft_head;
}

void WeightsState::Commit(BaseCoverage push) {
  MOIETY_CHECK(condition_ == Condition::kOverwriting && CheckPush(push).ok(), "this push cannot be committed");
  condition_ = Condition::kWhole;
  dummy_ &= push.partial;
  draft_head_written_ = false;
  refusal_ = OkStatus();
}

void WeightsState::FailOverwrite(const Status& cause) {
  MOIETY_CHECK(condition_ == Condition::kOverwriting, "no push is overwriting the weights");
  condition_ = Condition::kHalfWritten;
  refusal_ = absl::FailedPreconditionError(absl::StrCat("the weights are half written, since a push failed (",
                                                        cause.message(), "); push all of them again"));
}

void WeightsState::Sleep(SleepLevel level) {
  MOIETY_CHECK(condition_ != Condition::kOverwriting, "the weights cannot sleep during a push");
  asleep_ = true;
  if (level != SleepLevel::kDiscardWeights) return;
  // The draft head waits on the host, so `draft_head_written_` still holds.
  condition_ = Condition::kDiscarded;
  refusal_ =
      absl::FailedPreconditionError("sleep at level 2 discarded the weights; push all base weights before generating");
}

}  // namespace moiety
