// Random weights, for --load-format dummy. Their sizes are chosen so that activations stay near 1 and routing stays
// near uniform, as benchmarks need.
#include <algorithm>
#include <cmath>

#include "kernels/noise.h"
#include "kernels/random_weight.h"
#include "runtime/weights/loader.h"

namespace moiety {
namespace {

// Sublayers add little to the residual. It then stays as varied as the tokens are, and so does the routing.
constexpr float kOutputGain = 0.25F;
// With fewer experts per token than this, each one's output is scaled down further. Otherwise a single route that
// rounding changes would alter a token's state enough to change its routes in all later layers.
constexpr float kExpertsForFullGain = 8;
constexpr float kPositionBiasSpread = 0.1F;
constexpr float kVectorSpread = 0.01F;

// The root mean square of a projection's outputs, for inputs whose root mean square is 1.
float Gain(const Parameter& parameter) {
  if (parameter.purpose != Purpose::kOutputProjection) return 1;
  if (parameter.experts == 0) return kOutputGain;
  const float share = std::min(1.0F, static_cast<float>(parameter.experts_per_token) / kExpertsForFullGain);
  return kOutputGain * share * share;
}

// Counts up modulo the limit, so that the indices in a row are distinct and all are used equally often.
Status FillIndices(const Parameter& parameter, View live, Device& device) {
  std::vector<int32_t> indices(live.elements());
  for (int64_t i = 0; i < live.elements(); ++i) indices[i] = static_cast<int32_t>(i % parameter.limit);
  return device.Transfer(View::Dense(indices.data(), DType::kI32, live.rows, live.cols), live);
}

void FillRegion(const Parameter& parameter, const Region& region, uint64_t key, Backend& backend) {
  const Weight& weight = parameter.storage->weight;
  const int64_t inputs_per_element = InputsPerElement(weight.format());
  const Fill fill{.key = key,
                  .first = (region.rows.begin * parameter.total_cols() + region.cols.begin) * inputs_per_element,
                  .row_step = parameter.total_cols() * inputs_per_element,
                  .mean = parameter.purpose == Purpose::kNormWeight ? 1.0F : 0.0F,
                  .spread = DummySpread(parameter)};
  if (!weight.packed()) return backend.FillRandom(fill, region.live);
  const int64_t row = (region.live.as<char>() - weight.values.as<char>()) / weight.values.Rows(0, 1).bytes();
  FillRandomWeight(backend, fill, weight.Rows(row, region.rows.size));
}

}  // namespace

// Values that are uniform within sqrt(3) of their mean have a variance of 1.
float DummySpread(const Parameter& parameter) {
  switch (parameter.purpose) {
    case Purpose::kNormWeight:
    case Purpose::kVector:
      return kVectorSpread;
    case Purpose::kPositionBias:
      return kPositionBiasSpread;
    case Purpose::kEmbedding:
      return std::sqrt(3.0F);
    case Purpose::kProjection:
    case Purpose::kOutputProjection:
      break;
  }
  return Gain(parameter) * std::sqrt(3.0F / static_cast<float>(parameter.total_inputs()));
}

Status LoadDummy(const ParameterTable& table, Backend& backend) {
  for (int index = 0; index < std::ssize(table.parameters()); ++index) {
    const Parameter& parameter = table.parameters()[index];
    if (parameter.role == Role::kScales) continue;  // Filled with their codes.
    if (parameter.role == Role::kIndices) {
      RETURN_IF_ERROR(FillIndices(parameter, parameter.storage->weight.values, backend.device()));
      continue;
    }
    uint64_t key = 0;
    for (const char letter : parameter.name) key = RandomBits(key, static_cast<unsigned char>(letter));
    for (int expert = 0; expert < std::max(parameter.experts, 1); ++expert) {
      for (const Region& region : table.Regions(index, expert))
        FillRegion(parameter, region, RandomBits(key, expert), backend);
    }
  }
  return backend.device().Synchronize();
}

}  // namespace moiety
