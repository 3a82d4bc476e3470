#include "parallel/split_product.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <random>
#include <vector>

#include "tests/parallel/thread_peer_memory.h"
#include "tests/ranks/thread_world.h"

namespace moiety {
namespace {

// Small whole numbers, whose products and sums are exact.
std::vector<float> WholeNumbers(int64_t count, int seed) {
  std::mt19937 random(seed);
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(random() % 19) - 9;
  return values;
}

void CheckRank(const SplitProduct::Shape& shape, const Topology& topology, int per_host, HostOfThreads& host) {
  const std::unique_ptr<Backend> backend = MakeCpuBackend({});
  ThreadPeerMemory peers(host, topology.rank % per_host);
  SplitProduct product(shape, topology, per_host);
  ASSERT_EQ(product.Allocate(*backend, peers), OkStatus());
  std::vector<float> weight = WholeNumbers(shape.out * shape.in, topology.tp_rank());
  const Weight whole{View::Dense(weight.data(), DType::kF32, shape.out, shape.in)};
  for (const int64_t rows : {shape.max_rows, int64_t{1}, shape.max_rows - 1}) {
    std::vector<float> x = WholeNumbers(rows * shape.in, static_cast<int>(100 * rows) + topology.rank);
    int64_t read = 0;
    const auto multiply = [&](View all, Range outputs, View out) {
      read = std::clamp<int64_t>(shape.out - outputs.begin, 0, outputs.size);
      if (read > 0) backend->Linear({.x = all, .weight = whole.Rows(outputs.begin, read), .out = out.Cols(0, read)});
    };
    const View got = product.Run(View::Dense(x.data(), DType::kF32, rows, shape.in), multiply);
    EXPECT_LT(read, shape.out * topology.tp_size / per_host + 128);
    int wrong = 0;
    for (int64_t i = 0; i < rows * shape.out; ++i) {
      float sum = 0;
      for (int64_t j = 0; j < shape.in; ++j)
        sum += x[i / shape.out * shape.in + j] * weight[i % shape.out * shape.in + j];
      wrong += got.Rows(i / shape.out, 1).as<float>()[i % shape.out] != sum ? 1 : 0;
    }
    EXPECT_EQ(wrong, 0) << rows << " rows on rank " << topology.rank;
  }
}

TEST(SplitProduct, GivesEachRankItsOwnProductFromASliceOfTheWeight) {
  for (const auto& [tp_size, dp_size, per_host] : {std::tuple{1, 4, 4}, {2, 2, 4}, {1, 6, 3}, {2, 4, 4}}) {
    for (const int64_t out : {5, 256, 1001}) {
      SCOPED_TRACE(absl::StrCat("TP ", tp_size, " x DP ", dp_size, ", ", per_host, " a host, ", out, " outputs"));
      const SplitProduct::Shape shape{.max_rows = 3, .in = 7, .out = out};
      Topology topology{0, tp_size, dp_size, /*expert_parallel=*/true};
      const int ranks_per_host = per_host;
      std::deque<HostOfThreads> hosts;
      for (int rank = 0; rank < topology.ranks(); rank += per_host)
        hosts.emplace_back(per_host, SplitProduct(shape, topology, per_host).shared_bytes());
      RunOnThreads(topology.ranks(), [&](World& world) {
        Topology mine = topology;
        mine.rank = world.rank();
        CheckRank(shape, mine, ranks_per_host, hosts[mine.rank / ranks_per_host]);
      });
    }
  }
}

}  // namespace
}  // namespace moiety
