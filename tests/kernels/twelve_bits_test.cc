// BF16 matrices in 12 bits: whatever is written is read back and multiplied bit for bit.
#include "kernels/twelve_bits.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/parallel_for.h"
#include "tests/kernels/fixture.h"

namespace moiety::testing {
namespace {

using Values = std::vector<uint16_t>;

enum class Kind { kTrained, kSomeOutliers, kDeadRows, kMostlyZeros, kAnyBits };
constexpr Kind kKinds[] = {Kind::kTrained, Kind::kSomeOutliers, Kind::kDeadRows, Kind::kMostlyZeros, Kind::kAnyBits};

View HostView(Values& values, const View& like) { return View::Dense(values.data(), like.dtype, like.rows, like.cols); }

class TwelveBitsTest : public KernelTest {
 protected:
  void TearDown() override { buffers_.clear(); }

  View NewMatrix(int64_t rows, int64_t cols) {
    buffers_.push_back(Require(device().AllocateTwelveBits(rows, cols)));
    return View::Dense(buffers_.back().get(), DType::kBF16, rows, cols);
  }
  View NewPlain(int64_t rows, int64_t cols) {
    buffers_.push_back(Require(device().Allocate(2 * rows * cols, MemoryTag::kScratch)));
    return View::Dense(buffers_.back().get(), DType::kBF16, rows, cols);
  }

  // Outliers are zeros of both signs, denormals and tiny normal values. kAnyBits has NaN and infinities too.
  Values Draw(Kind kind, int64_t count) {
    Values values(count);
    for (int64_t i = 0; i < count; ++i) {
      const auto bits = static_cast<uint16_t>(Below(1 << 16));
      const int outlier = bits & std::array{0x8000, 0x807f, 0x9fff}[i % 3];
      values[i] = FloatToBf16(static_cast<float>(0.02 * Noise()));
      if (kind == Kind::kSomeOutliers && Below(300) == 0) values[i] = outlier;
      if (kind == Kind::kDeadRows && i / kTwelveBitCols % 3 == 0) values[i] = bits & (i / 1024 % 2 == 0 ? 0 : 0x83ff);
      if (kind == Kind::kMostlyZeros && Below(4) != 0) values[i] = outlier;
      if (kind == Kind::kAnyBits) values[i] = bits;
    }
    return values;
  }

  void Write(Values values, const View& to) { Require(device().Transfer(HostView(values, to), to)); }
  Values Read(const View& from) {
    Values values(from.bytes() / 2);
    Require(device().Synchronize());
    Require(device().Transfer(from, HostView(values, from)));
    return values;
  }
  void ExpectValues(const View& matrix, const Values& want) {
    const Values got = Read(matrix);
    ASSERT_EQ(got.size(), want.size());
    const auto [wrong, right] = std::ranges::mismatch(got, want);
    ASSERT_TRUE(wrong == got.end()) << "value " << wrong - got.begin() << " is " << std::hex << *wrong << ", not "
                                    << *right;
  }

  std::vector<Buffer> buffers_;
};

TEST_P(TwelveBitsTest, EveryKindOfValuesReplacesEveryOther) {
  const View matrix = NewMatrix(40, 384);
  ExpectValues(matrix, Values(matrix.elements()));
  for (const Kind first : kKinds) {
    for (const Kind second : kKinds) {
      for (const Kind kind : {first, second}) {
        const Values values = Draw(kind, matrix.elements());
        Write(values, matrix);
        ExpectValues(matrix, values);
      }
    }
  }
}

TEST_P(TwelveBitsTest, AnyRunIsWrittenAndAnyRectangleRead) {
  const View matrix = NewMatrix(48, 256);
  const View staged = NewPlain(1, matrix.elements());
  Values mirror(matrix.elements());
  for (int round = 0; round < 200; ++round) {
    const int first = Below(matrix.elements());
    const int count =
        1 + Below(round % 2 == 0 ? matrix.elements() - first : std::min<int64_t>(99, matrix.elements() - first));
    const Values values = Draw(kKinds[Below(std::size(kKinds))], count);
    std::ranges::copy(values, mirror.begin() + first);
    const auto bytes = [](const View& view) { return View::Dense(view.data, DType::kU8, 1, view.bytes()); };
    const View run = matrix.Shaped(1, matrix.elements()).Cols(first, count);
    if (round % 3 == 0) {
      Write(values, run);
    } else {
      Write(values, staged.Cols(0, count));
      const PlannedCopy copy = {bytes(staged.Cols(0, count)), bytes(run)};
      Require(device().MakeRoom({&copy, 1}, 0));
      device().Copy(copy.from, copy.to);
    }
    const Range rows = {Below(40), 1 + Below(8)};
    const Range cols = {Below(200), 1 + Below(56)};
    Values want;
    for (int64_t r = rows.begin; r < rows.end(); ++r) {
      want.insert(want.end(), &mirror[r * 256 + cols.begin], &mirror[r * 256 + cols.end()]);
    }
    ExpectValues(matrix.Rows(rows.begin, rows.size).Cols(cols.begin, cols.size), want);
  }
  ExpectValues(matrix, mirror);
}

TEST_P(TwelveBitsTest, ThreadsWriteRowsOfTheSameBlocks) {
  const View matrix = NewMatrix(240, 512);
  for (const Kind kind : {Kind::kSomeOutliers, Kind::kAnyBits, Kind::kTrained, Kind::kSomeOutliers}) {
    for (const int rows : {3, 8}) {
      Values values = Draw(kind, matrix.elements());
      Require(ParallelFor(matrix.rows / rows, {12}, [&](int, int64_t i) {
        return device().Transfer(HostView(values, matrix).Rows(i * rows, rows), matrix.Rows(i * rows, rows));
      }));
      ExpectValues(matrix, values);
    }
  }
}

TEST_P(TwelveBitsTest, LargeCopiesBetweenMatricesAndFromStridedRows) {
  const View first = NewMatrix(1200, 2048);
  const View second = NewMatrix(1200, 2048);
  const View padded = NewPlain(1200, 2056).Cols(4, 2048);
  const Values values = Draw(Kind::kSomeOutliers, first.elements());
  Write(values, padded);
  Require(device().Transfer(padded, first));
  Require(device().Transfer(first, second));
  Write(Values(values.size()), padded);
  Require(device().Transfer(second, padded));
  ExpectValues(padded, values);
}

TEST_P(TwelveBitsTest, SleepKeepsOrClearsExtensionsToo) {
  const View matrix = NewMatrix(64, 256);
  for (const bool keep : {true, false, true}) {
    Write(Draw(Kind::kAnyBits, matrix.elements()), matrix);
    const Values values = Draw(Kind::kSomeOutliers, matrix.elements());
    Write(values, matrix);
    Require(device().Sleep(MemoryTag::kWeights, keep));
    Require(device().Wake(MemoryTag::kWeights));
    ExpectValues(matrix, keep ? values : Values(values.size()));
  }
}

TEST_P(TwelveBitsTest, RoomThatTheGpuLacksIsRefusedAndNothingIsLost) {
  if (!gpu()) GTEST_SKIP() << "the CPU stores plain BF16";
  const View matrix = NewMatrix(1024, 1024);
  const Values values = Draw(Kind::kSomeOutliers, matrix.elements());
  Write(values, matrix);
  const int64_t times = device().Memory().total_bytes / (matrix.bytes() / 4) + 1;
  const Status refusal = device().MakeRoom(std::vector<PlannedCopy>(times, {.to = matrix}), 0).status();
  EXPECT_TRUE(absl::IsResourceExhausted(refusal) &&
              refusal.message().find("--disable-weight-compression") != std::string::npos)
      << refusal;
  ExpectValues(matrix, values);

  Values worst = Draw(Kind::kAnyBits, matrix.elements());
  const PlannedCopy copy = {HostView(worst, matrix), matrix};
  const int64_t bytes = Require(device().MakeRoom({&copy, 1}, 0));
  EXPECT_GT(bytes, matrix.bytes() / 8);
  EXPECT_LT(bytes, matrix.bytes() / 4);  // Some blocks have their extension already.
  EXPECT_EQ(Require(device().MakeRoom({&copy, 1}, bytes)), 2 * bytes);
  ExpectValues(matrix, values);
  Write(worst, matrix);
  ExpectValues(matrix, worst);
}

// A block lists four outliers. Each copy brings three, so only both together need an extension.
TEST_P(TwelveBitsTest, CopiesThatShareABlockReserveItsExtension) {
  if (!gpu()) GTEST_SKIP() << "the CPU stores plain BF16";
  const View matrix = NewMatrix(kTwelveBitRows, kTwelveBitCols);
  Values values(matrix.elements(), FloatToBf16(1));
  Write(values, matrix);
  const PlannedCopy whole = {HostView(values, matrix), matrix};
  const auto half = [&](int first) { return PlannedCopy{whole.from.Rows(first, 4), matrix.Rows(first, 4)}; };
  std::fill_n(values.begin(), 3, 0);
  EXPECT_EQ(Require(device().MakeRoom({&whole, 1}, 0)), 0);
  std::fill_n(values.rbegin(), 3, 0);
  EXPECT_EQ(Require(device().MakeRoom({&whole, 1}, 0)), kExtensionBytes);
  EXPECT_GE(Require(device().MakeRoom(std::array{half(0), half(4)}, 0)), kExtensionBytes);
}

TEST_P(TwelveBitsTest, RandomValuesAreThoseOfPlainMemory) {
  const View matrix = NewMatrix(gpu() ? 4104 : 16, 2048);
  const View plain = NewPlain(matrix.rows, matrix.cols);
  for (const View& view : {matrix, plain}) backend().FillRandom({.key = 5, .row_step = 4096, .spread = 0.04F}, view);
  ExpectValues(matrix, Read(plain));
}

// Trained weights have 0.014 to 0.017%, and benchmarks may not have it easier.
TEST_P(TwelveBitsTest, RandomValuesHaveAsManyOutliersAsTrainedOnes) {
  const View plain = NewPlain(512, 2048);
  backend().FillRandom({.key = 7, .row_step = plain.cols, .spread = 0.04F}, plain);
  const auto is_outlier = [](uint16_t bits) { return std::abs(Bf16ToFloat(bits)) < 0.04F * 0x1p-17F; };
  EXPECT_GT(std::ranges::count_if(Read(plain), is_outlier), 0.00017 * plain.elements());
}

// Each token picks one input, so each output is one weight, and a wrong outlier shows however small it is.
TEST_P(TwelveBitsTest, EveryKernelMultipliesByTheExactValues) {
  if (!gpu()) GTEST_SKIP() << "the CPU stores plain BF16";
  constexpr int kIn = 1152;
  const View matrix = NewMatrix(2056, kIn);
  Values values = Draw(Kind::kSomeOutliers, matrix.elements());
  for (uint16_t& value : values) value |= (value & 0x7f80) == 0 && (value & 0x7f) != 0 ? 0x0080 : 0;  // No denormals.
  Write(values, matrix);
  for (const int rows : {1, 8, 16, 40, 128, 1800, 4100}) {
    for (const Layout layout : {Layout::kDense, Layout::kUnaligned}) {
      if (layout == Layout::kUnaligned && rows > 8) continue;
      Tensor x(device(), DType::kBF16, rows, kIn, layout);
      std::vector<int> picked(rows);
      for (int r = 0; r < rows; ++r) {
        std::fill_n(x.bytes(r), 2 * kIn, 0);
        x.Set(r, picked[r] = Below(kIn), 1);
      }
      x.Upload();
      Tensor out = Poisoned(DType::kF32, rows, matrix.rows);
      backend().Linear({.x = x.view(), .weight = {matrix}, .out = out.view()});
      ExpectRows("out", out, 0, [&](int64_t r) {
        Row want(matrix.rows);
        for (int64_t c = 0; c < matrix.rows; ++c) want[c] = Bf16ToFloat(values[c * kIn + picked[r]]);
        return want;
      });
    }
  }
}

MOIETY_INSTANTIATE(TwelveBitsTest, Variant{false, DType::kBF16});

}  // namespace
}  // namespace moiety::testing
