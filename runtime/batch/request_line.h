// Parses a line of a batch job's input.
//
// A line is a GenerateRequest of engine.proto in JSON, with `id` and `prompt_token_ids` in place of `prompts`. The
// other fields and their types are looked up in the message's descriptor, so a new one needs no code here.
#pragma once

#include <string>

#include "core/status.h"
#include "runtime/batch/line_reader.h"
#include "runtime/engine/request.h"

namespace moiety {

struct RequestLine {
  std::string id;  // As JSON text. The line's number, if it has no valid id.
  StatusOr<Request> request;
  std::string hash;  // Of the values of its fields other than the id, so that --resume can tell a changed request.
};

RequestLine ParseRequestLine(const Line& line);

// Reads a whole input file for the faults that would stop a job midway: text that is not UTF-8, and repeated ids.
Status CheckRequestFile(const std::string& path);

}  // namespace moiety
