#include "core/log.h"

#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include <mutex>
#include <optional>
#include <utility>

#include "core/log_capture.h"

namespace moiety {
namespace {

spdlog::logger& Logger() {
  static spdlog::logger* const logger = [] {
    auto* made = new spdlog::logger("moiety", std::make_shared<spdlog::sinks::stderr_color_sink_mt>());
    made->set_pattern("%T moiety %^%l%$: %v");
    return made;
  }();
  return *logger;
}

std::mutex capture_mutex;
std::optional<std::vector<std::string>> captured;

void Capture(const std::string& warning) {
  const std::lock_guard lock(capture_mutex);
  if (captured) captured->push_back(warning);
}

}  // namespace

void CaptureWarnings() {
  const std::lock_guard lock(capture_mutex);
  captured.emplace();
}

std::vector<std::string> TakeWarnings() {
  const std::lock_guard lock(capture_mutex);
  return captured ? std::exchange(*captured, {}) : std::vector<std::string>();
}

void SetLogRank(int rank) { Logger().set_level(rank == 0 ? spdlog::level::info : spdlog::level::err); }

void LogLine(LogLevel level, const std::string& line) {
  if (level == LogLevel::kWarning) Capture(line);
  constexpr spdlog::level::level_enum kLevels[] = {spdlog::level::info, spdlog::level::warn, spdlog::level::err};
  Logger().log(kLevels[static_cast<int>(level)], spdlog::string_view_t(line));
}

}  // namespace moiety
