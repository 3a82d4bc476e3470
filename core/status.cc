#include "core/status.h"

#include <cerrno>
#include <cstdio>
#include <cstdlib>

namespace moiety {

Status WithContext(const Status& status, const std::string& context) {
  return status.ok() ? status : Status(status.code(), absl::StrCat(context, ": ", status.message()));
}

Status ErrnoError(const std::string& what) { return absl::ErrnoToStatus(errno, what); }

void CheckFailed(const char* file, int line, const char* condition, const std::string& detail) {
  std::fprintf(stderr, "moiety: internal error at %s:%d: %s %s\n", file, line, condition, detail.c_str());
  std::abort();
}

}  // namespace moiety
