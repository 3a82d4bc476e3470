#include "runtime/sync/checksum.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <map>
#include <unordered_map>

#include "core/text.h"

namespace moiety {
namespace {

constexpr int64_t kBytesAtOnce = 4 << 20;
constexpr uint64_t kGoldenGamma = 0x9e3779b97f4a7c15;

// The output function of SplitMix64. python/moiety/push/checksum.py has the same.
uint64_t Mix(uint64_t value) {
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
  value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
  return value ^ (value >> 31);
}

template <typename Bits>
uint64_t ChecksumAs(View values, const Indexing& indexing) {
  const uint64_t step = static_cast<uint64_t>(indexing.col_step) * kGoldenGamma;
  uint64_t sum = 0;
  for (int64_t row = 0; row < values.rows; ++row) {
    const char* data = values.Rows(row, 1).as<char>();
    uint64_t position = static_cast<uint64_t>(indexing.Of(row, 0) + 1) * kGoldenGamma;
    for (int64_t col = 0; col < values.cols; ++col) {
      Bits bits = 0;
      std::memcpy(&bits, data + col * sizeof(Bits), sizeof(Bits));
      sum += Mix(position + bits);
      position += step;
    }
  }
  return sum;
}

}  // namespace

uint64_t Checksum(View values, const Indexing& indexing) {
  const int64_t size = SizeOf(values.dtype);
  MOIETY_CHECK(size <= 4, "no checksum for ", NameOf(values.dtype));
  return (size == 1 ? ChecksumAs<uint8_t> : size == 2 ? ChecksumAs<uint16_t> : ChecksumAs<uint32_t>)(values, indexing);
}

std::vector<Range> RowBlocks(View matrix) {
  std::vector<Range> blocks;
  if (matrix.elements() == 0) return blocks;
  const int64_t rows = std::max<int64_t>(1, kBytesAtOnce / matrix.Rows(0, 1).bytes());
  for (int64_t row = 0; row < matrix.rows; row += rows) blocks.push_back({row, std::min(rows, matrix.rows - row)});
  return blocks;
}

View ScratchLike(View matrix, Scratch& scratch) {
  scratch.resize(std::max<size_t>(scratch.size(), matrix.bytes()));
  return View::Dense(scratch.data(), matrix.dtype, matrix.rows, matrix.cols);
}

StatusOr<std::vector<MatrixId>> FindMatrices(const ParameterTable& table, const std::vector<std::string>& names) {
  std::vector<MatrixId> all;
  for (int index = 0; index < std::ssize(table.parameters()); ++index) {
    const int experts = std::max(table.parameters()[index].experts, 1);
    for (int expert = 0; expert < experts; ++expert) all.push_back({index, expert});
  }
  if (names.empty()) return all;
  if (names.size() > all.size()) return Invalid(names.size(), " names are more than the model has");

  std::vector<std::string> known;
  std::unordered_map<std::string, MatrixId> by_name;
  for (const MatrixId& id : all) by_name[known.emplace_back(table.parameters()[id.parameter].NameOf(id.expert))] = id;
  std::vector<MatrixId> found;
  for (const std::string& name : names) {
    const auto entry = by_name.find(name);
    if (entry == by_name.end()) {
      return absl::NotFoundError(absl::StrCat("no weight is released as ", Quoted(name), DidYouMean(name, known)));
    }
    found.push_back(entry->second);
  }
  return found;
}

StatusOr<std::vector<RegionChecksum>> ChecksumRegions(const ParameterTable& table, Device& device,
                                                      const std::vector<MatrixId>& matrices,
                                                      const ThreadLimit& thread_limit) {
  struct Block {
    size_t region = 0;
    View live;
    Indexing indexing;
  };
  std::vector<RegionChecksum> regions;
  std::vector<Block> blocks;
  for (int64_t matrix = 0; matrix < std::ssize(matrices); ++matrix) {
    const int64_t cols = table.parameters()[matrices[matrix].parameter].total_cols();
    for (const Region& region : table.Regions(matrices[matrix].parameter, matrices[matrix].expert)) {
      for (const Range& rows : RowBlocks(region.live)) {
        blocks.push_back({regions.size(), region.live.Rows(rows.begin, rows.size),
                          Indexing{0, cols}.From(region.rows.begin + rows.begin, region.cols.begin)});
      }
      regions.push_back({matrix, region.rows, region.cols, region.primary});
    }
  }
  std::vector<Scratch> scratch(thread_limit.threads);
  RETURN_IF_ERROR(ParallelFor(std::ssize(blocks), thread_limit, [&](int thread, int64_t i) {
    const Block& block = blocks[i];
    const View host = ScratchLike(block.live, scratch[thread]);
    RETURN_IF_ERROR(device.Transfer(block.live, host));
    std::atomic_ref(regions[block.region].sum) += Checksum(host, block.indexing);
    return OkStatus();
  }));
  return regions;
}

StatusOr<std::vector<uint64_t>> CombineChecksums(const ParameterTable& table, const std::vector<MatrixId>& matrices,
                                                 const std::vector<std::vector<RegionChecksum>>& ranks) {
  std::vector<uint64_t> sums(matrices.size());
  std::map<std::array<int64_t, 5>, std::pair<uint64_t, size_t>> first_copies;
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    for (const RegionChecksum& region : ranks[rank]) {
      if (region.primary) sums[region.matrix] += region.sum;
      const std::array place{region.matrix, region.rows.begin, region.rows.size, region.cols.begin, region.cols.size};
      const auto [sum, holder] = first_copies.try_emplace(place, region.sum, rank).first->second;
      if (sum == region.sum) continue;
      const MatrixId& id = matrices[region.matrix];
      return absl::DataLossError(absl::StrCat("the copies of ",
                                              Quoted(table.parameters()[id.parameter].NameOf(id.expert)), " on ranks ",
                                              holder, " and ", rank, " differ; push the weights again"));
    }
  }
  return sums;
}

}  // namespace moiety
