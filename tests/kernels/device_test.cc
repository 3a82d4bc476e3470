// Memory, copies, events, graphs and sleep.
#include <algorithm>
#include <chrono>
#include <span>
#include <thread>

#include "tests/kernels/fixture.h"

namespace moiety::testing {
namespace {

class DeviceTest : public KernelTest {
 protected:
  static View IntsIn(void* data, int64_t count) { return View::Dense(data, DType::kI32, 1, count); }

  std::vector<int32_t> Read(const Buffer& buffer, int count) {
    std::vector<int32_t> values(count, kPoison);
    Require(device().Synchronize());
    Require(device().Transfer(IntsIn(buffer.get(), count), IntsIn(values.data(), count)));
    return values;
  }

  Buffer Holding(std::vector<int32_t> values, MemoryTag tag) {
    const int64_t count = std::ssize(values);
    Buffer buffer = Require(device().Allocate(4 * count, tag));
    Require(device().Transfer(IntsIn(values.data(), count), IntsIn(buffer.get(), count)));
    return buffer;
  }
};

TEST_P(DeviceTest, DescribesItself) {
  EXPECT_EQ(device().is_gpu(), gpu());
  EXPECT_EQ(device().stream() != nullptr, gpu());
  EXPECT_EQ(activations(), gpu() ? DType::kBF16 : DType::kF32);
  EXPECT_FALSE(device().name().empty());
  const MemoryInfo memory = device().Memory();
  EXPECT_GT(memory.free_bytes, 0);
  EXPECT_LE(memory.free_bytes, memory.total_bytes);
}

TEST_P(DeviceTest, AllocationsAreAlignedAndZeroedEvenWhenReused) {
  for (const MemoryTag tag : {MemoryTag::kWeights, MemoryTag::kKvCache, MemoryTag::kScratch}) {
    for (const int count : {1, 1000, 1'000'001}) {
      Holding(Iota(count, 1), tag);
      const Buffer buffer = Require(device().Allocate(4 * count, tag));
      EXPECT_EQ(reinterpret_cast<uintptr_t>(buffer.get()) % 256, 0);
      EXPECT_TRUE(Read(buffer, count) == std::vector<int32_t>(count)) << count << " values";
    }
    EXPECT_TRUE(device().Allocate(0, tag).ok());
  }
}

TEST_P(DeviceTest, RefusesMoreThanItHasAndCarriesOn) {
  EXPECT_EQ(device().Allocate(int64_t{1} << 46, MemoryTag::kKvCache).status().code(),
            absl::StatusCode::kResourceExhausted);
  EXPECT_EQ(Read(Holding({1, 2}, MemoryTag::kKvCache), 2), Iota(2, 1));
}

TEST_P(DeviceTest, CopiesAndZeroesStridedViews) {
  for (const Layout layout : {Layout::kDense, Layout::kPadded, Layout::kUnaligned}) {
    for (const int rows : {0, 1, 9}) {
      const Tensor from = Random(DType::kBF16, rows, 51, 1, Layout::kPadded);
      Tensor copied = Poisoned(DType::kBF16, rows, 51, layout);
      Tensor transferred = Poisoned(DType::kBF16, rows, 51, layout);
      device().Copy(from.view(), copied.view());
      Require(device().Transfer(from.view(), transferred.view()));
      ExpectSameBits("Copy", copied, from, Iota(rows));
      ExpectSameBits("Transfer", transferred, from, Iota(rows));
      device().Zero(copied.view());
      ExpectRows("Zero", copied, 0, [](int64_t) { return Row(51); });
    }
  }
}

TEST_P(DeviceTest, EventsFollowQueuedCopiesThroughHostMemory) {
  constexpr int kCount = 100'000;
  const Buffer host = Require(device().AllocateHost(8 * kCount));
  const Buffer middle = Require(device().Allocate(4 * kCount, MemoryTag::kScratch));
  auto* values = static_cast<int32_t*>(host.get());
  const std::vector<int32_t> want = Shuffled(kCount);
  std::ranges::copy(want, values);
  const auto start = device().NewEvent();
  const auto end = device().NewEvent();
  start->Record();
  device().Copy(IntsIn(values, kCount), IntsIn(middle.get(), kCount));
  device().Copy(IntsIn(middle.get(), kCount), IntsIn(values + kCount, kCount));
  end->Record();
  for (int waits = 0; !Require(end->Done()); ++waits) {
    ASSERT_LT(waits, 5000);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  EXPECT_TRUE(std::equal(want.begin(), want.end(), values + kCount));
  EXPECT_TRUE(Require(start->Done()));
  EXPECT_GT(end->SecondsSince(*start), 0);
}

TEST_P(DeviceTest, OtherThreadsAllocateAndTransfer) {
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int t = 0; t < 4; ++t) {
    threads.emplace_back([this, t] {
      for (int round = 0; round < 5; ++round) {
        std::vector<int32_t> back(5000);
        const Buffer buffer = Holding(Iota(5000, t), MemoryTag::kWeights);
        EXPECT_TRUE(device().Transfer(IntsIn(buffer.get(), 5000), IntsIn(back.data(), 5000)).ok());
        EXPECT_TRUE(back == Iota(5000, t));
      }
    });
  }
}

TEST_P(DeviceTest, GraphRunsOnlyWhenLaunched) {
  Tensor x = Poisoned(activations(), 1, 1);
  Tensor sum = Poisoned(activations(), 1, 1);
  const auto add = [&](double value) {
    x.Set(0, 0, value);
    x.Upload();
  };
  const auto work = [&] { backend().Add(x.view(), sum.view()); };
  device().Zero(sum.view());
  add(1);
  work();
  const auto graph = Require(device().Capture(work));
  ExpectInts("after the capture", sum, {1});
  add(10);
  graph->Launch();
  graph->Launch();
  ExpectInts("after two launches", sum, {21});
}

TEST_P(DeviceTest, SleepKeepsOrDropsOneTagAtTheSameAddresses) {
  constexpr int kCount = 700'001;
  const Buffer small = Holding(Iota(3, 1), MemoryTag::kWeights);
  const Buffer weights = Holding(Iota(kCount, 2), MemoryTag::kWeights);
  const Buffer cache = Holding(Iota(kCount, 3), MemoryTag::kKvCache);
  const Buffer scratch = Holding(Iota(kCount, 4), MemoryTag::kScratch);
  const auto work = [&] { device().Copy(IntsIn(weights.get(), kCount), IntsIn(scratch.get(), kCount)); };

  Require(device().Sleep(MemoryTag::kWeights, true));
  EXPECT_TRUE(Read(cache, kCount) == Iota(kCount, 3));
  Require(device().Sleep(MemoryTag::kKvCache, false));
  EXPECT_TRUE(Read(scratch, kCount) == Iota(kCount, 4));
  Require(device().Wake(MemoryTag::kWeights));
  Require(device().Wake(MemoryTag::kKvCache));
  EXPECT_EQ(Read(small, 3), Iota(3, 1));
  EXPECT_TRUE(Read(weights, kCount) == Iota(kCount, 2));
  EXPECT_TRUE(Read(cache, kCount) == std::vector<int32_t>(kCount));

  work();
  const auto graph = Require(device().Capture(work));
  Require(device().Sleep(MemoryTag::kWeights, false));
  Require(device().Wake(MemoryTag::kWeights));
  graph->Launch();
  EXPECT_EQ(Read(small, 3), std::vector<int32_t>(3));
  EXPECT_TRUE(Read(scratch, kCount) == std::vector<int32_t>(kCount));
}

TEST_P(DeviceTest, LargeMemorySleepsAndCopiesWhole) {
  constexpr int kCount = (17 << 20) + 3;
  const Buffer host = Require(device().AllocateHost(int64_t{4} * kCount));
  const std::span values(static_cast<int32_t*>(host.get()), kCount);
  EXPECT_EQ(std::ranges::count(values, 0), kCount);
  const std::vector<int32_t> want = Iota(kCount, 1);
  const Buffer weights = Holding(want, MemoryTag::kWeights);

  Require(device().Sleep(MemoryTag::kWeights, true));
  Require(device().Wake(MemoryTag::kWeights));
  device().Copy(IntsIn(weights.get(), kCount), IntsIn(host.get(), kCount));
  Require(device().Synchronize());
  EXPECT_TRUE(std::ranges::equal(values, want));
}

TEST_P(DeviceTest, FreesWhileAsleep) {
  Buffer dropped = Holding(Iota(1000), MemoryTag::kWeights);
  const Buffer kept = Holding(Iota(1000, 1), MemoryTag::kWeights);
  Require(device().Sleep(MemoryTag::kWeights, true));
  dropped.reset();
  Require(device().Wake(MemoryTag::kWeights));
  EXPECT_TRUE(Read(kept, 1000) == Iota(1000, 1));
}

MOIETY_ON_EACH_BACKEND(DeviceTest);

}  // namespace
}  // namespace moiety::testing
