#include "parallel/communicator.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <random>
#include <vector>

#include "parallel/traffic.h"
#include "tests/parallel/job.h"

namespace moiety {
namespace {

using Floats = std::vector<float>;

View ViewOf(Floats& values, int64_t rows = 1) {
  return View::Dense(values.data(), DType::kF32, rows, std::ssize(values) / rows);
}

// Any rank can compute any other's. These are small whole numbers, so their sums are exact in any order.
Floats WholeNumbers(int seed, int64_t count) {
  std::minstd_rand random(seed + 1);
  Floats values(count);
  for (float& value : values) value = static_cast<float>(random() % 2001) - 1000;
  return values;
}

// These have many magnitudes, so the order of a sum changes its result.
Floats Fractions(int seed, int64_t count) {
  Floats values = WholeNumbers(seed, count);
  for (float& value : values) value = std::ldexp(value / 7, static_cast<int>(value) % 12);
  return values;
}

Floats SumInOrder(const std::vector<int>& ranks, Floats (*terms)(int, int64_t), int64_t count) {
  Floats sum(count);
  for (const int rank : ranks) std::ranges::transform(sum, terms(rank, count), sum.begin(), std::plus());
  return sum;
}

Floats Slice(const Floats& all, int index, int64_t count) {
  return {all.begin() + index * count, all.begin() + (index + 1) * count};
}

// `members` are the world ranks of the communicator.
using Check = std::function<void(Communicator& communicator, const std::vector<int>& members)>;

// Runs `check` on the whole job, and on the job split in two by parity, whose members are not neighbours.
void OnCommunicators(const std::vector<int>& sizes, bool ordered, const Check& check) {
  for (const int ranks : sizes) {
    RunJob(ranks, [&](World& world) {
      const std::unique_ptr<Backend> backend = MakeCpuBackend({});
      for (int colors = 1; colors <= 2 && ranks % colors == 0; ++colors) {
        SCOPED_TRACE(absl::StrCat(colors, " colors", ordered ? ", ordered" : ""));
        std::vector<int> members;
        for (int rank = world.rank() % colors; rank < ranks; rank += colors) members.push_back(rank);
        const auto communicator =
            MakeCommunicator(world, *backend, world.rank() % colors, {.ordered = ordered}).value();
        EXPECT_EQ(communicator->size(), std::ssize(members));
        EXPECT_EQ(communicator->rank(), world.rank() / colors);
        check(*communicator, members);
      }
    });
  }
}

void OnEveryCommunicator(const Check& check) {
  for (const bool ordered : {false, true}) OnCommunicators(JobSizes(), ordered, check);
}

void CheckSums(Communicator& communicator, const std::vector<int>& members, Floats (*terms)(int, int64_t),
               int64_t slice) {
  const int64_t count = slice * communicator.size();
  const Floats sum = SumInOrder(members, terms, count);
  Floats mine = terms(members[communicator.rank()], count);
  communicator.Sum(ViewOf(mine));
  EXPECT_TRUE(mine == sum) << "all-reduce of " << count;
}

TEST(Communicator, SumsOverItsOwnMembers) {
  OnEveryCommunicator([](Communicator& communicator, const std::vector<int>& members) {
    for (const int64_t slice : {0, 1, 7, 1000}) CheckSums(communicator, members, WholeNumbers, slice);
  });
}

TEST(Communicator, OrderedSumsAddInRankOrder) {
  ASSERT_NE(SumInOrder({0, 1, 2}, Fractions, 100), SumInOrder({2, 1, 0}, Fractions, 100));
  OnCommunicators(JobSizes(), /*ordered=*/true, [](Communicator& communicator, const std::vector<int>& members) {
    for (const int64_t slice : {1, 100, 3001}) CheckSums(communicator, members, Fractions, slice);
  });
}

TEST(Communicator, OrderedSumsSpanSeveralBlocks) {
  const int ranks = ProcessWorld().size() > 1 ? ProcessWorld().size() : 3;
  OnCommunicators({ranks}, /*ordered=*/true, [](Communicator& communicator, const std::vector<int>& members) {
    if (communicator.size() > 2) CheckSums(communicator, members, Fractions, (4 << 20) / sizeof(float) + 5);
  });
}

TEST(Communicator, GathersSeveralTensorsAtOnce) {
  OnEveryCommunicator([](Communicator& communicator, const std::vector<int>& members) {
    constexpr std::array<int64_t, 3> kSlices = {5, 0, 300};
    std::array<Floats, 3> tensors;
    std::array<View, 3> views;
    for (int i = 0; i < 3; ++i) {
      tensors[i].assign(kSlices[i] * communicator.size(), NAN);
      std::ranges::copy(WholeNumbers(10 * members[communicator.rank()] + i, kSlices[i]),
                        tensors[i].begin() + communicator.rank() * kSlices[i]);
      views[i] = ViewOf(tensors[i], communicator.size());
    }
    communicator.AllGather(views);
    for (int i = 0; i < 3; ++i) {
      for (int peer = 0; peer < communicator.size(); ++peer) {
        EXPECT_EQ(Slice(tensors[i], peer, kSlices[i]), WholeNumbers(10 * members[peer] + i, kSlices[i]));
      }
    }
  });
}

// Every rank draws the same list of messages. Some pairs get several, some ranks none, and some send to themselves.
TEST(Communicator, ExchangeMatchesMessagesInOrder) {
  OnEveryCommunicator([](Communicator& communicator, const std::vector<int>& members) {
    std::mt19937 random(members.front());
    for (int round = 0; round < 20; ++round) {
      const int count = static_cast<int>(random() % 8);
      std::vector<Floats> sent(count);
      std::vector<Floats> got(count);
      std::vector<Message> sends;
      std::vector<Message> receives;
      for (int i = 0; i < count; ++i) {
        const int from = static_cast<int>(random() % communicator.size());
        const int to = static_cast<int>(random() % communicator.size());
        sent[i] = WholeNumbers(100 * round + i, 1 + static_cast<int64_t>(random() % 3));
        got[i] = to == communicator.rank() ? Floats(sent[i].size(), NAN) : sent[i];
        if (from == communicator.rank()) sends.push_back({to, ViewOf(sent[i])});
        if (to == communicator.rank()) receives.push_back({from, ViewOf(got[i])});
      }
      if (!sends.empty() || !receives.empty()) communicator.Exchange(sends, receives);
      EXPECT_EQ(got, sent) << "round " << round;
    }
  });
}

TEST(Communicator, CountsOnlyTheBytesThatLeaveARank) {
  for (const int ranks : JobSizes()) {
    RunJob(ranks, [ranks](World& world) {
      const std::unique_ptr<Backend> backend = MakeCpuBackend({});
      const int ranks_per_host = ranks % 2 == 0 ? 2 : 1;
      Traffic traffic;
      const auto counted = CountTraffic(MakeCommunicator(world, *backend, 0, {}).value(), ranks_per_host, traffic);
      Floats values(size_t{10} * ranks, 1);
      counted->Sum(ViewOf(values));
      EXPECT_EQ(values, Floats(values.size(), static_cast<float>(ranks)));
      Floats copy(values.size());
      counted->Exchange(std::array{Message{world.rank(), ViewOf(values)}},
                        std::array{Message{world.rank(), ViewOf(copy)}});
      // A ring all-reduce sends each other rank's slice twice.
      EXPECT_EQ(traffic.sent_bytes, 2 * (ranks - 1) * 40);
      EXPECT_EQ(traffic.sent_bytes_between_hosts, 2 * (ranks - ranks_per_host) * 40);
      EXPECT_EQ(traffic.collectives, ranks > 1 ? 1 : 0);
    });
  }
}

}  // namespace
}  // namespace moiety
