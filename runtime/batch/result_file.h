// The output file of `moiety generate`. It is only ever appended to, so that a later run with --resume can read what
// it holds and add the rest.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/status.h"
#include "runtime/batch/generate_options.h"
#include "runtime/batch/provenance.h"

namespace moiety {

// What earlier runs wrote for one id.
struct EarlierResults {
  std::vector<bool> samples;  // Whether the file has the sample of each index.
  std::string request_hash;   // Of the request that those samples answer.
  bool failed = false;
  bool in_input = false;  // This run has come across the id.
};

class ResultFile {
 public:
  // Checks that the output and the report may be written, and for --resume reads the earlier results. It changes no
  // existing file.
  static StatusOr<std::unique_ptr<ResultFile>> Open(const GenerateOptions& options);
  ResultFile(std::string path, int file, bool created) : path_(std::move(path)), file_(file), created_(created) {}
  ResultFile(const ResultFile&) = delete;
  ResultFile& operator=(const ResultFile&) = delete;
  // Removes the file if Open created it and Begin was never called.
  ~ResultFile();

  // Refuses to add to results that other weights or flags computed.
  Status CheckComputedBy(const Provenance& provenance) const;

  // Empties the file for --overwrite, or drops a half-written last line for --resume.
  Status Begin();
  Status Append(std::string_view lines);
  // Flushes the file to disk. Some file systems report a full disk only then.
  Status Finish();

  // By the IdKey of each id.
  absl::flat_hash_map<std::string, EarlierResults>& earlier() { return earlier_; }

 private:
  Status ReadEarlier();
  Status WriteError() const;

  std::string path_;
  int file_;
  bool created_;
  bool regular_ = false;    // An ordinary file, not a pipe or a standard stream.
  int64_t kept_bytes_ = 0;  // The length of its whole result lines.
  absl::flat_hash_map<std::string, EarlierResults> earlier_;
  std::map<Json, int64_t> computed_by_;  // Each distinct value in the earlier results, and its first line.
};

}  // namespace moiety
