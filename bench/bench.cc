// Runs the benchmark that the options name and writes its figures. It also measures the device's copy rate, from which
// the benchmarks compute their "floor": the time that merely reading their bytes would take.
#include "bench/bench.h"

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "bench/balance_bench.h"
#include "bench/kinds.h"
#include "core/files.h"
#include "core/text.h"

namespace moiety {
namespace {

StatusOr<Json> RunKind(const BenchOptions& bench, const EngineOptions& options, World& world) {
  if (bench.batch_sizes.empty() || std::ranges::min(bench.batch_sizes) < 1 || bench.input_len < 1 ||
      bench.output_len < 1) {
    return Invalid("--batch-size, --input-len and --output-len must be positive");
  }
  if (bench.kind == "decode") return BenchDecode(bench, options, world);
  if (bench.kind == "drafts") return BenchDrafts(bench, options, world);
  if (bench.kind == "experts") return BenchExperts(bench, options, world);
  if (bench.kind == "attention") return BenchAttention(bench, options, world);
  if (bench.kind == "recurrence") return BenchRecurrence(bench, options, world);
  if (bench.kind == "balance") return BenchBalance(bench, options, world);
  return Invalid("there is no benchmark ", Quoted(bench.kind),
                 "; choose decode, drafts, experts, attention, recurrence or balance");
}

Status Report(const BenchOptions& bench, const StatusOr<Json>& figures) {
  RETURN_IF_ERROR(figures.status());
  const std::string text = figures->dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
  if (!bench.output.empty()) return WriteFileAtomically(bench.output, text);
  return std::fputs(text.c_str(), stdout) < 0 ? ErrnoError("cannot print the figures") : OkStatus();
}

}  // namespace

StatusOr<Json> MeasureCeilings(Backend& backend) {
  constexpr int kCopies = 9;
  Device& device = backend.device();
  const int64_t values = device.is_gpu() ? 1 << 29 : 1 << 25;  // Far larger than any cache.
  ASSIGN_OR_RETURN(const Buffer memory, device.Allocate(2 * values * SizeOf(DType::kF32), MemoryTag::kScratch));
  const View halves = View::Dense(memory.get(), DType::kF32, 2, values);
  backend.FillRandom({.spread = 1}, halves.Rows(0, 1));
  const std::unique_ptr<Event> start = device.NewEvent();
  const std::unique_ptr<Event> end = device.NewEvent();
  std::vector<double> seconds;
  for (int copy = 0; copy < kCopies; ++copy) {
    start->Record();
    device.Copy(halves.Rows(0, 1), halves.Rows(1, 1));
    end->Record();
    RETURN_IF_ERROR(device.Synchronize());
    seconds.push_back(end->SecondsSince(*start));
  }
  std::ranges::sort(seconds);
  return Json{{"device", device.name()},
              {"copy_bytes_per_second", static_cast<double>(halves.bytes()) / seconds[kCopies / 2]}};
}

StatusOr<double> MedianSeconds(Device& device, int runs, const std::function<void()>& work) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Graph> graph, device.Capture(work));
  std::vector<std::unique_ptr<Event>> marks(runs + 1);
  for (auto& mark : marks) {
    mark = device.NewEvent();
    graph->Launch();
    mark->Record();
  }
  RETURN_IF_ERROR(device.Synchronize());
  std::vector<double> seconds(runs);
  for (int i = 0; i < runs; ++i) seconds[i] = marks[i + 1]->SecondsSince(*marks[i]);
  std::ranges::sort(seconds);
  return seconds[runs / 2];
}

Status CheckAgainstCpu(const char* layer, std::span<const float> timed, std::span<const float> cpu) {
  double difference = 0;
  double size = 0;
  for (size_t i = 0; i < cpu.size(); ++i) {
    difference += std::pow(timed[i] - cpu[i], 2);
    size += std::pow(cpu[i], 2);
  }
  const double error = std::sqrt(difference / size);
  if (error < 0.03) return OkStatus();
  return absl::InternalError(absl::StrCat("the timed ", layer, " differs from the CPU's by ", error));
}

Status RunBench(const BenchOptions& bench, const EngineOptions& options, World& world) {
  const StatusOr<Json> figures = RunKind(bench, options, world);
  return world.Agree(world.rank() == 0 ? Report(bench, figures) : figures.status());
}

}  // namespace moiety
