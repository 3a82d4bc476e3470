// Typed causes that ride on the Status of a failed push, so that clients need not read its message.
#pragma once

#include <absl/strings/cord.h>

#include <string>

#include "core/status.h"

namespace moiety {

// The names of ErrorReason in weights.proto, which describes each.
namespace reason {
inline constexpr const char* kPushNotOpen = "PUSH_NOT_OPEN";
inline constexpr const char* kPushAborted = "PUSH_ABORTED";
inline constexpr const char* kPushSuperseded = "PUSH_SUPERSEDED";
inline constexpr const char* kPushExpired = "PUSH_EXPIRED";
inline constexpr const char* kSenderGone = "SENDER_GONE";
inline constexpr const char* kTensorListUnknown = "TENSOR_LIST_UNKNOWN";
inline constexpr const char* kDeviceMemoryUnreachable = "DEVICE_MEMORY_UNREACHABLE";
}  // namespace reason

// The key of the reason, both among a Status's payloads and in a call's trailing metadata.
inline constexpr const char* kReasonKey = "moiety-reason";

inline Status WithReason(Status status, const char* reason) {
  status.SetPayload(kReasonKey, absl::Cord(reason));
  return status;
}

// Empty if the status has none.
inline std::string ReasonOf(const Status& status) {
  return std::string(status.GetPayload(kReasonKey).value_or(absl::Cord()));
}

}  // namespace moiety
