#include "runtime/layers/builder.h"

#include <algorithm>

#include "runtime/weights/formats.h"

namespace moiety {
namespace {

constexpr int64_t kNarrowestShare = 32;
// The GPU's fast kernels need a row's length to be a multiple of 8. Shards are aligned to that only if they are at
// least 64 wide, since narrower ones would become too uneven.
constexpr int64_t kPlainRun = 8;
constexpr int64_t kLeastShareToAlign = 8 * kPlainRun;

// Divides `size` values into `count` shards that begin at multiples of `unit`, and returns shard `index`. The first
// shards are the larger ones.
Range UnevenShare(int64_t size, int64_t unit, int64_t index, int64_t count) {
  const int64_t units = CeilDiv(size, unit);
  const auto edge = [&](int64_t i) { return std::min(size, (units / count * i + std::min(i, units % count)) * unit); };
  return {edge(index), edge(index + 1) - edge(index)};
}

// A rank's shard of a packed width: whole blocks of scales or, if there are more ranks than blocks, a part of one
// block. The shard is empty if there are too many ranks even for that.
Range ShareOfBlocks(int64_t width, int64_t block, int rank, int ranks) {
  const int64_t blocks = CeilDiv(width, block);
  if (blocks >= ranks) return UnevenShare(width, block, rank, ranks);
  // A partial last block may have room for fewer ranks than the others.
  const int64_t last_size = width - (blocks - 1) * block;
  const int64_t last_ranks = blocks == 1 ? ranks : std::min(ranks / blocks, CeilDiv(last_size, kNarrowestShare));
  for (int64_t i = 0;; ++i) {
    const Range holders =
        i + 1 == blocks ? Range{ranks - last_ranks, last_ranks} : UnevenShare(ranks - last_ranks, 1, i, blocks - 1);
    if (rank >= holders.end()) continue;
    const Range part =
        UnevenShare(std::min(block, width - i * block), kNarrowestShare, rank - holders.begin, holders.size);
    return {i * block + part.begin, part.size};
  }
}

int64_t TotalSize(const std::vector<Range>& bands) {
  int64_t total = 0;
  for (const Range band : bands) total += band.size;
  return total;
}

template <typename Spec>
int FindOrAppend(std::vector<Spec>& specs, const Spec& spec) {
  const auto index = static_cast<int>(std::ranges::find(specs, spec) - specs.begin());
  if (index == std::ssize(specs)) specs.push_back(spec);
  return index;
}

}  // namespace

MatrixShard WholePart(std::string module, int64_t out, int64_t in) {
  return RowsPart(std::move(module), out, in, {0, out});
}

MatrixShard RowsPart(std::string module, int64_t out, int64_t in, Range rows) {
  return {.modules = {std::move(module)}, .out = out, .in = in, .rows = rows, .cols = {0, in}};
}

MatrixShard ColsPart(std::string module, int64_t out, int64_t in, Range cols) {
  return {.modules = {std::move(module)}, .out = out, .in = in, .rows = {0, out}, .cols = cols};
}

MatrixShard BandsPart(std::string module, int64_t out, int64_t in, std::vector<Range> bands) {
  MatrixShard part = RowsPart(std::move(module), out, in, {0, TotalSize(bands)});
  if (part.rows.size < out) part.bands = std::move(bands);
  return part;
}

Range Builder::Scaled(const StatusOr<Range>& share, int64_t width) {
  status_.Update(share.status());
  const Range units = share.value_or(Range{0, 1});
  return {units.begin * width, units.size * width};
}

Range Builder::Share(int64_t count, int64_t width, const std::string& what) {
  return Scaled(topology().Share(count, what), width);
}

Range Builder::ShareOrRepeat(int64_t count, int64_t width, const std::string& what) {
  return Scaled(topology().ShareOrRepeat(count, what), width);
}

Range Builder::ShareOfWidth(int64_t width, bool routed, const std::string& what) {
  const bool with_shared = routed && table_.placement().experts > config_.moe.experts;
  const int block = std::max(formats_.Group(routed), with_shared ? formats_.Group(/*routed=*/false) : 1);
  const int ranks = topology().tp_size;
  if (block == 1) {
    const Range even = Share(width, 1, what);
    const bool align = width % kPlainRun == 0 && even.size >= kLeastShareToAlign;
    return align ? UnevenShare(width, kPlainRun, topology().tp_rank(), ranks) : even;
  }
  if (CeilDiv(width, kNarrowestShare) < ranks) {
    return Scaled(Invalid(what, " (", width, ") is too small for ", ranks, " tensor-parallel ranks: packed weights ",
                          "are cut in runs of ", kNarrowestShare, "; lower --tensor-parallel-size"),
                  block);
  }
  return ShareOfBlocks(width, block, topology().tp_rank(), ranks);
}

bool Builder::FirstHolder(int64_t share, int64_t total) const {
  const int64_t held = share * topology().tp_size;
  const int64_t holders = held % total == 0 ? held / total : 1;  // Uneven shares are never repeated.
  return topology().dp_rank() == 0 && topology().tp_rank() % holders == 0;
}

Parameter Builder::Vector(const std::string& name, int64_t size, Range share, const Storage& storage) const {
  return {.name = name,
          .shape = {size},
          .rows = {0, 1},
          .cols = share,
          .primary = FirstHolder(share.size, size),
          .storage = &storage,
          .purpose = Purpose::kVector};
}

Parameter Builder::WholeMatrix(const std::string& name, DType dtype, int64_t rows, int64_t cols) {
  return {.name = name,
          .shape = {rows, cols},
          .rows = {0, rows},
          .cols = {0, cols},
          .primary = topology().rank == 0,
          .storage = &table_.AddStorage(dtype, rows, cols)};
}

const Storage& Builder::DeclareNorm(const std::string& module, int64_t size, Range share) {
  const Storage& storage = table_.AddStorage(dtype_, 1, share.size);
  Parameter parameter = Vector(module + ".weight", size, share, storage);
  if (config_.norm_offset == 0) parameter.purpose = Purpose::kNormWeight;
  table_.Add(std::move(parameter));
  return storage;
}

const Storage& Builder::DeclareBias(const std::string& name, int64_t size) {
  const Storage& storage = table_.AddStorage(dtype_, 1, size);
  table_.Add(Vector(name, size, {0, size}, storage));
  return storage;
}

const Storage& Builder::DeclareFloatVector(const std::string& name, int64_t size, Range share, Purpose purpose) {
  const Storage& storage = table_.AddStorage(DType::kF32, 1, share.size);
  Parameter parameter = Vector(name, size, share, storage);
  parameter.purpose = purpose;
  table_.Add(std::move(parameter));
  return storage;
}

const Storage& Builder::DeclareConvolution(const std::string& name, int64_t channels, int taps,
                                           std::vector<Range> bands) {
  const int64_t held = TotalSize(bands);
  const Storage& storage = table_.AddStorage(dtype_, held, taps);
  table_.Add({.name = name,
              .shape = {channels, 1, taps},
              .cols = {0, taps},
              .primary = FirstHolder(held, channels),
              .storage = &storage,
              .bands = std::move(bands)});
  return storage;
}

const Storage& Builder::DeclareBandedBias(const std::string& name, int64_t channels, std::vector<Range> bands) {
  const Storage& storage = table_.AddStorage(dtype_, 1, TotalSize(bands));
  Parameter parameter = Vector(name, channels, {0, TotalSize(bands)}, storage);
  parameter.bands = std::move(bands);
  table_.Add(std::move(parameter));
  return storage;
}

const Storage& Builder::DeclareFloatMatrix(const std::string& name, int64_t rows, int64_t cols, Purpose purpose) {
  Parameter parameter = WholeMatrix(name, DType::kF32, rows, cols);
  parameter.purpose = purpose;
  table_.Add(parameter);
  return *parameter.storage;
}

const Storage& Builder::DeclareIndexTable(const std::string& name, int64_t rows, int64_t cols, int limit) {
  Parameter parameter = WholeMatrix(name, DType::kI32, rows, cols);
  parameter.role = Role::kIndices;
  parameter.limit = limit;
  table_.Add(parameter);
  return *parameter.storage;
}

int Builder::DeclareCache(const CacheSpec& spec) {
  caches_.push_back(spec);
  return static_cast<int>(caches_.size()) - 1;
}

int Builder::DeclareRope(const RopeConfig& rope) { return FindOrAppend(buffers_.ropes, rope); }

int Builder::DeclareRowBuffer(const RowBufferSpec& spec) { return FindOrAppend(buffers_.row_buffers, spec); }

void Builder::NeedScratch(int64_t activations, int64_t words) {
  scratch_.activations = std::max(scratch_.activations, activations);
  scratch_.words = std::max(scratch_.words, words);
}

}  // namespace moiety
