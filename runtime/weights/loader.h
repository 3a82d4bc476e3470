// The one path by which tensors, from disk or from a push, become this rank's weights.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "kernels/backend.h"
#include "runtime/weights/parameter_table.h"

namespace moiety {

// Part of an incoming tensor that this rank needs.
struct Cut {
  const HostTensor* tensor = nullptr;
  Piece piece;
  Region region;
  const Parameter* parameter = nullptr;
  const Parameter* codes = nullptr;  // Of the matrix, if the piece is to be quantised.
};

// Resolves every tensor and checks coverage (all of it if `whole`) and tied copies. Reads no other tensor bytes.
// The cuts point into `tensors`. The rules that skipped something go to `skipped`, if given.
StatusOr<std::vector<Cut>> PlanCuts(const ParameterTable& table, const std::vector<HostTensor>& tensors, bool whole,
                                    std::vector<std::string>* skipped = nullptr);

// Converts rows [first_row, first_row + out.rows) of a cut into host memory `out`, of the region's type and width.
// Refuses what CheckValues does.
Status ReadCut(const Cut& cut, int64_t first_row, View out);

// Refuses NaN, infinity, and scales and indices out of range, naming the tensor. `values` is host memory, as stored.
Status CheckValues(const Parameter& parameter, View values, const std::string& name);

// Writes cuts straight to live memory, on `threads` threads. `progress` gets the bytes of each block, one at a time.
Status WriteCuts(const std::vector<Cut>& cuts, Device& device, int threads,
                 const std::function<void(int64_t)>& progress);

// Refuses unknown, repeated, missing and misshapen tensors. It reads no values, and the table needs no memory yet.
Status CheckCheckpoint(const ParameterTable& table, const TensorSet& checkpoint);
// The checkpoint must have passed that check.
Status LoadCheckpoint(const ParameterTable& table, const TensorSet& checkpoint, Device& device, int threads);

// Random weights, the same under every layout.
Status LoadDummy(const ParameterTable& table, Backend& backend);

}  // namespace moiety
