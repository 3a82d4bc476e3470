// Runs a file of requests through the engine. One thread reads and submits requests, another formats and writes
// results, and the caller's thread runs the engine's steps.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "runtime/batch/line_reader.h"
#include "runtime/batch/provenance.h"
#include "runtime/batch/request_id.h"
#include "runtime/batch/result_file.h"
#include "runtime/batch/result_line.h"
#include "runtime/engine/engine.h"

namespace moiety {

struct BatchTotals {
  int64_t requests = 0;  // Those whose results are all in the output, from this run or an earlier one.
  int64_t failed = 0;
  int64_t resumed = 0;  // The requests that earlier runs had completed.
  std::string first_error;
};

// The reader stays a bounded window of requests ahead of the writer, so the input may be of any length.
class BatchJob {
 public:
  BatchJob(Engine& engine, LineReader& input, ResultFile& output, const Provenance& provenance);

  // Returns when the input has been answered. A refused request gets an error line, and does not make Run fail.
  Status Run();
  // Stops the job, from any thread. Finished samples are still written, and Run returns `cause`.
  void Interrupt(const Status& cause);

  const BatchTotals& totals() const { return totals_; }

 private:
  // What the writer needs to know of a request that the reader has taken.
  struct Entry {
    ResultLabels labels;
    int64_t line = 0;
    int64_t bytes = 0;    // Of the input, for the progress log.
    int64_t samples = 1;  // This and `tokens` are the room that it takes in the window.
    int64_t tokens = 0;
    const EarlierResults* earlier = nullptr;
    bool complete = false;  // Earlier runs wrote all its results.
  };
  struct Result {
    std::shared_ptr<const Entry> entry;
    Output output;
  };

  Status Read();
  Status Take(const Line& line);
  Status SubmitBatch();
  // Whether the unanswered requests fill 1 / `share` of the window. Needs `mutex_` held.
  bool WindowFull(int share) const;
  void Queue(Result result);
  Status Write();
  void Format(const Result& result, std::string& lines);

  Engine& engine_;
  LineReader& input_;
  ResultFile& output_;
  const Provenance& provenance_;
  int64_t window_samples_;

  // Only the reader thread uses these.
  UniqueIds ids_;
  std::vector<Request> batch_;
  std::vector<std::shared_ptr<const Entry>> batch_entries_;

  std::mutex mutex_;               // Guards this block.
  std::condition_variable room_;   // Wakes the reader.
  std::condition_variable ready_;  // Wakes the writer.
  std::vector<Result> results_;
  int64_t open_samples_ = 0;
  int64_t open_tokens_ = 0;
  bool closed_ = false;  // No result is to come.
  Status cause_;         // Of the first interruption.

  // Only the writer thread uses this.
  BatchTotals totals_;
};

}  // namespace moiety
