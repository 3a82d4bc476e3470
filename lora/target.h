// A place in the model where adapters apply.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/view.h"
#include "kernels/lora_args.h"

namespace moiety {

// How the base weight is cut across its tensor-parallel group.
enum class ShardAxis {
  kNone,       // Whole on every rank that has it: routers, latent down-projections, experts under expert parallelism.
  kOutputs,    // Column-parallel.
  kInputs,     // Row-parallel: the outputs are partial sums.
  kEmbedding,  // By vocabulary, which is the input; the outputs are partial sums.
  kLatentUp,   // Cut by outputs, but applied by heads or groups, which need A whole on every rank and take no bias.
};

// Which adapter stages a step runs. Each includes those before it.
enum class LoraStages : uint8_t { kNone, kAttention, kAll };

// One matrix of the checkpoint, within a weight that may stack several.
struct MatrixShard {
  // Module paths without ".weight", the released one first. For routed experts "{e}" stands for the logical id.
  std::vector<std::string> modules;
  int64_t out = 0;  // The whole matrix.
  int64_t in = 0;
  Range rows;  // What this rank holds.
  Range cols;
  // Under mix placement, the shared MLP's paths. Its slice j of the intermediate axis is logical expert `experts` + j.
  std::vector<std::string> shared_modules;
};

// Set once by the adapter pool, before graphs are captured. The fields are those of LoraArgs.
struct LoraBinding {
  const LoraFactors* table = nullptr;  // Null if no slot has room for this target.
  int slots = 0;
  int max_rank = 0;
  bool reduce = false;  // Over the tensor-parallel group.
  bool replaces = false;
};

struct LoraTarget {
  ShardAxis cut = ShardAxis::kNone;
  LoraStages stage = LoraStages::kAll;  // The first stage that runs it.
  std::vector<MatrixShard> parts;
  bool replaceable = false;  // The router, the embedding and the head: an adapter may bring a whole weight.
  // Paths by which an adapter may name all parts at once, stacked by rows. For routed experts, the shared MLP's.
  std::vector<std::string> fused_modules;
  // This rank's rows of a dense matrix may be several equal groups, each with inputs of its own. The bound table then
  // is that many tables, one after the other, whose records share A. The cut is kLatentUp.
  int groups = 1;

  // Routed experts only. The table then has a record per local expert slot.
  int moe_layer = -1;
  int experts = 0;         // Routed.
  int shared_experts = 0;  // Mixed in.
  // Paths of transformers 5's fused parameter, such as "model.layers.3.mlp.experts.gate_up_proj".
  std::vector<std::string> fused_parameters;
  bool interleaved = false;  // That parameter is [in, out] for each expert, and gate and up take turns in its outputs.

  LoraBinding binding;
};

}  // namespace moiety
