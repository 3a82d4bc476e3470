// Sample, for rows whose seed has yet to take in the last token.
#include "kernels/noise.h"
#include "tests/kernels/fixture.h"

namespace moiety::testing {
namespace {

class SeedTest : public KernelTest {};

TEST_P(SeedTest, TheDeviceAddsTheLastTokenAsTheHostWould) {
  constexpr int kRows = 40;
  constexpr int kVocabulary = 5003;
  // With equal logits the noise alone picks the token.
  Tensor logits(device(), DType::kF32, kRows, kVocabulary);
  for (int r = 0; r < kRows; ++r) {
    for (int t = 0; t < kVocabulary; ++t) logits.Set(r, t, 0);
  }
  const std::vector<int32_t> sequences = Shuffled(kRows);
  std::vector<int32_t> last_tokens(kRows);
  std::vector<SampleRow> by_device;
  std::vector<SampleRow> by_host;
  for (int r = 0; r < kRows; ++r) {
    const int32_t position = 1 + Below(5000);
    const int32_t token = last_tokens[sequences[r]] = Below(kVocabulary);
    const uint64_t seed = RandomBits(1, r);
    by_device.push_back({{.seed = seed}, sequences[r], position, 1});
    by_host.push_back({{.seed = SeedAfter(seed, position - 1, token)}, sequences[r], position, 0});
  }

  const auto draw = [&](const std::vector<SampleRow>& rows) {
    logits.Upload();
    const Tensor described = Structs(rows);
    const Tensor last = Ints(last_tokens);
    const Tensor logprobs = Poisoned(DType::kF32, kRows, 1);
    Tensor tokens = Poisoned(DType::kI32, kRows, 1);
    backend().Sample({.logits = logits.view(),
                      .rows = described.view().as<SampleRow>(),
                      .last_tokens = last.ints(),
                      .tokens = tokens.ints(),
                      .logprobs = logprobs.view().as<float>()});
    tokens.Download();
    std::vector<int> drawn(kRows);
    for (int r = 0; r < kRows; ++r) drawn[r] = static_cast<int>(tokens.at(r, 0));
    return drawn;
  };
  const std::vector<int> expected = draw(by_host);
  EXPECT_EQ(draw(by_device), expected);
  for (SampleRow& row : by_device) row.seed_lacks_last_token = 0;
  EXPECT_NE(draw(by_device), expected);
}

MOIETY_ON_EACH_BACKEND(SeedTest);

}  // namespace
}  // namespace moiety::testing
