// The kernels that convert between plain BF16 and 12-bit matrices. block.cuh describes the encoding.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/twelve_bits.h"

namespace moiety::cuda {

// Values of a 12-bit matrix, which are numbered row by row: `runs` runs of `length` values, the first from `first` on,
// and each `stride` after the one before.
struct TwelveBitValues {
  char* blocks = nullptr;  // Of the whole matrix.
  int64_t cols = 0;
  int64_t first = 0;
  int64_t length = 0;
  int64_t runs = 1;
  int64_t stride = 0;

  // Whether they are consecutive and fill whole blocks.
  constexpr bool whole_blocks() const {
    return runs == 1 && first % (kTwelveBitRows * cols) == 0 && length % (kTwelveBitRows * cols) == 0;
  }
};

// The free extensions, as a stack in device memory. Zeroed memory is the state in which all are free, so the pool needs
// no repair after a sleep that discards the weights.
struct ExtensionPool {
  static constexpr int kEachChunk = 32256;
  struct Chunk {
    char extensions[kEachChunk][kExtensionBytes];
    // This chunk's part of the stack. Null stands for the extension with the same index.
    char* stack[kEachChunk];
  };

  Chunk* const* chunks = nullptr;
  int32_t capacity = 0;
  int32_t* used = nullptr;  // The stack's free entries are those from *used on.
};

// One launch may return extensions to the pool or take them, but not both. So writing is up to two passes.
enum class PackPass : uint8_t {
  kCount,   // Writes nothing. Counts the blocks that need an extension and have none.
  kFirst,   // Counts those blocks too, and writes all the others.
  kExtend,  // Writes every block, unless that count is zero. The pool must have room for it.
};

// `to` is one run. The other values of the blocks that it meets are read and written again.
void PackTwelveBits(cudaStream_t stream, PackPass pass, const uint16_t* from, const TwelveBitValues& to,
                    const ExtensionPool& pool, int32_t* count);

// `to` is dense.
void UnpackTwelveBits(cudaStream_t stream, const TwelveBitValues& from, uint16_t* to);

// Loads these kernels now. Loading one at its first launch would wait for all running kernels.
cudaError_t LoadTwelveBitKernels();

}  // namespace moiety::cuda
