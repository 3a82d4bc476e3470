// Fills a weight of any format with random values, for dummy models and tests.
#pragma once

#include <cmath>

#include "core/quantise.h"
#include "kernels/backend.h"

namespace moiety {

// Backend::FillRandom for a weight's values and scales. A quantised weight ignores `fill.mean`: it gets mean 0, and
// about the standard deviation of a plain one. `fill.first` and `fill.row_step` count weights, not bytes, in every
// format.
inline void FillRandomWeight(Backend& backend, Fill fill, const Weight& weight) {
  if (weight.format() == WeightFormat::kFp8) {
    backend.FillRandom({.mean = fill.spread / kLargestE4m3}, weight.scales);
    fill = {fill.key, fill.first, fill.row_step, 0, kLargestE4m3};
  } else if (weight.format() == WeightFormat::kMxfp4) {
    // A uniform distribution of this spread varies as much as random E2M1 codes.
    constexpr float kSpreadOfCodes = 5.07F;
    const float exponent = std::round(std::log2(std::fmax(fill.spread / kSpreadOfCodes, 0x1p-126F)));
    backend.FillRandom({.mean = 127 + exponent}, weight.scales);
    fill = {fill.key, fill.first / 2, fill.row_step / 2, 128, 128};
  } else if (weight.format() == WeightFormat::kInt4) {
    backend.FillRandom({.mean = fill.spread / 8}, weight.scales);  // Random codes spread over 8 to either side.
    const View& words = weight.values;
    const View bytes = {words.data, DType::kU8, words.rows, 4 * words.cols, 4 * words.stride};
    return backend.FillRandom({fill.key, fill.first / 2, fill.row_step / 2, 128, 128}, bytes);
  }
  backend.FillRandom(fill, weight.values);
}

}  // namespace moiety
