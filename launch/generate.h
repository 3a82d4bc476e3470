// `moiety generate`: a file of requests in, a file of results out.
#pragma once

#include <string>
#include <string_view>

#include "core/status.h"
#include "parallel/world.h"
#include "runtime/engine/options.h"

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

// Collective. CANCELLED if a signal ended it early.
Status RunGenerate(const GenerateOptions& generate, const EngineOptions& options, World& world);

}  // namespace moiety
