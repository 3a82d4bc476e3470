// Gathering and converting blocks into the bytes that a slot holds.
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

// Each has at most `limit` bytes, unless it is one block.
std::vector<Batch> MakeBatches(std::span<const Block> blocks, int64_t limit);

// Writes all batch.bytes() of `out`, which is aligned for a float.
void Pack(const Batch& batch, std::byte* out);

}  // namespace moiety
