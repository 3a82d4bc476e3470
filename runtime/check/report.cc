#include "runtime/check/report.h"

#include <absl/strings/str_format.h>

#include <set>

#include "core/log_capture.h"

namespace moiety {
namespace {

std::string TimeText(double seconds) {
  return seconds < 1e-3 ? absl::StrFormat("%.1f us", seconds * 1e6) : absl::StrFormat("%.1f ms", seconds * 1e3);
}

std::string TableLine(const std::string& what, const std::string& time, const std::string& rate,
                      const std::string& outcome, const std::string& path) {
  return absl::StrFormat("%-48s %10s %11s  %-6s  %s", what, time, rate, outcome, path);
}

}  // namespace

std::string RateText(double bytes_per_second) {
  return bytes_per_second < 1e9 ? absl::StrFormat("%.1f MB/s", bytes_per_second / 1e6)
                                : absl::StrFormat("%.1f GB/s", bytes_per_second / 1e9);
}

void CheckReport::Line(const std::string& text) {
  if (world_.rank() == 0) out_ << text << '\n' << std::flush;
}

void CheckReport::StartTable() { Line("\n" + TableLine("Check", "Latency", "Bandwidth", "Data", "Path")); }

void CheckReport::Add(const CheckRow& row, const Status& outcome) {
  const Status agreed = world_.Agree(outcome);
  if (!agreed.ok()) faults_.push_back(absl::StrCat(row.what, ": ", agreed.message()));
  Print(row, agreed.ok() ? "ok" : "FAILED");
}

void CheckReport::Print(const CheckRow& row, const char* outcome) {
  Line(TableLine(row.what, row.seconds > 0 ? TimeText(row.seconds) : "",
                 row.bytes_per_second > 0 ? RateText(row.bytes_per_second) : "", outcome, row.path));
}

Status CheckReport::Finish() {
  Line("");
  for (const std::string& fault : faults_) Line("FAULT: " + fault);
  std::set<std::string> warnings;
  for (const std::string& warning : TakeWarnings()) {
    if (warnings.insert(warning).second) Line("WARNING: " + warning);
  }
  std::string verdict;
  if (!warnings.empty()) verdict = "all data arrived intact, but see the warnings above";
  if (!faults_.empty()) verdict = "the check failed; see the faults above";
  world_.Broadcast(verdict);
  if (!verdict.empty()) return absl::FailedPreconditionError(verdict);
  Line("All data arrived intact, and nothing looks misconfigured.");
  return OkStatus();
}

}  // namespace moiety
