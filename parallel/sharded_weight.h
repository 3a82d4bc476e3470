// Describes a weight of the base model: the checkpoint matrices that it stacks, and the shard of each that this rank
// holds. Layers declare their weights in these terms, and an adapter's factors are sharded to match.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/view.h"

namespace moiety {

// How a weight is divided among the ranks of a tensor-parallel group.
enum class ShardAxis {
  kNone,       // Whole on every rank that has it: routers, latent down-projections, experts under expert parallelism.
  kOutputs,    // Column-parallel: each rank computes some of the outputs.
  kInputs,     // Row-parallel: each rank reads some of the inputs, so its outputs are partial sums.
  kEmbedding,  // By vocabulary, which is an embedding's input, so the outputs are partial sums too.
  kHeads,      // By outputs, for a weight that is applied to each attention head, or group of heads, separately.
};

// One matrix of the checkpoint, such as q_proj within a weight that stacks q_proj, k_proj and v_proj.
struct MatrixShard {
  // The module's paths without ".weight", the released one first. For routed experts, "{e}" stands for the logical id.
  std::vector<std::string> modules;
  int64_t out = 0;  // The shape of the whole matrix.
  int64_t in = 0;
  Range rows;  // This rank's shard of it.
  Range cols;
  // Under mix placement, the paths of the same projection in the shared MLP. That MLP is sliced along its intermediate
  // axis, and slice j runs as the logical expert ShardedWeight::experts + j.
  std::vector<std::string> shared_modules;
  // If not empty, the matrix stacks sections that are each sharded, such as all queries and then all keys. This rank
  // holds these ranges of rows, one after the other, and `rows.size` is their total.
  std::vector<Range> bands;

  std::vector<Range> RowRanges() const { return bands.empty() ? std::vector{rows} : bands; }
};

// Matrices with one input, stacked by rows so that they run as a single product.
struct ShardedWeight {
  ShardAxis axis = ShardAxis::kNone;
  std::vector<MatrixShard> parts;
  // With the axis kHeads, this rank's rows may form several equal groups, each of which multiplies an input of its own.
  int groups = 1;

  // The rest describes routed experts.
  int moe_layer = -1;      // The layer of the placement, or -1 for a dense weight.
  int experts = 0;         // Routed experts in the layer.
  int shared_experts = 0;  // Shared experts that mix placement puts into expert slots.
  // Names of a tensor that holds the weight for all experts, such as "model.layers.3.mlp.experts.gate_up_proj".
  std::vector<std::string> fused_parameters;
  bool interleaved = false;  // That tensor is [in, out] for each expert, and its outputs alternate between gate and up.
  bool ungated = false;      // The only part is the up projection of experts that have no gate.

  bool routed() const { return moe_layer >= 0; }
  // Whether its outputs, rather than its inputs, are the experts' intermediate values.
  bool precedes_activation() const { return parts.size() == 2 || ungated; }
};

}  // namespace moiety
