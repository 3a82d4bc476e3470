#include "runtime/sync/error_reason.h"

#include <gtest/gtest.h>

#include <set>

#include "moiety/v1/weights.pb.h"

namespace moiety {
namespace {

TEST(ErrorReason, TheEngineUsesExactlyTheNamesOfTheProtocol) {
  const std::set<std::string> used = {
      reason::kPushNotOpen, reason::kPushAborted,       reason::kPushSuperseded,         reason::kPushExpired,
      reason::kSenderGone,  reason::kTensorListUnknown, reason::kDeviceMemoryUnreachable};
  std::set<std::string> declared;
  for (int value = 1; value <= v1::ErrorReason_MAX; ++value) declared.insert(v1::ErrorReason_Name(value));
  EXPECT_EQ(used, declared);
}

TEST(ErrorReason, RidesOnAFailureOnly) {
  EXPECT_EQ(ReasonOf(WithReason(Invalid("no"), reason::kPushExpired)), "PUSH_EXPIRED");
  EXPECT_EQ(ReasonOf(WithReason(OkStatus(), reason::kPushExpired)), "");
  EXPECT_EQ(ReasonOf(Invalid("no")), "");
}

}  // namespace
}  // namespace moiety
