// What only the CPU back end has: a choice of instruction sets, threads, and the host's memory limits.
#include <hwy/targets.h>

#include <cmath>
#include <cstdlib>

#include "kernels/cpu/simd.h"
#include "tests/kernels/fixture.h"

namespace moiety::testing {
namespace {

class CpuTest : public ::testing::Test, public Rig {
 protected:
  void SetUp() override { Open({}); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  void CheckProducts(DType dtype, int rows, int in, int out) {
    const Tensor x = Random(DType::kF32, rows, in);
    const Tensor weight = Random(dtype, out, in);
    Tensor y = Poisoned(DType::kF32, rows, out);
    backend().Linear({.x = x.view(), .weight = weight.weight(), .out = y.view()});
    ExpectRows("x W^T", y, Tolerance(2), [&](int64_t r) {
      Row want(out);
      for (int j = 0; j < out; ++j) want[j] = weight.Dot(j, x.row(r).data());
      return want;
    });
    Tensor alone = Poisoned(DType::kF32, 1, out);
    backend().Linear({.x = x.view().Rows(rows - 1, 1), .weight = weight.weight(), .out = alone.view()});
    ExpectSameBits("one row", alone, y, {rows - 1});

    Tensor sums = Select(x, Iota(rows));
    cpu::AddProduct(y.view(), weight.view(), sums.view());
    ExpectRows("x + y W", sums, Tolerance(2), [&](int64_t r) {
      Row want = x.row(r);
      for (int i = 0; i < out * in; ++i) want[i % in] += y.at(r, i / in) * weight.at(i / in, i % in);
      return want;
    });
  }

  void CheckRowFunctions(int count) {
    const Tensor x = Random(DType::kF32, 1, count, 5);
    const auto* values = x.view().as<float>();
    const Row row = x.row(0);
    const float top = cpu::Largest(values, count);
    EXPECT_EQ(top, *std::max_element(row.begin(), row.end()));
    EXPECT_NEAR(cpu::SumOfSquares(values, count) / x.Dot(0, row.data()), 1, Tolerance(1));
    Row powers;
    Row silus;
    double total = 0;
    for (const double value : row) {
      total += powers.emplace_back(std::exp((value - top) / 2));
      silus.push_back(value * value / (1 + std::exp(-value)));
    }
    Tensor out = Poisoned(DType::kF32, 1, count);
    EXPECT_NEAR(cpu::Exponentials(values, count, top, 0.5, out.view().as<float>()) / total, 1, Tolerance(1));
    ExpectRows("exponentials", out, Tolerance(1), [&](int64_t) { return powers; });
    cpu::Activate({}, values, values, count, out.view().as<float>());
    ExpectRows("silu", out, Tolerance(1), [&](int64_t) { return silus; });
    EXPECT_TRUE(std::isnan(cpu::Exponentials(values, count, NAN, 1, out.view().as<float>())));
  }
};

TEST_F(CpuTest, EveryInstructionSetOfThisMachine) {
  // Dispatch takes the best compiled set that is allowed, and falls back on the portable one.
  for (int64_t allowed = hwy::SupportedTargets(); allowed != 0; allowed &= allowed - 1) {
    SCOPED_TRACE(hwy::TargetName(allowed & -allowed));
    hwy::SetSupportedTargetsForTest(allowed);
    for (int round = 0; round < 40; ++round) {
      const int rows = 1 + Below(14);
      const int in = 1 + Below(150);
      CheckProducts(round % 2 == 0 ? DType::kF32 : DType::kBF16, rows, in, 8 + Below(20));
      CheckRowFunctions(1 + round);
    }
  }
}

TEST_F(CpuTest, BitsDoNotDependOnTheThreads) {
  const Tensor x = Random(DType::kF32, 200, 1000);
  const Tensor weight = Random(DType::kBF16, 301, 1000);
  Tensor want = Poisoned(DType::kF32, 200, 301);
  Tensor got = Poisoned(DType::kF32, 200, 301);
  MakeCpuBackend({.threads = 1})->Linear({.x = x.view(), .weight = weight.weight(), .out = want.view()});
  backend().Linear({.x = x.view(), .weight = weight.weight(), .out = got.view()});
  want.Download();
  ExpectSameBits("out", got, want, Iota(200));
}

}  // namespace
}  // namespace moiety::testing
