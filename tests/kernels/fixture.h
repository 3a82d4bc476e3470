// The fixture of every kernel test: a fresh back end and seeded inputs.
#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <string>
#include <vector>

#include "kernels/backend.h"
#include "tests/kernels/tensor.h"

namespace moiety::testing {

struct Variant {
  bool gpu = false;
  DType weights = DType::kF32;
};

// Makes inputs for one back end. Every tensor that it returns is already on the device.
class Rig {
 public:
  void Open(const Variant& variant, const BackendOptions& options = {});

  Backend& backend() { return *backend_; }
  Device& device() { return backend_->device(); }
  DType activations() const { return backend_->activation_dtype(); }
  DType weights() const { return variant_.weights; }
  const BackendOptions& options() const { return options_; }
  bool gpu() const { return variant_.gpu; }
  // What `roundings` errors of the activation type add up to at the worst.
  double Tolerance(double roundings) const { return roundings * Epsilon(activations()); }

  int Below(int64_t bound);
  // Mean 0 and variance 1.
  double Noise();
  std::vector<int32_t> Shuffled(int count);

  Tensor Poisoned(DType dtype, int64_t rows, int64_t cols, Layout layout = Layout::kDense);
  Tensor Random(DType dtype, int64_t rows, int64_t cols, double deviation = 1, Layout layout = Layout::kDense);
  // Keeps the variance of what it multiplies.
  Tensor RandomWeight(int64_t rows, int64_t cols);
  // Values near 1, as norm weights have.
  Tensor RandomScales(int64_t cols);
  Tensor Ints(const std::vector<int32_t>& values, int64_t cols = 1);
  // Row r is from[rows[r]], or poison where rows[r] < 0.
  Tensor Select(const Tensor& from, const std::vector<int32_t>& rows, Layout layout = Layout::kDense);

  // The bytes of `values`, as a column of I32.
  template <typename T>
  Tensor Structs(const std::vector<T>& values) {
    Tensor tensor(device(), DType::kI32, values.size() * sizeof(T) / sizeof(int32_t), 1);
    std::copy_n(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T), tensor.bytes(0));
    tensor.Upload();
    return tensor;
  }

 private:
  Variant variant_;
  BackendOptions options_;
  std::unique_ptr<Backend> backend_;
  uint64_t draws_ = 0;
};

class KernelTest : public ::testing::TestWithParam<Variant>, public Rig {
 protected:
  // Opens the back end with default options.
  void SetUp() override;
  // Opens it again with others. No tensor may exist yet.
  void UseOptions(const BackendOptions& options) { Open(GetParam(), options); }
};

std::vector<int32_t> Iota(int count, int first = 0);
std::string VariantName(const ::testing::TestParamInfo<Variant>& info);
void PrintTo(const Variant& variant, std::ostream* out);

}  // namespace moiety::testing

// Defines the suites Cpu/`suite` and Cuda/`suite`. The arguments are the weight types that the CPU runs.
#define MOIETY_INSTANTIATE(suite, ...)                                               \
  INSTANTIATE_TEST_SUITE_P(Cpu, suite, ::testing::Values(__VA_ARGS__), VariantName); \
  INSTANTIATE_TEST_SUITE_P(Cuda, suite, ::testing::Values(Variant{true, DType::kBF16}), VariantName)
#define MOIETY_ON_EACH_BACKEND(suite) MOIETY_INSTANTIATE(suite, Variant{false, DType::kF32})
#define MOIETY_ON_EACH_BACKEND_AND_FORMAT(suite) \
  MOIETY_INSTANTIATE(suite, Variant{false, DType::kF32}, Variant{false, DType::kBF16})
