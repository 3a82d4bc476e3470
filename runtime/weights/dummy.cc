// Random weights, for --load-format dummy.
#include <algorithm>

#include "kernels/noise.h"
#include "kernels/random_weight.h"
#include "runtime/weights/loader.h"

namespace moiety {
namespace {

// A row's indices are distinct, and all are used equally often.
Status FillIndices(const Parameter& parameter, View live, Device& device) {
  std::vector<int32_t> indices(live.elements());
  for (int64_t i = 0; i < live.elements(); ++i) indices[i] = static_cast<int32_t>(i % parameter.limit);
  return device.Transfer(View::Dense(indices.data(), DType::kI32, live.rows, live.cols), live);
}

void FillRegion(const Parameter& parameter, const Region& region, uint64_t key, Backend& backend) {
  const Weight& weight = parameter.storage->weight;
  const int64_t inputs_per_element = weight.in() / weight.values.cols;
  const Fill fill{.key = key,
                  .first = (region.rows.begin * parameter.total_cols() + region.cols.begin) * inputs_per_element,
                  .row_step = parameter.total_cols() * inputs_per_element,
                  .mean = parameter.mean,
                  .spread = parameter.spread};
  if (!weight.packed()) return backend.FillRandom(fill, region.live);
  const int64_t row = (region.live.as<char>() - weight.values.as<char>()) / weight.values.stride;
  FillRandomWeight(backend, fill, weight.Rows(row, region.rows.size));
}

}  // namespace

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
