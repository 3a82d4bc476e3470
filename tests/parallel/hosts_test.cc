#include "parallel/hosts.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <map>

#include "parallel/descriptors.h"
#include "tests/parallel/job.h"

namespace moiety {
namespace {

void ExpectRanksPerHost(const std::vector<int>& host_leaders, int ranks) {
  RunOnThreads(host_leaders, [ranks](World& world) { EXPECT_EQ(RanksPerHost(world).value_or(-1), ranks); });
}

TEST(Hosts, AreTheLargestEqualRunsOfRanksThatShareAMachine) {
  ExpectRanksPerHost({0}, 1);
  ExpectRanksPerHost({0, 0, 0}, 3);
  ExpectRanksPerHost({0, 0, 0, 3, 3, 3}, 3);
  ExpectRanksPerHost({0, 0, 0, 0, 4, 4}, 2);
  ExpectRanksPerHost({0, 1, 0, 1}, 1);
}

TEST(Hosts, TheEnvironmentCanSplitAHostButNotJoinTwo) {
  const auto refused = [](const char* value, const std::string& cause) {
    setenv("MOIETY_RANKS_PER_HOST", value, 1);
    RunOnThreads({0, 0, 2, 2}, [&](World& world) {
      EXPECT_THAT(std::string(RanksPerHost(world).status().message()), testing::HasSubstr(cause));
    });
  };
  refused("4", "must divide the 2 consecutive ranks");
  refused("0", "positive whole number");
  refused("two", "positive whole number");
  setenv("MOIETY_RANKS_PER_HOST", "2", 1);
  ExpectRanksPerHost({0, 0, 0, 0}, 2);
  unsetenv("MOIETY_RANKS_PER_HOST");
}

TEST(Hosts, RanksGetTheDescriptorsOfTheirOwnHost) {
  RunOnThreads({0, 0, 0, 3, 3, 3}, [](World& world) {
    const int rank = world.rank();
    const int first = world.host_leaders()[rank];
    const int file = memfd_create("rank", MFD_CLOEXEC);
    EXPECT_EQ(write(file, &rank, sizeof(rank)), sizeof(rank));
    std::map<int, int> got = {{rank - first, rank}};
    const auto read_rank = [&](int member, int theirs) {
      return pread(theirs, &got[member], sizeof(int), 0) > 0 ? OkStatus() : ErrnoError("reading");
    };
    EXPECT_EQ(ShareDescriptor(world, {first, first + 1, first + 2}, file, read_rank), OkStatus());
    EXPECT_EQ(got, (std::map<int, int>{{0, first}, {1, first + 1}, {2, first + 2}}));

    const auto fail_on_one = [&](int, int) { return rank == 4 ? Invalid("cannot map") : OkStatus(); };
    EXPECT_EQ(ShareDescriptor(world, {first, first + 1, first + 2}, file, fail_on_one).message(), "rank 4: cannot map");
    close(file);
  });
}

}  // namespace
}  // namespace moiety
