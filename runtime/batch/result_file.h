// The output of `moiety generate`, which a later run can complete.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/status.h"
#include "runtime/batch/generate_options.h"

namespace moiety {

// What earlier runs wrote for one id.
struct EarlierResults {
  std::vector<bool> samples;  // By index.
  std::string hash;           // Of the request that they answer, if they say.
  bool failed = false;
  bool met = false;  // In this run's input.
};

class ResultFile {
 public:
  // Makes every check, the report's too, and changes no existing byte.
  static StatusOr<std::unique_ptr<ResultFile>> Open(const GenerateOptions& options);
  ResultFile(std::string path, int file, bool created) : path_(std::move(path)), file_(file), created_(created) {}
  ResultFile(const ResultFile&) = delete;
  ResultFile& operator=(const ResultFile&) = delete;
  // Removes a file that it created and never began.
  ~ResultFile();

  // Cuts off what is to be overwritten, or a half-written line.
  Status Begin();
  Status Append(std::string_view lines);
  // Some file systems report a full disk only now.
  Status Finish();

  // By id.
  absl::flat_hash_map<std::string, EarlierResults>& earlier() { return earlier_; }

 private:
  Status ReadEarlier();
  Status WriteError() const;

  std::string path_;
  int file_;
  bool created_;
  bool regular_ = false;
  int64_t kept_bytes_ = 0;
  absl::flat_hash_map<std::string, EarlierResults> earlier_;
};

}  // namespace moiety
