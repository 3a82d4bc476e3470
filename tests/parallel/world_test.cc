#include "parallel/world.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <thread>
#include <vector>

#include "tests/parallel/job.h"

namespace moiety {
namespace {

// Rank 0's is empty, and the later ones are too large for MPI to send in one piece.
std::string MessageOf(int rank) {
  std::string message(rank * size_t{50'001}, static_cast<char>(rank - 1));
  return message;
}

TEST(World, DeliversMessagesWholeAndInRankOrder) {
  for (const int ranks : JobSizes()) {
    RunJob(ranks, [](World& world) {
      std::vector<std::string> all(world.size());
      for (int rank = 0; rank < world.size(); ++rank) all[rank] = MessageOf(rank);
      EXPECT_TRUE(world.AllGather(MessageOf(world.rank())) == all);
      EXPECT_TRUE(world.Gather(MessageOf(world.rank())) == (world.rank() == 0 ? all : std::vector<std::string>()));
      for (const int which : {3, 0, 1}) {
        std::string message = world.rank() == 0 ? MessageOf(which) : "stale";
        world.Broadcast(message);
        EXPECT_TRUE(message == MessageOf(which));
      }
    });
  }
}

TEST(World, AgreesOnTheErrorOfTheLowestRankThatFailed) {
  for (const int ranks : JobSizes()) {
    RunJob(ranks, [](World& world) {
      EXPECT_EQ(world.Agree(OkStatus()), OkStatus());
      EXPECT_EQ(world.Agree(Invalid("everywhere")), Invalid("everywhere"));
      if (world.size() == 1) return;
      for (int first = 0; first < world.size(); ++first) {
        Status mine = world.rank() < first ? OkStatus() : Invalid("a later error");
        if (world.rank() == first) mine = absl::DataLossError("the first error");
        EXPECT_EQ(world.Agree(mine), absl::DataLossError(absl::StrCat("rank ", first, ": the first error")));
      }
    });
  }
}

TEST(World, KeepsBackgroundMessagesInOrderAndApartFromCollectives) {
  constexpr int kMessages = 20;
  for (const int ranks : JobSizes()) {
    RunJob(ranks, [](World& world) {
      std::vector<std::jthread> senders;
      for (int to = 0; to < world.size(); ++to) {
        if (to == world.rank()) continue;
        senders.emplace_back([&world, to] {
          for (int i = 0; i < kMessages; ++i) world.Send(to, absl::StrCat(world.rank(), ">", to, "#", i));
        });
      }
      const std::jthread receiver([&world] {
        std::vector<int> received(world.size());
        for (int left = kMessages * (world.size() - 1); left > 0; --left) {
          const RankMessage message = world.Receive();
          EXPECT_EQ(message.bytes, absl::StrCat(message.from, ">", world.rank(), "#", received.at(message.from)++));
        }
      });
      for (int i = 0; i < kMessages; ++i) {
        EXPECT_THAT(world.AllGather(absl::StrCat(i)), testing::Each(absl::StrCat(i)));
      }
    });
  }
}

TEST(ThreadWorld, CountsTheRanksOfAHostWhereverTheyAre) {
  RunOnThreads({0, 1, 0, 1, 0}, [](World& world) {
    EXPECT_EQ(world.host_rank(), world.rank() / 2);
    EXPECT_EQ(world.host_size(), world.rank() % 2 == 0 ? 3 : 2);
  });
}

}  // namespace
}  // namespace moiety
