#include "runtime/check/trial.h"

#include <algorithm>

#include "core/wire.h"
#include "parallel/wait.h"

namespace moiety {
namespace {

constexpr double kSecondsOfRepeats = 0.1;
constexpr double kMostRepeats = 100;
constexpr uint64_t kSeeds[] = {uint64_t{1} << 32, uint64_t{2} << 32};

}  // namespace

StatusOr<Buffer> CheckContext::Allocate(int64_t bytes) const {
  StatusOr<Buffer> memory = device().Allocate(bytes, MemoryTag::kScratch);
  RETURN_IF_ERROR(world.Agree(memory.status()));
  return memory;
}

double TimeTogether(const CheckContext& context, const std::function<void()>& queue) {
  const auto begun = context.device().NewEvent();
  const auto done = context.device().NewEvent();
  context.world.AllGather("");
  {
    Watchdog watchdog = DeviceWatchdog(context.device(), context.world);
    const Watchdog::Scope watched(watchdog);
    begun->Record();
    queue();
    done->Record();
  }
  Await(*done, context.world);
  double slowest = 0;
  for (const std::string& theirs : context.world.AllGather(wire::Encode(done->SecondsSince(*begun)))) {
    slowest = std::max(slowest, wire::Decode<double>(theirs));
  }
  return slowest;
}

void RunTrial(const CheckContext& context, const Trial& trial) {
  Status outcome = trial.prepare(kSeeds[0]);
  TimeTogether(context, trial.run);
  outcome.Update(trial.verify(kSeeds[0]));

  const StatusOr<std::unique_ptr<Graph>> graph = context.device().Capture(trial.run);
  if (const Status captured = context.world.Agree(graph.status()); !captured.ok()) {
    return context.report.Add({trial.what, trial.path}, captured);
  }
  outcome.Update(trial.prepare(kSeeds[1]));
  double seconds = TimeTogether(context, [&graph] { (*graph)->Launch(); });
  outcome.Update(WithContext(trial.verify(kSeeds[1]), "in a graph"));

  if (const int repeats = static_cast<int>(std::min(kSecondsOfRepeats / seconds, kMostRepeats)); repeats > 0) {
    const auto repeat = [&] {
      for (int i = 0; i < repeats; ++i) (*graph)->Launch();
    };
    seconds = std::min(seconds, TimeTogether(context, repeat) / repeats);
  }
  context.report.Add(
      {trial.what, trial.path, trial.sent_bytes == 0 ? seconds : 0, static_cast<double>(trial.sent_bytes) / seconds},
      outcome);
}

}  // namespace moiety
