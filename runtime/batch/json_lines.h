// Requests and results as lines of JSON. An id is kept as its JSON text, so that 7 and "7" stay apart.
#pragma once

#include <optional>
#include <string>

#include "core/status.h"
#include "runtime/batch/line_reader.h"
#include "runtime/engine/request.h"
#include "runtime/options/options.h"

namespace moiety {

struct RequestLine {
  std::string id;  // The line's number, if it has no valid id.
  StatusOr<Request> request;
  std::string hash;  // Of its fields but the id, however they are spelt.
};

RequestLine ParseRequestLine(const Line& line);

// With the newline. For a whole sample, or an error. `top_logprobs` is the request's prompt_logprobs.
std::string FormatResultLine(const std::string& id, const std::string& hash, const Output& output,
                             std::optional<int> top_logprobs, const EngineLimits& limits);

struct ResultKey {
  std::string id;
  std::optional<int> index;  // Empty for an error.
  std::string hash;          // Of its request; empty if the line has none.
};

StatusOr<ResultKey> ParseResultKey(const std::string& line);

}  // namespace moiety
