#include "core/host_memory.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <span>

namespace moiety {
namespace {

class HostMemoryTest : public ::testing::Test {
 protected:
  void SetUp() override {
    ASSERT_NE(mkdtemp(root_.data()), nullptr);
    Put("/proc/meminfo", "MemTotal:    1000 kB\nMemFree:  10 kB\nMemAvailable:  600 kB\n");
  }
  void TearDown() override { std::filesystem::remove_all(root_); }

  void Put(const std::string& name, const std::string& contents) {
    std::filesystem::create_directories(std::filesystem::path(root_ + name).parent_path());
    std::ofstream(root_ + name) << contents;
  }

  void Expect(int64_t free_bytes, int64_t total_bytes) {
    const HostMemoryInfo info = HostMemory(root_);
    EXPECT_EQ(info.free_bytes, free_bytes);
    EXPECT_EQ(info.total_bytes, total_bytes);
  }

  std::string root_ = ::testing::TempDir() + "host_XXXXXX";
};

TEST_F(HostMemoryTest, AnOuterGroupLimitsAndItsFileCacheIsFree) {
  Put("/proc/self/cgroup", "0::/job/step\n");
  Put("/sys/fs/cgroup/job/step/memory.max", "max\n");
  Expect(600 * 1024, 1000 * 1024);
  Put("/sys/fs/cgroup/job/memory.max", "5000\n");
  Put("/sys/fs/cgroup/job/memory.current", "4000\n");
  Put("/sys/fs/cgroup/job/memory.stat", "anon 3000\ninactive_file 700\nactive_file 300\n");
  Expect(2000, 5000);
}

TEST_F(HostMemoryTest, VersionOneInAContainerThatSeesOnlyItsOwnGroup) {
  Put("/proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/docker/abc\n");
  Put("/sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  Expect(600 * 1024, 1000 * 1024);
  Put("/sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  Put("/sys/fs/cgroup/memory/memory.usage_in_bytes", "5200\n");
  Expect(0, 5000);
  Put("/sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 700\n");
  Expect(500, 5000);
}

TEST_F(HostMemoryTest, TheTighterOfBothVersionsCounts) {
  Put("/proc/self/cgroup", "4:memory:/old\n0::/job/step\n");
  Put("/sys/fs/cgroup/job/step/memory.max", "max\n");
  Put("/sys/fs/cgroup/job/step/memory.current", "10\n");
  Put("/sys/fs/cgroup/job/memory.max", "9000\n");
  Put("/sys/fs/cgroup/job/memory.current", "8000\n");
  Put("/sys/fs/cgroup/job/memory.stat", "shmem 5000\ninactive_file 200\nactive_file 30\n");
  Expect(1230, 9000);
  Put("/sys/fs/cgroup/memory/old/memory.limit_in_bytes", "500\n");
  Put("/sys/fs/cgroup/memory/old/memory.usage_in_bytes", "100\n");
  Expect(400, 500);
}

TEST(HostMemory, GivesZeroedPagesOrAnError) {
  constexpr int64_t kBytes = (5 << 20) + 1;
  const std::shared_ptr<void> pages = AllocatePages(kBytes).value();
  EXPECT_EQ(std::ranges::count(std::span(static_cast<const char*>(pages.get()), kBytes), 0), kBytes);
  EXPECT_TRUE(absl::IsResourceExhausted(AllocatePages(int64_t{1} << 60).status()));
  EXPECT_THAT(std::string(RequireHostBytes(int64_t{1} << 60, "a test", "ask for less").message()),
              ::testing::MatchesRegex("a test needs .* can be spared; ask for less"));
}

}  // namespace
}  // namespace moiety
