#include "tests/kernels/fixture.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numeric>
#include <string_view>

#include "kernels/noise.h"

namespace moiety::testing {
namespace {

constexpr uint64_t kSeed = 20;

}  // namespace

void Rig::Open(const Variant& variant, const BackendOptions& options) {
  variant_ = variant;
  options_ = options;
  options_.threads = 3;  // An odd number of threads cuts work unevenly.
  const char* kernels = std::getenv("MOIETY_TEST_KERNELS");
  options_.portable_kernels = kernels != nullptr && std::string_view(kernels) == "portable";
  backend_.reset();
  backend_ = variant.gpu ? Require(MakeCudaBackend(options_)) : MakeCpuBackend(options_);
}

int Rig::Below(int64_t bound) { return static_cast<int>(RandomBits(kSeed, draws_++) % bound); }

double Rig::Noise() { return std::sqrt(3.0) * UniformNoise(kSeed, draws_++); }

std::vector<int32_t> Rig::Shuffled(int count) {
  std::vector<int32_t> values = Iota(count);
  for (int i = count - 1; i > 0; --i) std::swap(values[i], values[Below(i + 1)]);
  return values;
}

Tensor Rig::Poisoned(DType dtype, int64_t rows, int64_t cols, Layout layout) {
  Tensor tensor(device(), dtype, rows, cols, layout);
  tensor.Upload();
  return tensor;
}

Tensor Rig::Random(DType dtype, int64_t rows, int64_t cols, double deviation, Layout layout) {
  // Drawing every value of a real-size weight would take most of the suite's time, so rows are windows on a pool.
  const int64_t windows = std::min<int64_t>(rows * cols, 1 << 16);
  std::vector<float> drawn(windows + cols);
  for (float& value : drawn) value = static_cast<float>(deviation * Noise());
  const int64_t size = SizeOf(dtype);
  std::vector<char> pool(drawn.size() * size);
  Convert(drawn.data(), DType::kF32, pool.data(), dtype, std::ssize(drawn));

  Tensor tensor(device(), dtype, rows, cols, layout);
  for (int64_t r = 0; r < rows; ++r) {
    const int64_t start = windows == rows * cols ? r * cols : Below(windows);
    std::copy_n(pool.data() + start * size, cols * size, tensor.bytes(r));
  }
  tensor.Upload();
  return tensor;
}

Tensor Rig::RandomWeight(int64_t rows, int64_t cols) { return Random(weights(), rows, cols, 1 / std::sqrt(cols)); }

Tensor Rig::RandomScales(int64_t cols) {
  Tensor tensor(device(), weights(), 1, cols);
  for (int64_t c = 0; c < cols; ++c) tensor.Set(0, c, 1 + 0.25 * Noise());
  tensor.Upload();
  return tensor;
}

Tensor Rig::Ints(const std::vector<int32_t>& values, int64_t cols) {
  Tensor tensor(device(), DType::kI32, std::ssize(values) / cols, cols);
  for (int64_t i = 0; i < std::ssize(values); ++i) tensor.Set(i / cols, i % cols, values[i]);
  tensor.Upload();
  return tensor;
}

Tensor Rig::Select(const Tensor& from, const std::vector<int32_t>& rows, Layout layout) {
  Tensor tensor(device(), from.view().dtype, std::ssize(rows), from.cols(), layout);
  for (int64_t r = 0; r < tensor.rows(); ++r) {
    if (rows[r] >= 0) tensor.CopyRow(r, from, rows[r]);
  }
  tensor.Upload();
  return tensor;
}

void KernelTest::SetUp() {
  if (GetParam().gpu) {
    const StatusOr<int> gpus = CountGpus();
    if (!gpus.ok()) GTEST_SKIP() << gpus.status().message();
  }
  Open(GetParam());
}

std::vector<int32_t> Iota(int count, int first) {
  std::vector<int32_t> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

std::string VariantName(const ::testing::TestParamInfo<Variant>& info) { return NameOf(info.param.weights); }

void PrintTo(const Variant& variant, std::ostream* out) { *out << (variant.gpu ? "CUDA" : "CPU"); }

}  // namespace moiety::testing
