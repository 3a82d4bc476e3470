// Feeds a file of requests to the engine and writes the results, each on a thread of its own.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "runtime/batch/line_reader.h"
#include "runtime/batch/result_file.h"
#include "runtime/engine/engine.h"

namespace moiety {

struct BatchTotals {
  int64_t requests = 0;  // Complete in the output, earlier runs' included.
  int64_t failed = 0;
  int64_t resumed = 0;  // Those of them that earlier runs had completed.
  std::string first_error;
};

// Only a window of requests is in memory at a time.
class BatchJob {
 public:
  BatchJob(Engine& engine, LineReader& input, ResultFile& output);

  // Runs the engine on this thread. A refused request is a line in the output, and no error here.
  Status Run();
  // Any thread. Finished samples are still written, and Run returns `cause`.
  void Interrupt(const Status& cause);

  const BatchTotals& totals() const { return totals_; }

 private:
  // A request between the reader and the writer.
  struct Entry {
    std::string id;
    std::string hash;
    int64_t line = 0;
    int64_t bytes = 0;
    int64_t samples = 1;
    int64_t tokens = 0;
    std::optional<int> top_logprobs;
    const EarlierResults* earlier = nullptr;
    bool complete = false;  // In earlier runs.
  };
  struct Result {
    std::shared_ptr<const Entry> entry;
    Output output;
  };

  Status Read();
  Status Take(const Line& line);
  Status SubmitBatch();
  bool WindowFull(int share) const;
  void Queue(Result result);
  Status Write();
  void Format(const Result& result, std::string& lines);

  Engine& engine_;
  LineReader& input_;
  ResultFile& output_;
  int64_t window_samples_;

  // The reader's.
  std::vector<Request> batch_;
  std::vector<std::shared_ptr<const Entry>> batch_entries_;

  std::mutex mutex_;  // Guards this block.
  std::condition_variable room_;
  std::condition_variable ready_;
  std::vector<Result> results_;
  int64_t open_samples_ = 0;
  int64_t open_tokens_ = 0;
  bool closed_ = false;  // No result is to come.
  Status cause_;

  // The writer's.
  BatchTotals totals_;
};

}  // namespace moiety
