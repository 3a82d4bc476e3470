#include "runtime/check/known_data.h"

#include <algorithm>
#include <vector>

#include "kernels/noise.h"

namespace moiety {
namespace {

constexpr int kPeriod = 4099;

View AsBytes(void* data, int64_t bytes) { return View::Dense(data, DType::kU8, 1, bytes); }

}  // namespace

KnownData KnownData::Bytes(uint64_t key) {
  KnownData data;
  for (int i = 0; i < kPeriod; ++i) data.period_.push_back(static_cast<char>(RandomBits(MixBits(key), i)));
  return data;
}

KnownData KnownData::Terms(DType dtype, uint64_t first_key, int count) {
  std::vector<float> sums(kPeriod);
  for (uint64_t key = first_key; key < first_key + count; ++key) {
    for (int i = 0; i < kPeriod; ++i) sums[i] += static_cast<float>(RandomBits(MixBits(key), i) % 3) - 1;
  }
  KnownData data;
  data.period_.resize(kPeriod * SizeOf(dtype));
  Convert(sums.data(), DType::kF32, data.period_.data(), dtype, kPeriod);
  return data;
}

std::string KnownData::Slice(int64_t offset, int64_t bytes) const {
  std::string slice;
  slice.reserve(bytes);
  for (int64_t from = offset % std::ssize(period_); std::ssize(slice) < bytes; from = 0) {
    slice.append(period_, from, bytes - slice.size());
  }
  return slice;
}

Status KnownData::Write(View to, Device& device) const {
  std::string bytes = Slice(0, to.bytes());
  return device.Transfer(AsBytes(bytes.data(), to.bytes()), AsBytes(to.data, to.bytes()));
}

Status KnownData::Expect(View got, Device& device, const std::string& source) const {
  std::string bytes(got.bytes(), '\0');
  RETURN_IF_ERROR(device.Transfer(AsBytes(got.data, got.bytes()), AsBytes(bytes.data(), got.bytes())));
  const std::string wanted = Slice(0, got.bytes());
  if (bytes == wanted) return OkStatus();
  return absl::DataLossError(absl::StrCat("wrong data from ", source, ", first at byte ",
                                          std::ranges::mismatch(bytes, wanted).in1 - bytes.begin(), " of ",
                                          got.bytes()));
}

}  // namespace moiety
