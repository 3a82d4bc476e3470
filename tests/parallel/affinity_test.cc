#include "parallel/affinity.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <future>
#include <map>
#include <random>

#include "core/log_capture.h"
#include "tests/parallel/job.h"

namespace moiety {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

// Two sockets with two threads a core, and four GPUs on each.
constexpr const char* kLeft = "0-15,32-47";
constexpr const char* kRight = "16-31,48-63";
const std::vector<int> kAllGpus = {0, 1, 2, 3, 4, 5, 6, 7};

RankResources Given(const std::string& cores, const std::vector<int>& cards) {
  RankResources given = {.cores = ParseCores(cores)};
  for (const int card : cards) {
    given.gpus.push_back({std::to_string(card)});
    given.near.push_back(ParseCores(card < 4 ? kLeft : kRight));
  }
  return given;
}

// Each rank's card and cores, as "3 0-15".
std::vector<std::string> Assigned(const std::vector<RankResources>& resources) {
  std::vector<std::string> texts;
  for (const RankAssignment& assignment : PlanAssignments(resources)) {
    texts.push_back(resources[texts.size()].gpus.at(assignment.gpu).id + " " + CoresText(assignment.cores));
  }
  return texts;
}

std::string On(int card, const char* cores) { return absl::StrCat(card, " ", cores); }

TEST(Cores, AreReadAndWrittenAsLinuxDoes) {
  EXPECT_EQ(CoresText(ParseCores("0-3,5,6,9,1100-9999\n")), "0-3,5-6,9,1100-4095");
  for (const char* list : {"", "\n", "-1", "0-", "0,x", "3-1", "99999999999"}) EXPECT_TRUE(ParseCores(list).none());
}

TEST(PlanAssignments, MovesUnboundRanksNearTheirGpus) {
  const std::vector resources(8, Given("0-63", kAllGpus));
  for (int rank = 0; rank < 8; ++rank) {
    EXPECT_EQ(Assigned(resources)[rank], On(rank, rank < 4 ? kLeft : kRight));
    EXPECT_DOUBLE_EQ(PlanAssignments(resources)[rank].share, 8);
  }
}

TEST(PlanAssignments, FollowsWhatEachRankIsShown) {
  EXPECT_THAT(Assigned({Given("0-63", {6}), Given("0-63", {1})}), ElementsAre(On(6, kRight), On(1, kLeft)));
  EXPECT_THAT(Assigned({Given("0-63", {5, 2}), Given("0-63", {5, 2})}), ElementsAre(On(5, kRight), On(2, kLeft)));
  EXPECT_THAT(Assigned({Given("0-63", {0, 1}), Given("0-63", {1, 0})}), ElementsAre(On(0, kLeft), On(1, kLeft)));
  EXPECT_THAT(Assigned({Given("0-63", {0, 4}), Given("0-63", {0})}), ElementsAre(On(4, kRight), On(0, kLeft)));
}

TEST(PlanAssignments, LeavesBoundRanksOnTheirCoresAndGivesThemNearGpus) {
  const std::vector<int> cards = {2, 3, 4, 5, 6};
  EXPECT_THAT(Assigned({Given(kLeft, cards), Given(kRight, cards), Given(kLeft, cards), Given(kRight, cards)}),
              ElementsAre(On(2, kLeft), On(4, kRight), On(3, kLeft), On(5, kRight)));
  EXPECT_THAT(Assigned({Given("0", kAllGpus), Given("8-23", kAllGpus)}), ElementsAre("0 0", "1 8-23"));
  EXPECT_THAT(Assigned({Given(kRight, {0}), Given(kLeft, {4})}), ElementsAre(On(0, kRight), On(4, kLeft)));
}

TEST(PlanAssignments, CrowdsNoRanksOntoAFewNearCores) {
  EXPECT_THAT(Assigned({Given("14-31", {0, 4}), Given("14-31", {0, 4})}), ElementsAre("0 14-31", "4 16-31"));
  EXPECT_THAT(Assigned({Given("16-31", {0})}), ElementsAre("0 16-31"));
  RankResources unknown = Given("0-63", {0});
  unknown.near[0].reset();
  EXPECT_THAT(Assigned({unknown}), ElementsAre("0 0-63"));
  for (const RankAssignment& assignment : PlanAssignments(std::vector(4, Given("0-1", {})))) {
    EXPECT_EQ(std::tuple(assignment.gpu, CoresText(assignment.cores), assignment.share), std::tuple(-1, "0-1", 0.5));
  }
}

// The least sum of squared users, over every way to give GPUs to the ranks from `rank` on.
int LeastCrowding(const std::vector<RankResources>& resources, size_t rank, std::map<std::string, int>& users) {
  if (rank == resources.size()) return 0;
  int least = 1 << 20;
  for (const VisibleGpu& gpu : resources[rank].gpus) {
    const int added = 2 * users[gpu.id]++ + 1;
    least = std::min(least, added + LeastCrowding(resources, rank + 1, users));
    --users[gpu.id];
  }
  return least;
}

TEST(PlanAssignments, SharesGpusAsLittleAsAnyAssignmentCan) {
  std::mt19937 random(1);
  for (int round = 0; round < 400; ++round) {
    std::vector<RankResources> resources(1 + random() % 6);
    for (RankResources& given : resources) {
      std::vector<int> cards = {1, 2, 3, 4, 5};
      std::shuffle(cards.begin(), cards.end(), random);
      cards.resize(1 + random() % 3);
      given = Given(round % 2 == 0 ? "0-63" : absl::StrCat(random() % 32, "-", 32 + random() % 8), cards);
      if (round % 4 == 1) given.cores &= ParseCores(random() % 2 == 0 ? kLeft : "16-32");
    }
    std::map<std::string, int> users;
    const int least = LeastCrowding(resources, 0, users);
    const std::vector<RankAssignment> assignments = PlanAssignments(resources);
    int crowding = 0;
    for (size_t rank = 0; rank < assignments.size(); ++rank) {
      crowding += 2 * users[resources[rank].gpus.at(assignments[rank].gpu).id]++ + 1;
      ASSERT_TRUE(assignments[rank].cores.any() && (assignments[rank].cores & ~resources[rank].cores).none())
          << "round " << round;
    }
    ASSERT_EQ(crowding, least) << "round " << round;
  }
}

TEST(HiddenGpus, GetSlurmsCuresByName) {
  CaptureWarnings();
  const auto warnings = [](const std::vector<int>& hosts, const std::vector<std::string>& visible) {
    RunOnThreads(hosts, [&](World& world) {
      std::vector<VisibleGpu> gpus;
      for (const char id : visible[world.rank()]) gpus.push_back({std::string(1, id), "none"});
      AssignGpuAndCores(world, gpus, "/no/such/root/");
    });
    return TakeWarnings();
  };
  EXPECT_THAT(warnings({0, 0, 2, 2}, {"ab", "ab", "c", "d"}),
              testing::Contains(testing::AllOf(testing::StartsWith("ranks 2, 3 share a host"),
                                               testing::HasSubstr("--gpu-bind=none"),
                                               testing::HasSubstr("--gres-flags=allow-task-sharing"))));
  EXPECT_THAT(warnings({0, 0, 2, 2}, {"ab", "ab", "cd", "dc"}), testing::IsEmpty());
  EXPECT_THAT(warnings({0, 1}, {"a", "b"}), testing::IsEmpty());
}

TEST(CheckGpuModels, RefusesAMixWithinATensorParallelGroup) {
  RunOnThreads(4, [](World& world) {
    const std::string model = world.rank() < 2 ? "NVIDIA H100" : "NVIDIA H200";
    EXPECT_TRUE(CheckGpuModels(world, model, 2).ok());
    EXPECT_THAT(std::string(CheckGpuModels(world, model, 4).message()),
                testing::StartsWith("rank 0 has an NVIDIA H100 and rank 2 an NVIDIA H200"));
  });
}

// Also runs on two ranks. Every other core stands for a socket, with a GPU on each.
TEST(AssignGpuAndCores, PinsEveryThreadByWhatTheHostSays) {
  World& world = ProcessWorld();
  const Cores allowed = AllowedCores();
  if (allowed.count() < 2) GTEST_SKIP() << "needs two cores";
  const std::string root = absl::StrCat(testing::TempDir(), "moiety-sysfs-", getpid(), "/");
  const std::vector<VisibleGpu> gpus = {{"a", "0000:3b:00.0"}, {"b", "0001:d8:00.0"}};
  std::vector<Cores> sockets(2);
  for (size_t core = 0, seen = 0; core < allowed.size(); ++core) {
    if (allowed[core]) sockets[seen++ % 2][core] = true;
  }
  for (int gpu = 0; gpu < 2; ++gpu) {
    const std::string folder = root + "sys/bus/pci/devices/" + gpus[gpu].bus;
    std::filesystem::create_directories(folder);
    std::ofstream(folder + "/local_cpulist") << CoresText(sockets[gpu]) << "\n";
  }
  std::promise<void> assigned;
  auto earlier = std::async(std::launch::async, [&assigned] { return assigned.get_future().wait(), AllowedCores(); });

  // The first rank sees both, and must give way to the second.
  const RankAssignment assignment = AssignGpuAndCores(world, world.rank() == 0 ? gpus : std::vector{gpus[0]}, root);
  assigned.set_value();
  std::filesystem::remove_all(root);

  const int card = world.size() == 2 && world.rank() == 0 ? 1 : 0;
  const bool too_few = world.size() == 1 && sockets[0].count() < 4;
  EXPECT_EQ(assignment.gpu, card);
  EXPECT_THAT((std::vector{assignment.cores, AllowedCores(), earlier.get()}), Each(too_few ? allowed : sockets[card]));
}

}  // namespace
}  // namespace moiety
