#include "tests/kernels/tensor.h"

#include <absl/strings/str_format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <stdexcept>

namespace moiety::testing {
namespace {

constexpr int64_t kGuardBytes = 1024;
constexpr auto kHalfPoison = static_cast<uint16_t>(kPoison);

template <typename T>
T Read(const char* data, int64_t index) {
  T value;
  std::memcpy(&value, data + index * sizeof(T), sizeof(T));
  return value;
}

template <typename T>
void Write(char* data, int64_t index, T value) {
  std::memcpy(data + index * sizeof(T), &value, sizeof(T));
}

template <typename Element>
double DotOf(const Element& element, const double* x, int64_t count) {
  // Four sums, so that large references do not wait on one chain of additions.
  double a = 0;
  double b = 0;
  double c = 0;
  double d = 0;
  int64_t i = 0;
  for (; i + 4 <= count; i += 4) {
    a += element(i) * x[i];
    b += element(i + 1) * x[i + 1];
    c += element(i + 2) * x[i + 2];
    d += element(i + 3) * x[i + 3];
  }
  for (; i < count; ++i) a += element(i) * x[i];
  return a + b + c + d;
}

double RootMeanSquare(const Row& row) {
  double sum = 0;
  int64_t count = 0;
  for (const double value : row) {
    if (!std::isfinite(value)) continue;
    sum += value * value;
    ++count;
  }
  return count == 0 ? 0 : std::sqrt(sum / count);
}

std::string Describe(const std::string& name, const View& view) {
  return absl::StrFormat("%s %s[%d, %d] stride %d", name, NameOf(view.dtype), view.rows, view.cols, view.stride);
}

// Gathers enough about a wrong matrix to tell a tolerance, an indexing fault and a missing write apart.
class Mismatches {
 public:
  void Compare(int64_t row, int64_t col, double got, double want, double allowed) {
    const double error = got == want ? 0 : std::abs(got - want);
    if (std::isfinite(error) && std::isfinite(want)) {
      error_squares_ += error * error;
      want_squares_ += want * want;
    }
    if (std::isnan(want) ? std::isfinite(got) : error <= allowed) return;
    if (std::isfinite(error) && allowed > 0) worst_ = std::max(worst_, error / allowed);
    not_finite_ += std::isfinite(got) ? 0 : 1;
    if (++count_ <= 4) absl::StrAppendFormat(&first_, "\n  [%d, %d] got %.7g, want %.7g", row, col, got, want);
    if (row != last_row_ && ++rows_ <= 12) absl::StrAppend(&row_list_, " ", row);
    last_row_ = row;
    cols_ = {std::min(cols_[0], col), std::max(cols_[1], col)};
  }

  void Report(const std::string& what, double tolerance) const {
    if (count_ == 0) return;
    ADD_FAILURE() << absl::StrFormat(
        "%s: %d wrong (%d not finite) in %d rows (%s; last %d), columns %d..%d; relative error norm %.3g, "
        "tolerance %.3g, worst finite error %.3g times the allowed%s",
        what, count_, not_finite_, rows_, row_list_.substr(1), last_row_, cols_[0], cols_[1],
        std::sqrt(error_squares_ / (want_squares_ + 1e-300)), tolerance, worst_, first_);
  }

 private:
  int64_t count_ = 0;
  int64_t not_finite_ = 0;
  int64_t rows_ = 0;
  int64_t last_row_ = -1;
  std::array<int64_t, 2> cols_ = {INT64_MAX, 0};
  double error_squares_ = 0;
  double want_squares_ = 0;
  double worst_ = 0;
  std::string first_;
  std::string row_list_;
};

}  // namespace

void Require(const Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

Tensor::Tensor(Device& device, DType dtype, int64_t rows, int64_t cols, Layout layout)
    : device_(&device), element_size_(SizeOf(dtype)) {
  const int64_t stride = cols + (layout == Layout::kDense ? 0 : layout == Layout::kPadded ? 24 : 3);
  lead_ = kGuardBytes + (layout == Layout::kUnaligned ? element_size_ : 0);
  const int64_t size = lead_ + rows * stride * element_size_ + kGuardBytes;
  mirror_.resize(size);
  Write(mirror_.data(), 0, kHalfPoison);
  for (int64_t done = 2; done < size; done *= 2)
    std::copy_n(mirror_.data(), std::min(done, size - done), &mirror_[done]);
  buffer_ = Require(device.Allocate(size, MemoryTag::kScratch));
  view_ = {static_cast<char*>(buffer_.get()) + lead_, dtype, rows, cols, stride};
}

double Tensor::at(int64_t row, int64_t col) const {
  if (view_.dtype == DType::kI32) return Read<int32_t>(bytes(row), col);
  return view_.dtype == DType::kF32 ? Read<float>(bytes(row), col) : Bf16ToFloat(Read<uint16_t>(bytes(row), col));
}

Row Tensor::row(int64_t row) const {
  Row values(cols());
  for (int64_t c = 0; c < cols(); ++c) values[c] = at(row, c);
  return values;
}

double Tensor::Dot(int64_t row, const double* x) const {
  const char* data = bytes(row);
  if (view_.dtype == DType::kF32) return DotOf([data](int64_t i) { return Read<float>(data, i); }, x, cols());
  return DotOf([data](int64_t i) { return Bf16ToFloat(Read<uint16_t>(data, i)); }, x, cols());
}

void Tensor::Set(int64_t row, int64_t col, double value) {
  if (view_.dtype == DType::kI32) {
    Write(bytes(row), col, static_cast<int32_t>(value));
  } else if (view_.dtype == DType::kF32) {
    Write(bytes(row), col, static_cast<float>(value));
  } else {
    Write(bytes(row), col, FloatToBf16(static_cast<float>(value)));
  }
}

void Tensor::CopyRow(int64_t row, const Tensor& from, int64_t from_row) {
  std::memcpy(bytes(row), from.bytes(from_row), cols() * element_size_);
}

void Tensor::Upload() {
  const int64_t size = std::ssize(mirror_);
  Require(device_->Synchronize());
  Require(device_->Transfer(View::Dense(mirror_.data(), DType::kU8, 1, size),
                            View::Dense(buffer_.get(), DType::kU8, 1, size)));
}

void Tensor::Download() {
  const int64_t size = std::ssize(mirror_);
  Require(device_->Synchronize());
  Require(device_->Transfer(View::Dense(buffer_.get(), DType::kU8, 1, size),
                            View::Dense(mirror_.data(), DType::kU8, 1, size)));
  int64_t begin = 0;
  for (int64_t r = 0; r < rows() && !::testing::Test::HasFailure(); ++r) {
    ExpectPoison(begin, Offset(r));
    begin = Offset(r) + cols() * element_size_;
  }
  if (!::testing::Test::HasFailure()) ExpectPoison(begin, size);
}

void Tensor::ExpectPoison(int64_t begin, int64_t end) const {
  for (int64_t byte = begin; byte < end; byte += 2) {
    if (Read<uint16_t>(&mirror_[byte], 0) == kHalfPoison) continue;
    ADD_FAILURE() << Describe("written outside", view_) << ", first at element " << (byte - lead_) / element_size_;
    return;
  }
}

double Epsilon(DType dtype) { return dtype == DType::kBF16 ? 0x1p-8 : 0x1p-17; }

void ExpectRows(const std::string& name, Tensor& got, double tolerance, const std::function<Row(int64_t)>& want) {
  got.Download();
  Mismatches mismatches;
  for (int64_t r = 0; r < got.rows(); ++r) {
    const Row row = want(r);
    if (row.empty()) continue;
    ASSERT_EQ(std::ssize(row), got.cols()) << name;
    const double typical = RootMeanSquare(row);
    for (int64_t c = 0; c < got.cols(); ++c) {
      const double allowed = std::isfinite(row[c]) ? tolerance * (std::abs(row[c]) + typical) : 0;
      mismatches.Compare(r, c, got.at(r, c), row[c], allowed);
    }
  }
  mismatches.Report(Describe(name, got.view()), tolerance);
}

void ExpectInts(const std::string& name, Tensor& got, const std::vector<int32_t>& want) {
  ASSERT_EQ(std::ssize(want), got.view().elements()) << name;
  ExpectRows(name, got, 0,
             [&](int64_t r) { return Row(want.begin() + r * got.cols(), want.begin() + (r + 1) * got.cols()); });
}

void ExpectSameBits(const std::string& name, Tensor& got, const Tensor& want, const std::vector<int32_t>& want_rows) {
  ExpectRows(name, got, 0, [&](int64_t r) { return want.row(want_rows[r]); });
}

}  // namespace moiety::testing
