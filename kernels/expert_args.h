// Arguments of routing, of the expert MLP, and of moving rows between ranks.
#pragma once

#include <cstdint>

#include "core/weight.h"
#include "kernels/dense_args.h"
#include "kernels/lora_args.h"

namespace moiety {

enum class RouterScore { kSoftmax, kSigmoid, kSqrtSoftplus };
enum class GroupScore { kBestTwo, kBest };

// score = that function of the logits; choice = score + bias. With groups, only the `top_groups` contiguous groups
// whose two best choices sum highest (or whose best is highest) are open. The top_k best choices are taken, best first,
// ties to the lower id. weight = scale * score, divided by (the sum of the chosen scores + 1e-20) if `normalize`; a
// normalised softmax is thus a softmax over the chosen logits.
struct RouterRule {
  int top_k = 0;
  RouterScore score = RouterScore::kSoftmax;
  int groups = 1;
  int top_groups = 1;
  bool normalize = false;
  float scale = 1;
  GroupScore group_score = GroupScore::kBestTwo;
};

// Where each row goes. Both are dense [rows, k].
struct Routes {
  View slots;    // I32: expert slots, counted over all ranks; -1 for none.
  View weights;  // F32
};

struct RouteArgs {
  View x;           // [rows, hidden]
  Weight weight;    // [experts, hidden]. If empty, `logits` already holds the product.
  View logits;      // Dense F32 [rows, experts]; scratch when `weight` is given.
  View logit_bias;  // [1, experts], added to the product, whoever made it. Optional.
  View bias;        // F32 [1, experts]. Optional.
  RouterRule rule;
  // I32 [vocabulary, top_k]. If given, row r takes the experts in row tokens[r], in that order; one may be named twice.
  View token_experts;
  const int32_t* tokens = nullptr;  // Device: [rows].
  int appended = 0;  // The logical ids experts .. experts + appended - 1 follow every row's choices, with weight 1.
  const int32_t* sequences = nullptr;  // Device: [rows]. -1 marks padding: no routes, no load, `chosen` -1. Optional.
  // I32 [experts + appended, 1 + most replicas]: a count, then that many slots. Row r takes replica
  // (r + *rotation) mod count. If empty, slot = logical id.
  View replicas;
  const int32_t* rotation = nullptr;  // Device: one non-negative number.
  int32_t* loads = nullptr;           // Device: [experts + appended]; gains one for each route. Optional.
  View chosen;                        // Out: I32 [rows, top_k], logical ids. Always in range, even for NaN logits.
  Routes routes;                      // Out: k = top_k + appended.
};

// out[r] = sum over j, in order, of weights[r, j] * down(activation(gate x[r], up x[r])) for the expert in slots[r, j],
// where each of the three products includes its bias and the adapter's term.
// Routes outside [first_slot, first_slot + gate_up.count) are skipped, and a row with none left gives 0 whatever its
// `x` holds. A row may name a slot twice.
struct ExpertsArgs {
  View x;  // [rows, hidden]
  Routes routes;
  int first_slot = 0;
  int total_slots = 0;  // Over all ranks: a hint for how many routes stay here.
  Weight gate_up;       // Each [2 * width, hidden]: gate rows, then up rows.
  Weight down;          // Each [hidden, width].
  View gate_up_bias;    // [gate_up.count, 2 * width]. Optional.
  View down_bias;       // [gate_up.count, hidden]. Optional: of ranks that split the width, only one passes it.
  Activation activation;
  LoraArgs gate_up_lora;  // Two parts. Tables go by local slot; row_slots by row of x.
  LoraArgs down_lora;
  View out;                 // [rows, hidden]
  bool accumulate = false;  // Add to `out`, as for a second pool of slots in another format.
};

// Copies each row once to every rank that holds one of its routes, keeping the rows' order. Rank p's rows start at
// p * capacity in the packed outputs. Places left over get slots -1 and adapter -1.
struct PackArgs {
  View x;  // [rows, hidden], rows <= capacity. There may be no rows.
  Routes routes;
  const int32_t* adapters = nullptr;  // Device: [rows].
  int ranks = 0;
  int slots_per_rank = 0;
  int capacity = 0;
  View packed_x;                       // Out: dense [ranks * capacity, hidden].
  Routes packed_routes;                // Out: [ranks * capacity, k], a row's routes unchanged.
  int32_t* packed_adapters = nullptr;  // Out: [ranks * capacity].
  int32_t* counts = nullptr;           // Out: [ranks].
  View places;                         // Out: dense I32 [rows, ranks]: the packed row, or -1.
};

}  // namespace moiety
