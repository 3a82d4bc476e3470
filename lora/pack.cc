#include "lora/pack.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <tuple>

namespace moiety {
namespace {

// PEFT interleaves the experts' columns of B, so each element of one expert lies in another cache line, next to those
// of the other experts. Tiles are small enough for these lines to stay cached from one expert to the next.
constexpr int64_t kTileRows = 8;
constexpr int64_t kTileCols = 16;

const std::byte* SourceOf(const Matrix& matrix) {
  return matrix.tensor->data + matrix.offset * SizeOf(matrix.tensor->dtype);
}

void CopyRows(const Block& block, std::byte* out) {
  const Matrix& source = block.source;
  const DType from = source.tensor->dtype;
  if (source.cols == block.width && (source.row_stride == source.cols || source.rows == 1)) {
    Convert(SourceOf(source), from, out, block.dtype, source.rows * source.cols);
  } else {
    const std::byte* in = SourceOf(source);
    const int64_t in_step = source.row_stride * SizeOf(from);
    const int64_t out_step = block.width * SizeOf(block.dtype);
    for (int64_t row = 0; row < source.rows; ++row) {
      Convert(in + row * in_step, from, out + row * out_step, block.dtype, source.cols);
    }
  }
}

// `Bits` is as wide as the source's elements.
template <typename Bits>
void GatherTile(const Block& block, Range rows, Range cols, std::byte* out) {
  const Matrix source = block.source;  // Copies, since a store through std::byte could alias the originals.
  const std::byte* const data = source.tensor->data;
  const int64_t width = block.width;
  const bool converts = source.tensor->dtype != block.dtype;
  const int64_t out_size = converts ? SizeOf(block.dtype) : static_cast<int64_t>(sizeof(Bits));
  const int64_t step = source.col_stride * static_cast<int64_t>(sizeof(Bits));
  for (int64_t row = rows.begin; row < rows.end(); ++row) {
    const int64_t first = source.offset + row * source.row_stride + cols.begin * source.col_stride;
    const std::byte* in = data + first * sizeof(Bits);
    std::byte* to = out + (row * width + cols.begin) * out_size;
    std::array<std::byte, kTileCols * sizeof(Bits)> gathered;
    std::byte* dense = converts ? gathered.data() : to;
#pragma GCC unroll 8
    for (int64_t col = 0; col < cols.size; ++col)
      std::memcpy(dense + col * sizeof(Bits), in + col * step, sizeof(Bits));
    if (converts) Convert(dense, source.tensor->dtype, to, block.dtype, cols.size);
  }
}

// Copies the same tile of all blocks before the next tile, so that interleaved experts are read from memory only once.
// The blocks have one shape, and come from one tensor.
void GatherTogether(std::span<const Block* const> blocks, uintptr_t address, std::byte* out) {
  const Matrix& first = blocks[0]->source;
  const int64_t size = SizeOf(first.tensor->dtype);
  const auto gather = size == 2 ? GatherTile<uint16_t> : size == 4 ? GatherTile<uint32_t> : GatherTile<uint64_t>;
  for (int64_t row = 0; row < first.rows; row += kTileRows) {
    for (int64_t col = 0; col < first.cols; col += kTileCols) {
      const Range rows = {row, std::min(kTileRows, first.rows - row)};
      const Range cols = {col, std::min(kTileCols, first.cols - col)};
      for (const Block* block : blocks) gather(*block, rows, cols, out + (block->address - address));
    }
  }
}

auto KindOf(const Block* block) {
  return std::tuple(reinterpret_cast<uintptr_t>(block->source.tensor), block->source.rows, block->source.cols);
}

}  // namespace

std::vector<Batch> MakeBatches(std::span<const Block> blocks, int64_t limit) {
  std::vector<Batch> batches;
  for (size_t first = 0, end = 0; first < blocks.size(); first = end) {
    for (end = first + 1; end < blocks.size(); ++end) {
      const uintptr_t gap = blocks[end].address - blocks[end - 1].address - blocks[end - 1].bytes();
      if (gap >= kBlockAlignment || Batch{blocks.subspan(first, end + 1 - first)}.bytes() > limit) break;
    }
    batches.push_back({blocks.subspan(first, end - first)});
  }
  return batches;
}

void Pack(const Batch& batch, std::byte* out) {
  std::vector<const Block*> strided;
  std::byte* written = out;
  for (const Block& block : batch.blocks) {
    std::byte* to = out + (block.address - batch.address());
    const bool padded = block.width != block.source.cols;
    std::fill(written, padded ? to + block.bytes() : to, std::byte{0});
    written = to + block.bytes();
    if (block.source.col_stride != 1) {
      strided.push_back(&block);
    } else {
      CopyRows(block, to);
    }
  }
  std::ranges::stable_sort(strided, {}, KindOf);
  for (auto first = strided.begin(), end = first; first != strided.end(); first = end) {
    end = std::find_if(first, strided.end(), [&](const Block* block) { return KindOf(block) != KindOf(*first); });
    GatherTogether({first, end}, batch.address(), out);
  }
  for (const Block& block : batch.blocks) {
    if (block.scale == 1) continue;
    auto* const bias = reinterpret_cast<float*>(out + (block.address - batch.address()));
    for (float& value : std::span(bias, block.width)) value *= block.scale;
  }
}

}  // namespace moiety
