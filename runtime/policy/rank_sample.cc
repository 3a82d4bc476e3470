#include "runtime/policy/rank_sample.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <functional>
#include <span>

#include "core/codes.h"

namespace moiety {
namespace {

// CUDA's strided copies take a row pitch below 2 GiB.
constexpr int64_t kLongestPitch = int64_t{1} << 30;

// The part of a line that lies in one region of this rank's memory.
struct Segment {
  Range range;        // In the whole sample.
  SampleLine stored;  // With rows and columns counted in the parameter's storage.
};

std::vector<Segment> FindSegments(const ParameterTable& table, const SamplePlan& plan, int index) {
  const Parameter& parameter = table.parameters()[index];
  const View values = parameter.storage->weight.values;
  const int inputs = InputsPerElement(parameter.format());
  struct Held {
    Region region;
    int expert = 0;
  };
  std::vector<Held> held;
  for (int expert = 0; expert < std::max(parameter.experts, 1); ++expert) {
    for (const Region& region : table.Regions(index, expert)) {
      if (region.primary) held.push_back({region, expert});
    }
  }
  // In the order of their expert slots, the copies of a line are evenly spaced.
  std::sort(held.begin(), held.end(),
            [](const Held& a, const Held& b) { return std::less<>()(a.region.live.data, b.region.live.data); });

  std::vector<Segment> segments;
  int64_t before = 0;  // Elements of a matrix in earlier lines.
  for (const SampleLine& line : plan.lines(index)) {
    for (const auto& [region, expert] : held) {
      const int64_t row = std::max(line.row, region.rows.begin);
      const int64_t col = std::max(line.col, region.cols.begin * inputs);
      const int64_t rows = std::min(line.row + (line.vertical ? line.count : 1), region.rows.end()) - row;
      const int64_t cols = std::min(line.col + (line.vertical ? 1 : line.count), region.cols.end() * inputs) - col;
      if (rows <= 0 || cols <= 0) continue;
      const int64_t corner = (region.live.as<char>() - values.as<char>()) / SizeOf(values.dtype);
      const int64_t skipped = (row - line.row) + (col - line.col);
      segments.push_back({.range = {plan.RangeOf(index, expert).begin + before + skipped, rows * cols},
                          .stored = {.row = corner / values.stride + row - region.rows.begin,
                                     .col = (corner % values.stride - region.cols.begin) * inputs + col,
                                     .count = rows * cols,
                                     .vertical = line.vertical}});
    }
    before += line.count;
  }
  return segments;
}

// A matrix each of whose elements stands for a block of weights: the values or codes, or the scales.
struct BlockMatrix {
  View view;
  int64_t block_rows = 1;
  int64_t block_cols = 1;

  // Among the elements that a line touches, the position of the one that stands for its weight number `i`.
  int64_t PositionOf(const SampleLine& line, int64_t i) const {
    return line.vertical ? (line.row + i) / block_rows - line.row / block_rows
                         : (line.col + i) / block_cols - line.col / block_cols;
  }
  View TouchedBy(const SampleLine& line) const {
    const int64_t count = PositionOf(line, line.count - 1) + 1;
    return view.Rows(line.row / block_rows, line.vertical ? count : 1)
        .Cols(line.col / block_cols, line.vertical ? 1 : count);
  }
};

// Extends `joined` by `next` as a further row, if that keeps its rows evenly spaced.
bool AppendRow(View& joined, View next) {
  if (next.rows != 1 || next.cols != joined.cols) return false;
  const int64_t distance = next.as<char>() - joined.Rows(joined.rows - 1, 1).as<char>();
  const int64_t stride = distance / SizeOf(next.dtype);
  if (stride < next.cols || distance > kLongestPitch || (joined.rows > 1 && stride != joined.stride)) return false;
  joined.stride = stride;
  ++joined.rows;
  return true;
}

// The elements that the segments touch, one segment after the other, fetched in as few copies as their spacing allows.
StatusOr<std::vector<std::byte>> Download(const BlockMatrix& matrix, std::span<const Segment> segments,
                                          Device& device) {
  std::vector<View> copies;
  int64_t bytes = 0;
  for (const Segment& segment : segments) {
    const View touched = matrix.TouchedBy(segment.stored);
    if (copies.empty() || !AppendRow(copies.back(), touched)) copies.push_back(touched);
    bytes += touched.bytes();
  }
  std::vector<std::byte> host(bytes);
  std::byte* next = host.data();
  for (const View& from : copies) {
    RETURN_IF_ERROR(device.Transfer(from, View::Dense(next, from.dtype, from.rows, from.cols)));
    next += from.bytes();
  }
  return host;
}

template <typename T>
T ElementAt(const std::byte* data, int64_t index) {
  T value = {};
  std::memcpy(&value, data + index * sizeof(T), sizeof(T));
  return value;
}

struct Interval {
  float lowest = 0;
  float highest = 0;
};

// INT4 quantisers round their scale to BF16, and some the scaled value too.
std::vector<Interval> IntervalsOfInt4() {
  std::vector<Interval> intervals;
  for (int code = -kInt4Zero; code < kInt4Zero; ++code) {
    const auto value = static_cast<float>(code);
    const float reach = 0.5F + (std::abs(value) + 0.5F) * 0x1p-7F;
    intervals.push_back({value - reach, value + reach});
  }
  return intervals;
}

// For each code of a format, the values that quantise to it when the scale is 1.
std::vector<Interval> IntervalsOfCodes(WeightFormat format) {
  if (format == WeightFormat::kInt4) return IntervalsOfInt4();
  const bool fp8 = format == WeightFormat::kFp8;
  const auto decode = fp8 ? E4m3ToFloat : E2m1ToFloat;
  const int sign_bit = fp8 ? 0x80 : 0x8;
  const int largest_code = fp8 ? 0x7e : 0x7;
  // The usual MXFP4 quantiser rounds a scale down, and so clips values of up to 8 to the largest code, 6.
  const float ceiling = fp8 ? 464 : 8;
  // An FP8 quantiser may round its scale, and the scaled value, to BF16.
  const float slack = fp8 ? 1 + 0x1p-7F : 1;
  std::vector<Interval> intervals(2 * static_cast<size_t>(sign_bit));
  for (int code = 0; code <= largest_code; ++code) {
    const float above = (code < largest_code ? (decode(code) + decode(code + 1)) / 2 : ceiling) * slack;
    const float below = code > 0 ? (decode(code - 1) + decode(code)) / 2 / slack : -above;
    intervals[code] = {below, above};
    intervals[code + sign_bit] = {-above, -below};
  }
  return intervals;
}

float ScaleAt(const std::byte* scales, DType dtype, int64_t index) {
  if (dtype == DType::kF32) return ElementAt<float>(scales, index);
  if (dtype == DType::kBF16) return Bf16ToFloat(ElementAt<uint16_t>(scales, index));
  return E8m0ToFloat(ElementAt<uint8_t>(scales, index));
}

Status ReadPlain(View values, std::span<const Segment> segments, Device& device, RankSample& sample) {
  ASSIGN_OR_RETURN(const std::vector<std::byte> host, Download({values}, segments, device));
  std::vector<float> floats(host.size() / SizeOf(values.dtype));
  if (values.dtype == DType::kI32) {
    for (int64_t i = 0; i < std::ssize(floats); ++i) floats[i] = static_cast<float>(ElementAt<int32_t>(host.data(), i));
  } else {
    Convert(host.data(), values.dtype, floats.data(), DType::kF32, std::ssize(floats));
  }
  sample.lowest.insert(sample.lowest.end(), floats.begin(), floats.end());
  sample.highest.insert(sample.highest.end(), floats.begin(), floats.end());
  return OkStatus();
}

Status ReadQuantised(const Weight& weight, std::span<const Segment> segments, Device& device, RankSample& sample) {
  const int inputs = InputsPerElement(weight.format());
  const std::vector<Interval> intervals = IntervalsOfCodes(weight.format());
  const BlockMatrix codes{weight.values, 1, inputs};
  const BlockMatrix scales{weight.scales, weight.scale_rows, GroupSize(weight.format())};
  ASSIGN_OR_RETURN(const std::vector<std::byte> host_codes, Download(codes, segments, device));
  ASSIGN_OR_RETURN(const std::vector<std::byte> host_scales, Download(scales, segments, device));
  const std::byte* next_codes = host_codes.data();
  const std::byte* next_scales = host_scales.data();
  for (const Segment& segment : segments) {
    const SampleLine& line = segment.stored;
    for (int64_t i = 0; i < line.count; ++i) {
      const int64_t place = (line.col + (line.vertical ? 0 : i)) % inputs;  // Within its element.
      const int byte =
          ElementAt<uint8_t>(next_codes, codes.PositionOf(line, i) * SizeOf(weight.values.dtype) + place / 2);
      const Interval interval = intervals[inputs == 1 ? byte : byte >> place % 2 * 4 & 0xf];
      const float scale = ScaleAt(next_scales, weight.scales.dtype, scales.PositionOf(line, i));
      sample.lowest.push_back(std::min(interval.lowest * scale, interval.highest * scale));
      sample.highest.push_back(std::max(interval.lowest * scale, interval.highest * scale));
    }
    next_codes += codes.TouchedBy(line).bytes();
    next_scales += scales.TouchedBy(line).bytes();
  }
  return OkStatus();
}

}  // namespace

StatusOr<RankSample> ReadRankSample(const ParameterTable& table, const SamplePlan& plan, Device& device) {
  RankSample sample;
  for (int index = 0; index < std::ssize(table.parameters()); ++index) {
    if (plan.lines(index).empty()) continue;
    const std::vector<Segment> segments = FindSegments(table, plan, index);
    const Weight& weight = table.parameters()[index].storage->weight;
    RETURN_IF_ERROR(weight.packed() ? ReadQuantised(weight, segments, device, sample)
                                    : ReadPlain(weight.values, segments, device, sample));
    for (const Segment& segment : segments) sample.ranges.push_back(segment.range);
  }
  return sample;
}

}  // namespace moiety
