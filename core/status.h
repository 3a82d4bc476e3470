// Status helpers. A status reports what a user, file or peer can cause; MOIETY_CHECK guards our own invariants.
#pragma once

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/strings/str_cat.h>

#include <string>
#include <utility>

namespace moiety {

using absl::OkStatus;
using absl::Status;
using absl::StatusOr;

// An INVALID_ARGUMENT status whose message is the concatenation of `parts`.
template <typename... Parts>
Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// Returns `status` with "`context`: " put before its message. An OK status is returned unchanged.
Status WithContext(const Status& status, const std::string& context);

// A status with the message "`what`: <strerror(errno)>" and the code that matches errno.
Status ErrnoError(const std::string& what);

[[noreturn]] void CheckFailed(const char* file, int line, const char* condition, const std::string& detail);

}  // namespace moiety

#define MOIETY_CHECK(condition, ...)                                                                    \
  do {                                                                                                  \
    if (!(condition)) ::moiety::CheckFailed(__FILE__, __LINE__, #condition, absl::StrCat(__VA_ARGS__)); \
  } while (false)

#define RETURN_IF_ERROR(expression)                                                       \
  do {                                                                                    \
    if (::absl::Status status_here = (expression); !status_here.ok()) return status_here; \
  } while (false)

#define MOIETY_JOIN_TOKENS(a, b) a##b
#define MOIETY_JOIN(a, b) MOIETY_JOIN_TOKENS(a, b)
// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define MOIETY_ASSIGN_OR_RETURN(holder, target, expression) \
  auto holder = (expression);                               \
  if (!holder.ok()) return holder.status();                 \
  target = std::move(holder).value()
// NOLINTEND(bugprone-macro-parentheses)
#define ASSIGN_OR_RETURN(target, expression) MOIETY_ASSIGN_OR_RETURN(MOIETY_JOIN(result_, __LINE__), target, expression)
