// Shows where the time of each replayed CUDA graph goes, and of the kernels outside graphs. The driver loads this
// library through CUDA_INJECTION64_PATH.
//
// Our kernels overlap, so their own durations add up to more than a step, and a profiler that runs them one at a time
// hides the overlap. Here a kernel's cost is the time from the end of the one before to its own end.
#include <cupti.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include <cxxabi.h>

namespace {

constexpr size_t kBufferBytes = 16 << 20;
constexpr size_t kFewestReplays = 20;

struct Kernel {
  const char* name;  // CUPTI's own, shared by all launches.
  int blocks;
  uint64_t start;
  uint64_t end;
};

using Replay = std::vector<Kernel>;

struct Trace {
  std::mutex mutex;
  std::map<uint32_t, std::map<uint32_t, Replay>> graphs;  // By graph, then by launch. Graph 0 has the other kernels.
};

Trace& TheTrace() {
  static auto* trace = new Trace;  // Outlives the exit handlers.
  return *trace;
}

void CUPTIAPI GiveBuffer(uint8_t** buffer, size_t* size, size_t* most_records) {
  *buffer = static_cast<uint8_t*>(std::malloc(kBufferBytes));
  *size = kBufferBytes;
  *most_records = 0;
}

void CUPTIAPI TakeBuffer(CUcontext /*context*/, uint32_t /*stream*/, uint8_t* buffer, size_t /*size*/, size_t used) {
  const std::lock_guard lock(TheTrace().mutex);
  for (CUpti_Activity* record = nullptr; cuptiActivityGetNextRecord(buffer, used, &record) == CUPTI_SUCCESS;) {
    if (record->kind != CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) continue;
    const auto& kernel = *reinterpret_cast<const CUpti_ActivityKernel10*>(record);
    if (kernel.end == 0) continue;
    TheTrace().graphs[kernel.graphId][kernel.graphId == 0 ? 0 : kernel.correlationId].push_back(
        {kernel.name, kernel.gridX * kernel.gridY * kernel.gridZ, kernel.start, kernel.end});
  }
  std::free(buffer);
}

// A kernel's name without its namespaces and parameters.
std::string ShortName(const char* mangled) {
  char* demangled = abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr);
  std::string name = demangled != nullptr ? demangled : mangled;
  std::free(demangled);
  for (const std::string noise : {"(anonymous namespace)::", "moiety::", "cuda::", "void "}) {
    for (size_t at = name.find(noise); at != std::string::npos; at = name.find(noise)) name.erase(at, noise.size());
  }
  return name.substr(0, name.rfind('('));
}

void PrintGraph(uint32_t graph, std::map<uint32_t, Replay>& replays) {
  struct Row {
    const Kernel* first;
    const char* after;
    double calls = 0;
    double cost = 0;
    double duration = 0;
  };
  std::vector<Row> rows;  // One for each kernel, grid and predecessor, in order of appearance.
  double total = 0;
  for (auto& [launch, replay] : replays) {
    std::ranges::sort(replay, {}, &Kernel::end);
    Kernel before = {.name = "", .end = replay.front().start};
    for (const Kernel& kernel : replay) {
      auto row = std::ranges::find_if(rows, [&](const Row& known) {
        return known.first->name == kernel.name && known.first->blocks == kernel.blocks && known.after == before.name;
      });
      if (row == rows.end()) row = rows.insert(row, {&kernel, before.name});
      row->calls += 1;
      // Outside graphs the GPU may idle between kernels, and that is charged to none.
      const uint64_t since = graph == 0 ? std::max(before.end, kernel.start) : before.end;
      const double cost = static_cast<double>(kernel.end - since) / 1e3;
      row->cost += cost;
      total += cost;
      row->duration += static_cast<double>(kernel.end - kernel.start) / 1e3;
      before = kernel;
    }
  }
  const auto count = static_cast<double>(replays.size());
  std::fprintf(stderr, "graph %u: %zu replays of %.1f us\n  share  calls  us each  resident  blocks  kernel\n", graph,
               replays.size(), total / count);
  for (const Row& row : rows) {
    if (row.cost < total / 1000) continue;
    std::fprintf(stderr, "%6.1f%% %6.1f %8.2f %9.2f %7d  %.100s\n", 100 * row.cost / total, row.calls / count,
                 row.cost / row.calls, row.duration / row.calls, row.first->blocks, ShortName(row.first->name).c_str());
  }
}

void PrintAll() {
  cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
  const std::lock_guard lock(TheTrace().mutex);
  for (auto& [graph, replays] : TheTrace().graphs) {
    if (graph == 0 || replays.size() >= kFewestReplays) PrintGraph(graph, replays);
  }
}

}  // namespace

extern "C" int InitializeInjection() {
  const bool started = cuptiActivityRegisterCallbacks(GiveBuffer, TakeBuffer) == CUPTI_SUCCESS &&
                       cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) == CUPTI_SUCCESS;
  if (!started) std::fputs("CUPTI cannot trace kernels here, so there will be no timeline.\n", stderr);
  return started && std::atexit(PrintAll) == 0 ? 1 : 0;
}
