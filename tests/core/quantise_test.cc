#include "core/quantise.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <vector>

namespace moiety {
namespace {

// A packed matrix in host memory.
class HostWeight {
 public:
  HostWeight(WeightFormat format, int64_t rows, int64_t in, int scale_rows)
      : codes_(rows * in), scales_(rows * ScaleCols(format, in)) {
    weight_ = {View::Dense(codes_.data(), CodeType(format), rows, CodeCols(format, in)), 1,
               View::Dense(scales_.data(), ScaleType(format), CeilDiv(rows, scale_rows), ScaleCols(format, in)),
               scale_rows};
  }

  std::vector<float> RoundTrip(std::vector<float> values, bool power_of_two) const {
    Quantise(View::Dense(values.data(), DType::kF32, weight_.out(), weight_.in()), weight_, power_of_two);
    for (int64_t r = 0; r < weight_.out(); ++r) DequantiseRow(weight_, r, &values[r * weight_.in()]);
    return values;
  }
  const std::vector<uint8_t>& codes() const { return codes_; }

 private:
  std::vector<uint8_t> codes_;
  std::vector<float> scales_;
  Weight weight_;
};

TEST(QuantiseTest, E4m3RoundsToTheNearestCodeWithTiesToEven) {
  EXPECT_EQ(E4m3ToFloat(0x01), 0x1p-9F);
  EXPECT_EQ(E4m3ToFloat(0x38), 1);
  EXPECT_EQ(E4m3ToFloat(0xfe), -448);
  for (uint8_t code = 0; code < 0x7e; ++code) {
    const float middle = (E4m3ToFloat(code) + E4m3ToFloat(code + 1)) / 2;
    EXPECT_EQ(FloatToE4m3(-E4m3ToFloat(code)), code | 0x80);
    EXPECT_EQ(FloatToE4m3(std::nextafter(middle, 0.0F)), code);
    EXPECT_EQ(FloatToE4m3(middle), code + code % 2);
    EXPECT_EQ(FloatToE4m3(std::nextafter(middle, 1e3F)), code + 1);
  }
  EXPECT_EQ(FloatToE4m3(1e9), 0x7e);
  EXPECT_TRUE(std::isnan(E4m3ToFloat(FloatToE4m3(NAN))));
}

TEST(QuantiseTest, Mxfp4PutsEvenInputsInLowNibbles) {
  std::vector<float> values = {0.5, -6, 0.25, 0.75, 2.5, 5, 3.5, -1.5};
  values.resize(kMxfp4Group);
  const HostWeight packed(WeightFormat::kMxfp4, 1, kMxfp4Group, 1);
  packed.RoundTrip(values, true);
  EXPECT_EQ(std::vector(packed.codes().begin(), packed.codes().begin() + 4),
            (std::vector<uint8_t>{0xf1, 0x20, 0x64, 0xb6}));
}

TEST(QuantiseTest, Int4UsesMinusEightOnlyForValuesThatAreCodesAlready) {
  std::vector<float> values = {-7, 7, 0.5, 1.5, -2.5, 3.4F, 0, 1};
  values.resize(kInt4Group);
  values.insert(values.end(), {-4, 3.5, 0.5, -1});
  values.resize(size_t{2} * kInt4Group);
  const HostWeight packed(WeightFormat::kInt4, 1, std::ssize(values), 1);
  const std::vector<float> rounded = packed.RoundTrip(values, false);
  EXPECT_EQ(std::vector(packed.codes().begin(), packed.codes().begin() + 4),
            (std::vector<uint8_t>{0xf1, 0xa8, 0xb6, 0x98}));
  EXPECT_TRUE(std::equal(values.begin() + kInt4Group, values.end(), rounded.begin() + kInt4Group));
}

TEST(QuantiseTest, ErrorsAreBoundedAndPackingAgainLosesNothing) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 24; ++trial) {
    const bool fp8 = trial % 3 > 0;
    const bool power_of_two = trial % 3 < 2;
    const int64_t rows = 1 + static_cast<int64_t>(random() % 200);
    const int64_t in = (fp8 ? 29 : 32) * (1 + static_cast<int64_t>(random() % 11));
    const float range = std::ldexp(1.3F, trial - 16);
    std::vector<float> values(rows * in);  // The first row stays zero.
    for (int64_t i = in; i < rows * in; ++i) values[i] = std::uniform_real_distribution(-range, range)(random);
    const HostWeight packed(fp8 ? WeightFormat::kFp8 : WeightFormat::kMxfp4, rows, in, fp8 ? 1 << trial % 8 : 1);
    const std::vector<float> once = packed.RoundTrip(values, power_of_two);
    const std::vector<float> twice = packed.RoundTrip(once, power_of_two);
    for (size_t i = 0; i < values.size(); ++i) {
      ASSERT_NEAR(once[i], values[i], range / (fp8 ? 16 : 4)) << "trial " << trial << ", element " << i;
      ASSERT_NEAR(twice[i], once[i], power_of_two ? 0 : range * 0x1p-22) << "trial " << trial << ", element " << i;
    }
  }
}

TEST(QuantiseTest, FindsCodesAndScalesThatKernelsCannotUse) {
  const std::vector<uint8_t> bytes = {0, 0x7e, 159, 160, 0xff};
  EXPECT_TRUE(AllCodesFinite(bytes.data(), 4));
  EXPECT_FALSE(AllCodesFinite(bytes.data(), 5));
  EXPECT_TRUE(AllScalesUsable(bytes.data(), DType::kF8E8M0, 3));
  EXPECT_FALSE(AllScalesUsable(bytes.data(), DType::kF8E8M0, 4));
  for (const float scale : {0.0F, -1.0F, kLargestScale}) EXPECT_TRUE(AllScalesUsable(&scale, DType::kF32, 1));
  for (const float scale : {NAN, -2 * kLargestScale}) EXPECT_FALSE(AllScalesUsable(&scale, DType::kF32, 1));
}

}  // namespace
}  // namespace moiety
