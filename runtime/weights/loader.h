// Copies tensors into this rank's weights. A checkpoint and a push both go this way: PlanCuts decides which rectangles
// of which tensors the rank needs, and WriteCuts converts them and writes them to the device.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "kernels/backend.h"
#include "runtime/weights/parameter_table.h"

namespace moiety {

// A rectangle of an incoming tensor, and the region of this rank's memory that it fills.
struct Cut {
  const HostTensor* tensor = nullptr;
  Piece piece;
  Region region;
  const Parameter* parameter = nullptr;
  const Parameter* codes = nullptr;  // If the piece is to be quantised, the parameter that holds the matrix's codes.
};

// Refuses unknown and repeated tensors, tied copies that differ and, if `whole`, missing tensors. It reads the values
// of tied copies only. The cuts point into `tensors`. If `skipped` is given, it gets the reasons for skipping any
// tensor.
StatusOr<std::vector<Cut>> PlanCuts(const ParameterTable& table, const std::vector<HostTensor>& tensors, bool whole,
                                    std::vector<std::string>* skipped = nullptr);

// Converts rows [first_row, first_row + out.rows) of a cut into host memory `out`, of the region's type and width.
// It refuses the values that CheckValues refuses.
Status ReadCut(const Cut& cut, int64_t first_row, View out);

// Refuses NaN, infinity, and scales and indices out of range, naming the tensor. `values` is host memory
// in the stored type.
Status CheckValues(const Parameter& parameter, View values, const std::string& name);

// The error that CheckValues gives for a tensor that fills this parameter.
Status BadValues(const Parameter& parameter, const std::string& name);
// The error for floats that cannot be stored or quantised as `stored`.
Status NotFinite(const std::string& name, DType stored);

// Writes cuts straight to live memory, on `threads` threads. `progress` is called with the size of each block
// that has been written, by one thread at a time.
Status WriteCuts(const std::vector<Cut>& cuts, Device& device, int threads,
                 const std::function<void(int64_t)>& progress);

// Refuses unknown, repeated, missing and misshapen tensors. It reads no values, and the table needs no memory yet.
Status CheckCheckpoint(const ParameterTable& table, const TensorSet& checkpoint);
// The checkpoint must have passed CheckCheckpoint.
Status LoadCheckpoint(const ParameterTable& table, const TensorSet& checkpoint, Device& device, int threads);

// Fills every parameter with random values, for --load-format dummy. They are the same under every parallel layout.
Status LoadDummy(const ParameterTable& table, Backend& backend);
// LoadDummy draws a parameter's values uniformly from within this distance of their mean.
float DummySpread(const Parameter& parameter);

}  // namespace moiety
