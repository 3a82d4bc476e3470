// Logging to standard error. The logging library stays out of headers, since it is slow to compile.
#pragma once

#include <absl/strings/str_cat.h>

#include <string>

namespace moiety {

enum class LogLevel { kInfo, kWarning, kError };

// Tells the logger which rank this process is. All ranks would log much the same lines, so only rank 0 logs information
// and warnings; every rank logs errors.
void SetLogRank(int rank);
void LogLine(LogLevel level, const std::string& line);

template <typename... Parts>
void LogInfo(const Parts&... parts) {
  LogLine(LogLevel::kInfo, absl::StrCat(parts...));
}

template <typename... Parts>
void LogWarning(const Parts&... parts) {
  LogLine(LogLevel::kWarning, absl::StrCat(parts...));
}

template <typename... Parts>
void LogError(const Parts&... parts) {
  LogLine(LogLevel::kError, absl::StrCat(parts...));
}

}  // namespace moiety
