// Decides which shard of each of an adapter's factors this rank keeps, and at which address of an adapter slot. An
// adapter slot is device memory for one adapter, with a table of records (LoraFactors) that point into it.
#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "lora/adapter.h"
#include "parallel/topology.h"

namespace moiety {

inline constexpr int64_t kBlockAlignment = 16;
// No block is larger, unless one row is.
inline constexpr int64_t kBlockBytes = 1 << 20;

// How this rank shards and stores adapters.
struct Sharding {
  Topology topology;
  bool fully_sharded = false;
  DType dtype = DType::kBF16;
  int expert_slots = 0;  // On this rank, in each MoE layer.

  // Whether the products with A are summed over the tensor-parallel group before B is applied.
  bool Reduces(const LoraTarget& target) const;
};

// One copy into device memory: `scale` times a matrix, as dense rows of `width`. Columns beyond the matrix's are zero.
struct Block {
  Matrix source;
  int64_t width = 0;
  DType dtype = DType::kBF16;
  float scale = 1;  // It differs from 1 only for a bias, which is one row of F32.
  uintptr_t address = 0;

  int64_t bytes() const { return source.rows * width * SizeOf(dtype); }
};

// One target's part of an adapter slot. First come the factors that are common to the layer. Then comes a cell of equal
// size for each expert slot, so that any expert can move into any of them. Shared factors are stored once.
class TargetLayout {
 public:
  // The arguments must outlive this.
  TargetLayout(const LoraTarget& target, const TargetFactors& factors, const Sharding& sharding, uintptr_t address = 0);

  int64_t bytes() const { return common_bytes_ + cell_bytes_ * sharding_.expert_slots; }

  // Appends all blocks in order of address, and returns the target's records. `experts` holds the logical id in each of
  // this rank's expert slots.
  std::vector<LoraFactors> LayOut(std::span<const int32_t> experts, std::vector<Block>& blocks) const;
  // The same for one expert slot: a record for each part.
  void LayOutExpert(int expert_slot, int expert, std::vector<Block>& blocks, std::span<LoraFactors> records) const;

 private:
  class Cutter;
  using Stored = std::vector<std::pair<Matrix, uintptr_t>>;

  void CutCommon(Cutter& cutter);
  void CutExpert(Cutter& cutter, int expert, std::span<LoraFactors> records) const;

  const LoraTarget& target_;
  const TargetFactors& factors_;
  const Sharding& sharding_;
  uintptr_t address_;
  int64_t common_bytes_ = 0;
  int64_t cell_bytes_ = 0;
  std::vector<Block> common_blocks_;
  Stored common_;
  std::vector<LoraFactors> common_records_;  // Those of a dense target, or [shared expert][part].
};

}  // namespace moiety
