// Weight checksums: sums of a hash per element, so that the checksums of any slices add up to the tensor's.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "core/parallel_for.h"
#include "runtime/sync/manifest.h"
#include "runtime/weights/parameter_table.h"

namespace moiety {

// Of host memory.
uint64_t Checksum(View values, const Indexing& indexing);

// Cuts a matrix into runs of rows that fit a core's cache.
std::vector<Range> RowBlocks(View matrix);

// Host memory that belongs to one thread.
using Scratch = std::vector<std::byte>;

// A dense host matrix of the same shape and type, in `scratch`.
View ScratchLike(View matrix, Scratch& scratch);

// One tensor under its released name.
struct MatrixId {
  int parameter = 0;
  int expert = 0;
};

// The matrices that `names` stand for, or all of them. Any thread.
StatusOr<std::vector<MatrixId>> FindMatrices(const ParameterTable& table, const std::vector<std::string>& names);

struct RegionChecksum {
  int64_t matrix = 0;  // An index into the list asked for.
  Range rows;
  Range cols;
  bool primary = false;
  uint64_t sum = 0;
};

// Reads this rank's live weights beside the device's queue. The placement must be frozen.
StatusOr<std::vector<RegionChecksum>> ChecksumRegions(const ParameterTable& table, Device& device,
                                                      const std::vector<MatrixId>& matrices,
                                                      const ThreadLimit& thread_limit);

// Adds up all ranks' regions into one checksum per matrix. Copies of a region that disagree are DATA_LOSS.
StatusOr<std::vector<uint64_t>> CombineChecksums(const ParameterTable& table, const std::vector<MatrixId>& matrices,
                                                 const std::vector<std::vector<RegionChecksum>>& ranks);

}  // namespace moiety
