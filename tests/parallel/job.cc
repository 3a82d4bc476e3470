#include "tests/parallel/job.h"

#include <gtest/gtest.h>

#include <memory>

namespace moiety {
namespace {

// MPI can start only once in a process, and must end before the process does.
class JobEnvironment final : public testing::Environment {
 public:
  void SetUp() override { world_ = World::Start(/*rank_timeout_seconds=*/60).value(); }
  void TearDown() override { world_.reset(); }
  World& world() { return *world_; }

 private:
  std::unique_ptr<World> world_;
};

auto* const kEnvironment = static_cast<JobEnvironment*>(testing::AddGlobalTestEnvironment(new JobEnvironment));

}  // namespace

World& ProcessWorld() { return kEnvironment->world(); }

std::vector<int> JobSizes() {
  if (ProcessWorld().size() > 1) return {ProcessWorld().size()};
  return {1, 2, 3, 4, 6};
}

void RunJob(int ranks, const RankMain& main) {
  if (ranks == ProcessWorld().size()) {
    main(ProcessWorld());
  } else {
    RunOnThreads(ranks, main);
  }
}

}  // namespace moiety
