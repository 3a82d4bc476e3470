// How a rank cuts an adapter, and where in a slot each cut goes.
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

struct Sharding {
  Topology topology;
  bool fully_sharded = false;
  DType dtype = DType::kBF16;
  int expert_slots = 0;  // On this rank, in each MoE layer.

  // Whether shrunk values are summed over the tensor-parallel group.
  bool Reduces(const LoraTarget& target) const;
};

// `scale` times a matrix, as dense rows of `width` in device memory. Columns beyond the matrix's are zero.
struct Block {
  Matrix source;
  int64_t width = 0;
  DType dtype = DType::kBF16;
  float scale = 1;  // Only a bias, which is one row of F32, has another.
  uintptr_t address = 0;

  int64_t bytes() const { return source.rows * width * SizeOf(dtype); }
};

// One target's share of a slot: what belongs to the whole layer, then an equal cell for each expert slot, so that any
// expert can move into any of them. A factor that several records use is stored once.
class TargetLayout {
 public:
  // The arguments must outlive this.
  TargetLayout(const LoraTarget& target, const TargetFactors& factors, const Sharding& sharding, uintptr_t address = 0);

  int64_t bytes() const { return common_bytes_ + cell_bytes_ * sharding_.expert_slots; }

  // Appends all blocks, by address, and returns the slot's records. `experts` holds the logical id in each of this
  // rank's expert slots.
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
  std::vector<LoraFactors> common_records_;  // A dense target's, or [shared expert][part].
};

}  // namespace moiety
