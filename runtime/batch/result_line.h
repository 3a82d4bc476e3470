// Writes the lines of a batch job's output, and reads back what --resume needs from them.
#pragma once

#include <optional>
#include <string>

#include "core/json.h"
#include "core/status.h"
#include "runtime/engine/request.h"
#include "runtime/options/options.h"

namespace moiety {

// What a result line takes from its request.
struct ResultLabels {
  std::string id;  // As JSON text.
  std::string request_hash;
  std::optional<int> prompt_logprobs;  // The request's field.
  Json computed_by;                    // From Provenance::Of.
  int logprobs = 0;                    // The request's field.
};

// The line, with its newline, for a whole sample or for a request's error.
std::string FormatResultLine(const ResultLabels& labels, const Output& output, const EngineLimits& limits);

struct ParsedResult {
  std::string id;            // As JSON text.
  std::optional<int> index;  // Empty for an error, whose line has neither of the fields below.
  std::string request_hash;
  Json computed_by;  // Null in the results of Moiety 0.1.0.
};

StatusOr<ParsedResult> ParseResultLine(const std::string& line);

}  // namespace moiety
