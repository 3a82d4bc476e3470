// Checksums of weights. A checksum is a sum with one hash for each element, so the checksums of a tensor's shards add
// up to the tensor's, under any layout.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/parallel_for.h"
#include "runtime/sync/manifest.h"
#include "runtime/weights/parameter_table.h"

namespace moiety {

// `values` is host memory, and `indexing` says where its elements lie in the whole tensor.
uint64_t Checksum(View values, const Indexing& indexing);

// Divides a matrix into ranges of rows, each of which fits a core's cache.
std::vector<Range> RowBlocks(View matrix);

// Host memory that belongs to one thread.
using Scratch = std::vector<std::byte>;

// A dense host matrix of the same shape and type, in `scratch`.
View ScratchLike(View matrix, Scratch& scratch);

// One tensor as the released checkpoint names it: a parameter, or one expert of it.
struct MatrixId {
  int parameter = 0;
  int expert = 0;
};

// The matrices that `names` stand for, or all matrices if it is empty. Any thread may call.
StatusOr<std::vector<MatrixId>> FindMatrices(const ParameterTable& table, const std::vector<std::string>& names);

// The checksum of one rank's shard of a matrix.
struct RegionChecksum {
  int64_t matrix = 0;  // An index into the list asked for.
  Range rows;
  Range cols;
  bool primary = false;  // Set on exactly one of the ranks that hold this shard.
  uint64_t sum = 0;
};

// Reads this rank's live weights without delaying steps. Call it within ReadBaseWeights, so that they do not change.
StatusOr<std::vector<RegionChecksum>> ChecksumRegions(const ParameterTable& table, Device& device,
                                                      const std::vector<MatrixId>& matrices,
                                                      const ThreadLimit& thread_limit);

// Adds up all ranks' shards into one checksum per matrix. Returns DATA_LOSS if two copies of a shard differ.
StatusOr<std::vector<uint64_t>> CombineChecksums(const ParameterTable& table, const std::vector<MatrixId>& matrices,
                                                 const std::vector<std::vector<RegionChecksum>>& ranks);

}  // namespace moiety
