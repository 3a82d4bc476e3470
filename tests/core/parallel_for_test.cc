#include "core/parallel_for.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <new>
#include <vector>

namespace moiety {
namespace {

TEST(ParallelForTest, VisitsEachIndexOnce) {
  std::vector<int> visits(1000);
  const Status status = ParallelFor(std::ssize(visits), {3}, [&](int thread, int64_t index) {
    ++visits[index];
    return thread >= 0 && thread < 3 ? OkStatus() : Invalid("thread ", thread);
  });
  EXPECT_EQ(status, OkStatus());
  EXPECT_EQ(std::ranges::count(visits, 1), 1000);
}

TEST(ParallelForTest, ReturnsTheErrorOfTheLowestIndex) {
  const auto work = [](int, int64_t index) { return index < 40 ? OkStatus() : Invalid(index); };
  EXPECT_EQ(ParallelFor(1000, {4}, work).message(), "40");
}

TEST(ParallelForTest, ReportsCancellationAndExhaustion) {
  const std::atomic<bool> cancelled = true;
  const auto work = [](int, int64_t) -> Status { throw std::bad_alloc(); };
  EXPECT_TRUE(absl::IsCancelled(ParallelFor(10, {2, &cancelled}, work)));
  EXPECT_TRUE(absl::IsResourceExhausted(ParallelFor(10, {2}, work)));
}

}  // namespace
}  // namespace moiety
