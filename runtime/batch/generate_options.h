// The files of a batch job, and what to do with an output that exists.
#pragma once

#include <string>
#include <string_view>

namespace moiety {

// How every report begins.
inline constexpr std::string_view kReportStart = "{\n  \"accepted_draft_tokens\"";

struct GenerateOptions {
  std::string input;
  std::string output;
  std::string report;
  bool resume = false;
  bool overwrite = false;
};

}  // namespace moiety
