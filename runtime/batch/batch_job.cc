#include "runtime/batch/batch_job.h"

#include <algorithm>
#include <optional>
#include <thread>

#include "core/log.h"
#include "core/progress.h"
#include "runtime/batch/request_line.h"

namespace moiety {
namespace {

constexpr int64_t kLeastWindowSamples = 1024;
constexpr int64_t kWindowTokens = int64_t{1} << 26;

bool HasSample(const EarlierResults* earlier, int index) {
  return earlier != nullptr && index < std::ssize(earlier->samples) && earlier->samples[index];
}

bool IsComplete(const EarlierResults& earlier, const StatusOr<Request>& request) {
  if (earlier.failed) return true;
  if (!request.ok() || request->n < 1) return false;
  for (int index = 0; index < request->n; ++index) {
    if (!HasSample(&earlier, index)) return false;
  }
  return true;
}

}  // namespace

BatchJob::BatchJob(Engine& engine, LineReader& input, ResultFile& output, const Provenance& provenance)
    : engine_(engine),
      input_(input),
      output_(output),
      provenance_(provenance),
      window_samples_(
          std::max(kLeastWindowSamples, int64_t{4} * engine.limits().groups * engine.limits().max_num_seqs)) {}

Status BatchJob::Run() {
  RETURN_IF_ERROR(output_.Begin());
  std::thread reader([this] {
    if (const Status read = Read(); !read.ok()) Interrupt(read);
    engine_.Stop();
  });
  Status written;
  std::thread writer([this, &written] {
    written = Write();
    if (!written.ok()) Interrupt(written);
  });
  engine_.Run();
  reader.join();
  {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    ready_.notify_one();
  }
  writer.join();
  const std::lock_guard lock(mutex_);
  return written.ok() ? cause_ : written;
}

void BatchJob::Interrupt(const Status& cause) {
  const std::lock_guard lock(mutex_);
  cause_.Update(cause);
  input_.Interrupt();
  room_.notify_one();
}

Status BatchJob::Read() {
  while (true) {
    ASSIGN_OR_RETURN(const std::optional<Line> line, input_.Next());
    if (!line) break;
    RETURN_IF_ERROR(Take(*line));
    std::unique_lock lock(mutex_);
    const bool full = WindowFull(1);
    lock.unlock();
    // A file's requests are submitted in large batches, so that the steps do not depend on the reader's pace. A pipe's
    // go one by one, because its next line may be long in coming.
    if (full || input_.size() == 0) RETURN_IF_ERROR(SubmitBatch());
    if (!full) continue;
    lock.lock();
    room_.wait(lock, [this] { return !WindowFull(2) || !cause_.ok(); });
  }
  RETURN_IF_ERROR(SubmitBatch());
  std::unique_lock lock(mutex_);
  room_.wait(lock, [this] { return open_samples_ == 0 || !cause_.ok(); });
  const auto unmatched =
      std::ranges::count_if(output_.earlier(), [](const auto& entry) { return !entry.second.in_input; });
  if (unmatched > 0 && cause_.ok())
    LogWarning("the output also holds results of ", unmatched, " ids that the input lacks");
  return OkStatus();
}

Status BatchJob::Take(const Line& line) {
  auto [id, request, hash] = ParseRequestLine(line);
  RETURN_IF_ERROR(ids_.Add(id, line.number));
  const auto entry = std::make_shared<Entry>(Entry{.labels = {id, hash}, .line = line.number, .bytes = line.bytes});
  if (const auto found = output_.earlier().find(IdKey(id)); found != output_.earlier().end()) {
    found->second.in_input = true;
    if (!found->second.samples.empty() && found->second.request_hash != hash) {
      return Invalid("cannot resume: the output's results with the id ", id, " answer another request than line ",
                     line.number, "; resume with the same input, or choose a new --output");
    }
    entry->earlier = &found->second;
    entry->complete = IsComplete(found->second, request);
  }
  const bool runs = request.ok() && !entry->complete;
  if (runs) {
    entry->samples = std::clamp(request->n, 1, kMaxSamples);
    entry->tokens = std::ssize(request->prompt_token_ids);
    entry->labels.prompt_logprobs = request->prompt_logprobs;
    entry->labels.logprobs = request->sampling.alternatives;
    entry->labels.computed_by = provenance_.Of(*request);
    batch_.push_back(std::move(*request));
    batch_entries_.push_back(entry);
  }
  {
    const std::lock_guard lock(mutex_);
    open_samples_ += entry->samples;
    open_tokens_ += entry->tokens;
  }
  if (!runs) Queue({entry, {.error = request.status(), .last = true}});
  return OkStatus();
}

Status BatchJob::SubmitBatch() {
  if (batch_.empty()) return OkStatus();
  OutputSink sink = [this, entries = std::exchange(batch_entries_, {})](Output output) {
    // A request that fails because the engine is stopping gets no error line, so that --resume will run it.
    if (!absl::IsUnavailable(output.error)) Queue({entries[output.request], std::move(output)});
  };
  return engine_.Submit(std::exchange(batch_, {}), std::move(sink)).status();
}

bool BatchJob::WindowFull(int share) const {
  return open_samples_ * share >= window_samples_ || open_tokens_ * share >= kWindowTokens;
}

void BatchJob::Queue(Result result) {
  const std::lock_guard lock(mutex_);
  results_.push_back(std::move(result));
  ready_.notify_one();
}

Status BatchJob::Write() {
  Progress progress(input_.size());
  int64_t logged_tokens = 0;
  std::unique_lock lock(mutex_);
  while (true) {
    ready_.wait(lock, [this] { return closed_ || !results_.empty(); });
    if (results_.empty()) break;
    const std::vector<Result> results = std::exchange(results_, {});
    lock.unlock();
    std::string lines;
    for (const Result& result : results) Format(result, lines);
    RETURN_IF_ERROR(output_.Append(lines));
    if (const std::optional<double> seconds = progress.LineDue()) {
      const int64_t tokens = engine_.status().counters.generated_tokens;
      LogInfo(totals_.requests, " requests done", input_.size() > 0 ? absl::StrCat(" (", progress.percent(), "%)") : "",
              ", ", static_cast<int64_t>(static_cast<double>(tokens - logged_tokens) / *seconds), " tokens/s");
      logged_tokens = tokens;
    }
    lock.lock();
    for (const Result& result : results) {
      if (!result.output.last) continue;
      open_samples_ -= result.entry->samples;
      open_tokens_ -= result.entry->tokens;
      progress.Advance(result.entry->bytes);
    }
    if (!WindowFull(2)) room_.notify_one();
  }
  lock.unlock();
  return output_.Finish();
}

void BatchJob::Format(const Result& result, std::string& lines) {
  const Entry& entry = *result.entry;
  const Output& output = result.output;
  const bool failed = entry.complete ? entry.earlier->failed : !output.error.ok();
  totals_.requests += output.last ? 1 : 0;
  totals_.failed += failed ? 1 : 0;
  if (failed && totals_.first_error.empty()) {
    totals_.first_error =
        absl::StrCat("line ", entry.line, ": ", entry.complete ? "refused in an earlier run" : output.error.message());
  }
  if (entry.complete) {
    ++totals_.resumed;
  } else if (failed || !HasSample(entry.earlier, output.index)) {
    lines += FormatResultLine(entry.labels, output, engine_.limits());
  }
}

}  // namespace moiety
