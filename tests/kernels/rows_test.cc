// Norm, and the operations that move or combine rows.
#include <cmath>
#include <numeric>

#include "kernels/noise.h"
#include "kernels/random_weight.h"
#include "tests/kernels/adapters.h"
#include "tests/kernels/weights.h"

namespace moiety::testing {
namespace {

struct Shape {
  int rows = 0;
  int cols = 0;
  Layout layout = Layout::kDense;
};

std::vector<Shape> Shapes() {
  return {{0, 36},    {1, 2048},  {2, 36}, {7, 50, Layout::kPadded}, {9, 7168}, {300, 1024, Layout::kPadded},
          {1031, 20}, {3, 18432}, {5, 1}};
}

constexpr Shape kUnaligned = {9, 128, Layout::kUnaligned};

double MeanSquare(const Row& x) { return std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / std::ssize(x); }

Row Plus(Row sum, const Row& x, double scale = 1) {
  for (size_t i = 0; i < sum.size(); ++i) sum[i] += scale * x[i];
  return sum;
}

class NormTest : public KernelTest {
 protected:
  static constexpr float kEps = 0.01F;

  static Row Normed(Row x, double mean_square, const Tensor& weight) {
    for (int64_t i = 0; i < std::ssize(x); ++i) x[i] *= weight.at(0, i) / std::sqrt(mean_square + kEps);
    return x;
  }

  void Check(const Shape& shape, bool with_residual, bool in_place) {
    constexpr float kScale = 0.25;
    SCOPED_TRACE(absl::StrCat(with_residual ? "residual" : "no residual", in_place ? ", in place" : ""));
    Tensor x = Random(activations(), shape.rows, shape.cols, 1, shape.layout);
    Tensor residual = with_residual ? Random(DType::kF32, shape.rows, shape.cols, 1, shape.layout) : Tensor();
    Tensor out = Poisoned(activations(), shape.rows, shape.cols, shape.layout);
    const Tensor weight = RandomScales(shape.cols);
    std::vector<Row> sums(shape.rows);
    for (int r = 0; r < shape.rows; ++r) sums[r] = with_residual ? Plus(residual.row(r), x.row(r), kScale) : x.row(r);
    backend().Norm({.x = x.view(),
                    .residual = residual.view(),
                    .x_scale = with_residual ? kScale : 1,
                    .weight = weight.view(),
                    .eps = kEps,
                    .out = (in_place ? x : out).view()});
    ExpectRows("out", in_place ? x : out, Tolerance(2),
               [&](int64_t r) { return Normed(sums[r], MeanSquare(sums[r]), weight); });
    if (with_residual) ExpectRows("residual", residual, Epsilon(DType::kF32), [&](int64_t r) { return sums[r]; });
  }
};

TEST_P(NormTest, MatchesTheReference) {
  for (const Shape& shape : Shapes()) {
    for (const bool with_residual : {false, true}) {
      Check(shape, with_residual, false);
      Check(shape, with_residual, true);
    }
  }
}

// The weights are too small to survive being added to 1 in BF16.
TEST_P(NormTest, ZeroCentredWeights) {
  const Tensor x = Random(activations(), 3, 50);
  const Tensor weight = Random(weights(), 1, 50, 0.002);
  Tensor out = Poisoned(activations(), 3, 50);
  backend().Norm({.x = x.view(), .weight = weight.view(), .eps = kEps, .out = out.view(), .weight_offset = 1});
  ExpectRows("out", out, Tolerance(1), [&](int64_t r) {
    const double mean_square = MeanSquare(x.row(r));
    return Plus(Normed(x.row(r), mean_square, weight), x.row(r), 1 / std::sqrt(mean_square + kEps));
  });
}

TEST_P(NormTest, AveragesOverRanks) {
  for (const Shape& shape : Shapes()) {
    const std::array<Tensor, 2> x = {Random(activations(), shape.rows, shape.cols, 1, shape.layout),
                                     Random(activations(), shape.rows, shape.cols, 3, shape.layout)};
    const Tensor weight = RandomScales(shape.cols);
    Tensor out = Poisoned(activations(), shape.rows, shape.cols, shape.layout);
    PeerReducer reducer(device());
    reducer.Run([&](int peer) {
      backend().Norm({.x = x[peer].view(),
                      .weight = weight.view(),
                      .eps = kEps,
                      .reduce = &reducer,
                      .ranks = 2,
                      .out = out.view()});
    });
    ExpectRows("out", out, Tolerance(2), [&](int64_t r) {
      return Normed(x[0].row(r), (MeanSquare(x[0].row(r)) + MeanSquare(x[1].row(r))) / 2, weight);
    });
  }
}

TEST_P(NormTest, DeterministicWhateverTheBatch) {
  UseOptions({.deterministic = true});
  for (const int cols : {50, 2048}) {
    const Tensor x = Random(activations(), 300, cols);
    const Tensor weight = RandomScales(cols);
    Tensor whole = Poisoned(activations(), 300, cols);
    backend().Norm({.x = x.view(), .weight = weight.view(), .eps = kEps, .out = whole.view()});
    whole.Download();
    for (const int rows : {1, 9, 130}) {
      Tensor out = Poisoned(activations(), rows, cols);
      backend().Norm({.x = x.view().Rows(rows, rows), .weight = weight.view(), .eps = kEps, .out = out.view()});
      ExpectSameBits("out", out, whole, Iota(rows, rows));
    }
  }
}

TEST_P(NormTest, UnalignedViews) { Check(kUnaligned, true, false); }

MOIETY_ON_EACH_BACKEND_AND_FORMAT(NormTest);

class RowsTest : public KernelTest {
 protected:
  std::vector<int32_t> RandomIndices(int count, int bound) {
    std::vector<int32_t> indices(count);
    for (int32_t& index : indices) index = Below(bound + 2) - 2;
    return indices;
  }

  void CheckSiluMul(const Shape& shape, const Activation& activation = {}) {
    Tensor gate_up = Random(activations(), shape.rows, 2 * shape.cols, 3, shape.layout);
    if (shape.rows > 1 && shape.cols > 1) {
      gate_up.Set(1, 0, -1e4);
      gate_up.Set(0, 0, 200);
      gate_up.Upload();
    }
    Tensor out = Poisoned(activations(), shape.rows, shape.cols, shape.layout);
    backend().SiluMul(gate_up.view(), activation, out.view());
    ExpectRows("SiluMul", out, Tolerance(2), [&](int64_t r) {
      Row y = gate_up.row(r);
      for (int i = 0; i < shape.cols; ++i) y[i] = Activated(activation, y[i], y[shape.cols + i]);
      y.resize(shape.cols);
      return y;
    });
  }

  void CheckGatherRows(const Shape& shape, DType dtype) {
    const Tensor from = Random(dtype, 13, shape.cols, 1, shape.layout);
    const std::vector<int32_t> indices = RandomIndices(shape.rows, 13);
    const Tensor rows = Ints(indices);
    Tensor out = Poisoned(dtype, shape.rows, shape.cols, shape.layout);
    backend().GatherRows(from.view(), rows.ints(), out.view());
    ExpectRows("GatherRows", out, 0,
               [&](int64_t r) { return indices[r] < 0 ? Row(shape.cols) : from.row(indices[r]); });
  }

  void CheckAdd(const Shape& shape) {
    const Tensor x = Random(activations(), shape.rows, shape.cols, 1, shape.layout);
    Tensor out = Random(activations(), shape.rows, shape.cols, 1, shape.layout);
    const Tensor before = Select(out, Iota(shape.rows));
    backend().Add(x.view(), out.view());
    ExpectRows("Add", out, Tolerance(1), [&](int64_t r) { return Plus(before.row(r), x.row(r)); });
  }

  void CheckFillRandom(const Shape& shape, DType dtype) {
    const Fill fill = {.key = 99, .first = int64_t{5} << 32, .row_step = 20011, .mean = 1, .spread = 0.5};
    Tensor out = Poisoned(dtype, shape.rows, shape.cols, shape.layout);
    backend().FillRandom(fill, out.view());
    ExpectRows("FillRandom", out, Epsilon(dtype), [&](int64_t r) {
      Row y(shape.cols, fill.mean);
      for (int c = 0; c < shape.cols; ++c)
        y[c] += fill.spread * UniformNoise(fill.key, fill.first + r * fill.row_step + c);
      return y;
    });
  }
};

TEST_P(RowsTest, SiluMul) {
  for (const Shape& shape : Shapes()) CheckSiluMul(shape);
  CheckSiluMul({9, 100}, {2, 1.702F, 1});
  CheckSiluMul({9, 100}, {3});
}

TEST_P(RowsTest, SiluMulWithoutAGateCanSquareRectifiedValues) {
  const Tensor up = Random(activations(), 9, 100);
  Tensor out = Poisoned(activations(), 9, 100);
  backend().SiluMul(up.view(), {.sharpness = 1e30F}, out.view());
  ExpectRows("SiluMul", out, Tolerance(2), [&](int64_t r) {
    Row y = up.row(r);
    for (double& value : y) value *= std::max(value, 0.0);
    return y;
  });
}

TEST_P(RowsTest, GatherRows) {
  for (const Shape& shape : Shapes()) {
    for (const DType dtype : {DType::kF32, DType::kBF16}) CheckGatherRows(shape, dtype);
  }
}

TEST_P(RowsTest, SumSlices) {
  for (const auto& [rows, cols, layout] : Shapes()) {
    for (const auto& [dtype, slices] : {std::pair{activations(), 1}, {activations(), 4}, {DType::kF32, 3}}) {
      const Tensor from = Random(dtype, slices * rows, cols);
      Tensor out = Poisoned(dtype, rows, cols);
      backend().SumSlices(from.view(), out.view());
      // Sums in F32 and in order leave no freedom.
      Tensor want(device(), dtype, rows, cols);
      for (int i = 0; i < rows * cols; ++i) {
        float sum = 0;
        for (int s = 0; s < slices; ++s) sum += static_cast<float>(from.at(s * rows + i / cols, i % cols));
        want.Set(i / cols, i % cols, sum);
      }
      ExpectSameBits("SumSlices", out, want, Iota(rows));
    }
  }
}

TEST_P(RowsTest, Add) {
  for (const Shape& shape : Shapes()) CheckAdd(shape);
}

TEST_P(RowsTest, Gate) {
  for (const auto& [rows, cols, layout] : Shapes()) {
    Tensor values = Random(activations(), rows, cols, 1, layout);
    const Tensor before = Select(values, Iota(rows));
    const Tensor logits = Random(rows % 2 == 0 ? DType::kF32 : activations(), rows, 1, 3, layout);
    backend().Gate(logits.view(), values.view());
    ExpectRows("Gate", values, Tolerance(1), [&](int64_t r) {
      return Plus(Row(values.cols()), before.row(r), 1 / (1 + std::exp(-logits.at(r, 0))));
    });
  }
}

TEST_P(RowsTest, Scale) {
  for (const auto& [rows, cols, layout] : Shapes()) {
    Tensor values = Random(DType::kF32, rows, cols, 1, layout);
    const Tensor before = Select(values, Iota(rows));
    backend().Scale(0.375, values.view());
    ExpectRows("Scale", values, Epsilon(DType::kF32),
               [&](int64_t r) { return Plus(Row(values.cols()), before.row(r), 0.375); });
  }
}

TEST_P(RowsTest, ScatterInts) {
  for (const int count : {0, 1, 9, 1500}) {
    const std::vector<int32_t> indices = Shuffled(2000);
    std::vector<int32_t> pairs;
    std::vector<int32_t> want(2000, kPoison);
    for (int i = 0; i < count; ++i) {
      want[indices[i]] = i - 1;
      pairs.insert(pairs.end(), {indices[i], i - 1});
    }
    const Tensor updates = Ints(pairs, 2);
    Tensor to = Poisoned(DType::kI32, 2000, 1);
    backend().ScatterInts(updates.view(), to.ints());
    ExpectInts("to", to, want);
  }
}

TEST_P(RowsTest, ResolveTokens) {
  for (const int rows : {0, 1, 9, 1500}) {
    std::vector<int32_t> want = RandomIndices(rows, 3);
    const std::vector<int32_t> ids = RandomIndices(rows, 6);
    Tensor tokens = Ints(want);
    const Tensor sequences = Ints(ids);
    const Tensor last_tokens = Ints(Iota(6, 100));
    backend().ResolveTokens(tokens.view(), sequences.ints(), last_tokens.ints());
    for (int r = 0; r < rows; ++r) {
      if (want[r] < 0 && ids[r] >= 0) want[r] = 100 + ids[r];
    }
    ExpectInts("tokens", tokens, want);
  }
}

TEST_P(RowsTest, RandomPackedWeightsHaveTheSpreadAskedFor) {
  constexpr int kOut = 64;
  constexpr int kIn = 352;
  for (const Packing packing : {Packing{WeightFormat::kFp8, 16}, Packing{WeightFormat::kMxfp4}}) {
    const RandomMatrices matrices(*this, packing, 1, kOut, kIn, 1000);
    FillRandomWeight(backend(), {.key = 3, .row_step = kIn, .spread = 0.04F}, matrices.weight());
    Tensor identity(device(), activations(), kIn, kIn);
    for (int i = 0; i < kIn * kIn; ++i) identity.Set(i / kIn, i % kIn, i / kIn == i % kIn ? 1 : 0);
    identity.Upload();
    Tensor out = Poisoned(DType::kF32, kIn, kOut);
    backend().Linear({.x = identity.view(), .weight = matrices.weight(), .out = out.view()});
    out.Download();
    double sum = 0;
    double squares = 0;
    for (int r = 0; r < kIn; ++r) {
      for (const double value : out.row(r)) {
        sum += value;
        squares += value * value;
      }
    }
    EXPECT_NEAR(sum / (kIn * kOut), 0, 6e-4) << Describe(packing);
    EXPECT_NEAR(std::sqrt(squares / (kIn * kOut)), 0.04 / std::sqrt(3), 1e-3) << Describe(packing);
  }
}

TEST_P(RowsTest, FillRandom) {
  for (const Shape& shape : Shapes()) {
    for (const DType dtype : {DType::kF32, DType::kBF16}) CheckFillRandom(shape, dtype);
  }
}

TEST_P(RowsTest, UnalignedViews) {
  CheckSiluMul(kUnaligned);
  CheckGatherRows(kUnaligned, DType::kBF16);
  CheckAdd(kUnaligned);
  CheckFillRandom(kUnaligned, DType::kBF16);
}

MOIETY_ON_EACH_BACKEND(RowsTest);

}  // namespace
}  // namespace moiety::testing
