#include "runtime/engine/pool_sizes.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <span>

#include "tests/runtime/engine/dice.h"

namespace moiety {
namespace {

TEST(PoolSizesTest, PoolsFitTheirMemoryAndHoldOneSequence) {
  for (int seed = 0; seed < 2000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    EngineLimits limits = {.max_model_len = 2 + dice.Below(100'000),
                           .max_num_seqs = 1 + dice.Below(300),
                           .max_num_batched_tokens = 1 + dice.Below(9000),
                           .draft_tokens = dice.Below(4)};
    AddRandomPools(dice, limits);
    std::vector<int64_t> page_bytes;
    for (const PoolShape& pool : PoolsOf(limits)) page_bytes.push_back(pool.page_tokens * dice.Below(4) * 1000);
    const int64_t bytes = int64_t{dice.Below(1000)} << dice.Below(24);
    FitPages(bytes, page_bytes, 1 << 20, limits);
    EXPECT_LE(BytesOfPools(limits, page_bytes), bytes);
    limits.max_model_len = std::min(limits.max_model_len, limits.pages * kPageSize);
    for (const PoolShape& pool : PoolsOf(limits)) EXPECT_GE(pool.pages, PagesToDecode(pool, limits));
  }
}

TEST(PoolSizesTest, WindowsLeaveMostMemoryToTheOtherLayers) {
  constexpr int64_t kPageBytes = int64_t{18} * kPageSize * 2048;  // Half the layers of gpt-oss-120b.
  constexpr int64_t kBytes = int64_t{10} << 30;
  EngineLimits limits = {.max_model_len = 131072, .max_num_seqs = 64, .max_num_batched_tokens = 8192};
  limits.more_pools = {{kPageSize, 128}};
  FitPages(kBytes, {kPageBytes, kPageBytes}, 1 << 20, limits);
  EXPECT_GE(limits.more_pools[0].pages, PagesInStep(limits.more_pools[0], limits, 64));
  EXPECT_GT(limits.pages, 1.6 * kBytes / (2 * kPageBytes));
}

TEST(PoolSizesTest, RecurrentStatesTakeHalfOfScarceMemoryOrMoreIfSequencesAreShort) {
  const std::vector<int64_t> page_bytes = {320 << 10, 62 << 20};  // Qwen3.5-35B-A3B.
  const auto states_within = [&page_bytes](int64_t bytes, int max_model_len) {
    EngineLimits limits = {.max_model_len = max_model_len, .max_num_seqs = 256, .max_num_batched_tokens = 8192};
    limits.more_pools = {{64, 2, 0, /*recurrent=*/true}};
    FitPages(bytes, page_bytes, 1 << 21, limits);
    EXPECT_LE(BytesOfPools(limits, page_bytes), bytes);
    EXPECT_GE(limits.pages * kPageSize, max_model_len);
    return limits.more_pools[0].pages;
  };
  EXPECT_EQ(states_within(int64_t{31} << 30, 262144), 256);
  EXPECT_EQ(states_within(int64_t{8} << 30, 262144), 49);
  EXPECT_GT(states_within(int64_t{31} << 30, 1024), 450);
  EXPECT_EQ(states_within(int64_t{200} << 30, 262144), 4 * 256 + kLeastStates);
}

TEST(PoolSizesTest, CostlyWindowsLeaveHalfOfScarceMemoryToLongSequences) {
  // DeepSeek-V4-Pro, where a token takes 270 KiB until it leaves the windows, and 9.6 KiB from then on.
  const std::vector<int64_t> page_bytes = {0, 1984 << 10, 2400 << 10, 600 << 10, 31 << 10};
  EngineLimits limits = {.max_model_len = 32768, .max_num_seqs = 256, .max_num_batched_tokens = 8192};
  limits.more_pools = {{kPageSize, 128}, {kPageSize, 8}, {64, 0}, {128, 0}};
  FitPages(int64_t{10} << 30, page_bytes, 1 << 20, limits);
  EXPECT_GE(limits.pages * kPageSize, 64 * 8192);
  for (const PoolShape& pool : std::span(limits.more_pools).first(2)) {
    EXPECT_GE(pool.pages, 64 * PagesToDecode(pool, limits));
  }
}

}  // namespace
}  // namespace moiety
