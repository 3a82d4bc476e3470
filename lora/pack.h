// Gathers and converts an adapter's factors on the host, into the bytes that are then copied to an adapter slot.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "lora/layout.h"

namespace moiety {

// Blocks that follow one another in device memory, with nothing but alignment between them.
struct Batch {
  std::span<const Block> blocks;

  uintptr_t address() const { return blocks.front().address; }
  int64_t bytes() const { return static_cast<int64_t>(blocks.back().address - address()) + blocks.back().bytes(); }
};

// Groups blocks into batches of at most `limit` bytes. A larger block becomes a batch of its own.
std::vector<Batch> MakeBatches(std::span<const Block> blocks, int64_t limit);

// Writes all batch.bytes() of `out`, which is aligned for a float.
void Pack(const Batch& batch, std::byte* out);

}  // namespace moiety
