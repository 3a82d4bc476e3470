#include "parallel/network.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/resource.h>
#include <unistd.h>

#include <absl/cleanup/cleanup.h>

#include <cstdlib>
#include <filesystem>

#include "tests/ranks/thread_world.h"

namespace moiety {
namespace {

// Lowers the soft limit on locked memory to 64 KiB, until the result is destroyed.
auto LimitLockedMemory() {
  rlimit before = {};
  getrlimit(RLIMIT_MEMLOCK, &before);
  const rlimit low = {64 << 10, before.rlim_max};
  EXPECT_EQ(setrlimit(RLIMIT_MEMLOCK, &low), 0);
  return absl::Cleanup([before] { setrlimit(RLIMIT_MEMLOCK, &before); });
}

TEST(NetworkDefaults, TurnOffGraphRegistrationUnlessTheUserChose) {
  setenv("NCCL_GRAPH_REGISTER", "1", 1);
  SetNetworkDefaults();
  EXPECT_STREQ(std::getenv("NCCL_GRAPH_REGISTER"), "1");
  unsetenv("NCCL_GRAPH_REGISTER");
  SetNetworkDefaults();
  EXPECT_STREQ(std::getenv("NCCL_GRAPH_REGISTER"), "0");
}

TEST(NetworkDefaults, RaiseTheLimitOnLockedMemory) {
  const auto restore = LimitLockedMemory();
  SetNetworkDefaults();
  rlimit limit = {};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  EXPECT_EQ(limit.rlim_cur, limit.rlim_max);
}

TEST(LockedMemoryWarning, NamesARankWithInfiniBandInAJobOnSeveralHosts) {
  const auto restore = LimitLockedMemory();
  const std::string root = absl::StrCat(testing::TempDir(), "moiety-network-", getpid(), "/");
  std::filesystem::create_directories(root + "with/sys/class/infiniband/mlx5_0");
  std::filesystem::create_directories(root + "empty/sys/class/infiniband");
  RunOnThreads({0, 1}, [&](World& world) {
    EXPECT_THAT(LockedMemoryWarning(world, root + (world.rank() == 1 ? "with/" : "empty/")),
                testing::StartsWith("rank 1 may lock only 64.0 KiB"));
    EXPECT_EQ(LockedMemoryWarning(world, root + (world.rank() == 1 ? "missing/" : "empty/")), "");
  });
  RunOnThreads({0, 0}, [&](World& world) { EXPECT_EQ(LockedMemoryWarning(world, root + "with/"), ""); });
  std::filesystem::remove_all(root);
}

}  // namespace
}  // namespace moiety
