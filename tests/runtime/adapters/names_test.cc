#include "runtime/adapters/names.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <map>
#include <random>
#include <string>

namespace moiety {
namespace {

using ::testing::HasSubstr;

constexpr int64_t kMiB = 1 << 20;

TEST(AdapterNames, ACopyAtEveryStepIsRefusedBeforeThePushIs) {
  AdapterNames names({.bytes = 45 * kMiB});
  int copies = 0;
  for (uint64_t step = 1; step <= 20; ++step) {
    ASSERT_TRUE(names.CheckPush("policy", 10 * kMiB).ok()) << "step " << step;
    const NamedVersion version = {.id = step, .host_bytes = 10 * kMiB};
    names.Set("policy", version);
    const std::string copy = absl::StrCat("step-", step);
    if (const Status room = names.CheckCopy(copy, version); room.ok()) {
      names.Set(copy, version);
      ++copies;
    } else {
      EXPECT_THAT(room.ToString(), HasSubstr("--max-cpu-lora-bytes"));
    }
  }
  EXPECT_EQ(copies, 3);
  EXPECT_FALSE(names.CheckPush("other", 10 * kMiB).ok());
  EXPECT_EQ(names.Erase("step-1"), 1);
  EXPECT_TRUE(names.CheckPush("other", 10 * kMiB).ok());
}

TEST(AdapterNames, CopiesOfOneVersionCountOnce) {
  AdapterNames names({.bytes = 25 * kMiB});
  const NamedVersion version = {.id = 1, .host_bytes = 10 * kMiB};
  names.Set("policy", version);
  for (int copy = 0; copy < 1000; ++copy) {
    ASSERT_TRUE(names.CheckCopy(absl::StrCat(copy), version).ok());
    names.Set(absl::StrCat(copy), version);
  }
}

TEST(AdapterNames, RandomHistoriesStayWithinTheLimitAndLeakNothing) {
  constexpr int64_t kLimit = 40 * kMiB;
  std::mt19937 random(11);
  const auto name = [&random] { return absl::StrCat(random() % 12); };
  AdapterNames names({.bytes = kLimit});
  int refusals = 0;
  for (uint64_t id = 1; id < 5000; ++id) {
    const std::string target = name();
    const std::optional<NamedVersion> source = names.Find(name());
    const NamedVersion pushed = {.id = id, .host_bytes = static_cast<int64_t>(1 + random() % 15) * kMiB};
    if (id % 5 == 0) {
      names.Erase(target);
    } else if (id % 5 == 1 && source && names.CheckCopy(target, *source).ok()) {
      names.Set(target, *source);
    } else if (names.CheckPush(target, pushed.host_bytes).ok()) {
      names.Set(target, pushed);
    } else {
      ++refusals;
    }
    std::map<uint64_t, int64_t> distinct;
    for (const auto& entry : names.List()) distinct[entry.second.id] = entry.second.host_bytes;
    int64_t held = 0;
    for (const auto& entry : distinct) held += entry.second;
    ASSERT_LE(held, kLimit);
  }
  EXPECT_GT(refusals, 100);
  for (const auto& entry : names.List()) names.Erase(entry.first);
  EXPECT_TRUE(names.CheckPush("all", kLimit - 1024).ok());
  EXPECT_FALSE(names.CheckPush("all", kLimit).ok());
}

TEST(AdapterNames, AnUnknownNameGetsASuggestionAmongMany) {
  AdapterNames names({});
  for (uint64_t id = 1; id <= 5000; ++id) names.Set(absl::StrCat("run-step-", id), {.id = id});
  names.Set("reference", {.id = 5001});
  EXPECT_TRUE(names.CheckKnown("run-step-77").ok());
  EXPECT_THAT(names.CheckKnown("refrence").ToString(), HasSubstr("did you mean \"reference\""));
  EXPECT_THAT(names.CheckKnown("x").ToString(), HasSubstr("push it"));
}

}  // namespace
}  // namespace moiety
