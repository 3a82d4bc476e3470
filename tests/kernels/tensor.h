// A device matrix with a host mirror, surrounded by poison that no kernel may touch.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "core/weight.h"
#include "kernels/device.h"

namespace moiety::testing {

using Row = std::vector<double>;

// kPadded rows keep the alignment of dense ones. kUnaligned rows are aligned to one element only.
enum class Layout { kDense, kPadded, kUnaligned };

// What an I32 holds until it is written. As F32 or BF16 the same bits are NaN.
inline constexpr int32_t kPoison = 0x7fc17fc1;

// Ends the running test if `status` is an error.
void Require(const Status& status);

template <typename T>
T Require(StatusOr<T> result) {
  Require(result.status());
  return std::move(result).value();
}

class Tensor {
 public:
  Tensor() = default;
  // Types other than F32, BF16 and I32 have only bytes(). The mirror starts as poison; the device sees nothing before
  // Upload.
  Tensor(Device& device, DType dtype, int64_t rows, int64_t cols, Layout layout = Layout::kDense);

  const View& view() const { return view_; }
  Weight weight(int64_t count = 1) const { return {view_, count}; }
  int32_t* ints() const { return view_.as<int32_t>(); }
  int64_t rows() const { return view_.rows; }
  int64_t cols() const { return view_.cols; }

  // These read and write the mirror.
  double at(int64_t row, int64_t col) const;
  Row row(int64_t row) const;
  // The product of a row with the first cols() of `x`.
  double Dot(int64_t row, const double* x) const;
  void Set(int64_t row, int64_t col, double value);
  void CopyRow(int64_t row, const Tensor& from, int64_t from_row);
  char* bytes(int64_t row) { return mirror_.data() + Offset(row); }
  const char* bytes(int64_t row) const { return mirror_.data() + Offset(row); }

  // Both wait for the queue. Download fails the test if anything around the matrix has changed.
  void Upload();
  void Download();

 private:
  int64_t Offset(int64_t row) const { return lead_ + row * view_.stride * element_size_; }
  void ExpectPoison(int64_t begin, int64_t end) const;

  Device* device_ = nullptr;
  Buffer buffer_;
  View view_;
  int64_t element_size_ = 0;
  int64_t lead_ = 0;  // Bytes before the first row.
  std::vector<char> mirror_;
};

// The relative error of one rounding to BF16, or of a long sum kept in F32.
double Epsilon(DType dtype);

// Downloads `got` and requires |got - want| <= tolerance * (|want| + the row's root mean square) everywhere.
// Where `want` is NaN, any finite value passes; where its row is empty, anything does.
void ExpectRows(const std::string& name, Tensor& got, double tolerance, const std::function<Row(int64_t)>& want);

// Downloads `got` and compares it, row after row, with `want`.
void ExpectInts(const std::string& name, Tensor& got, const std::vector<int32_t>& want);

// Downloads `got`, whose row r must have the bits of row want_rows[r] in the mirror of `want`.
void ExpectSameBits(const std::string& name, Tensor& got, const Tensor& want, const std::vector<int32_t>& want_rows);

}  // namespace moiety::testing
