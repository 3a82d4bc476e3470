// The finishers' part of a matrix-vector kernel (see stream.cuh): adding up each round's outputs, and storing them.
#pragma once

#include "kernels/cuda/common/gemm/stream.cuh"

namespace moiety::cuda::MOIETY_TIER {

// One output of a round.
struct Output {
  __device__ Output(const StreamPlan& plan, const Share& share, int first_strip, unsigned index) {
    const unsigned pair = index / kSkinnyOutputs;
    const int within = pair / plan.tokens;
    strip = Share::Strip(first_strip + within);
    token = pair % plan.tokens;
    row = index % kSkinnyOutputs;
    exists = within < plan.round_strips && share.Has(first_strip + within);
  }

  int strip;  // Its number in the whole product, not in this block's share.
  int token;
  int row;  // Within the strip.
  bool exists;
};

// What ForEachRoute gives: a route, the row of its expert's weight that adds to the output, and the factor of that
// row's biases.
struct RouteRow {
  int route;
  int token;
  int expert;
  int row;
  float bias_factor;
};

// Leaves in `totals`, if given, the sum of term(RouteRow) over the routes of each output of a round. All finishers
// call.
template <typename Stage, typename Term>
__device__ __forceinline__ void SumOverRoutes(const Stage& stage, const StreamPlan& plan, int first_strip, Term term,
                                              float* totals) {
  constexpr int kLanes = Stage::kRouteLanes;
#pragma unroll 1
  for (int base = 0; base < kFinishers && Output(plan, stage.share(), first_strip, base).exists;
       base += kFinishers / kLanes) {
    const int index = base + threadIdx.x / kLanes;
    const Output output(plan, stage.share(), first_strip, index);
    float sum = 0;
    if (output.exists) stage.ForEachRoute(output, threadIdx.x % kLanes, [&](const RouteRow& row) { sum += term(row); });
    sum = WarpSum<kLanes>(sum);
    if (threadIdx.x % kLanes == 0 && totals != nullptr) totals[index] = sum;
  }
}

// The finishers' part of a stage. Each output also gets its routes' biases, and adapter_term(RouteRow) of each.
template <typename Stage, typename Term>
__device__ __forceinline__ void FinishStage(const Stage& stage, const Product& p, const StreamPlan& plan,
                                            Term adapter_term) {
  const bool has_terms = p.bias != nullptr || p.adapters.table != nullptr;
  const auto term = [&](const RouteRow& at) {
    const Bf16 bias = p.bias != nullptr ? p.bias[at.expert * p.bias_stride + at.row] : 0;
    return adapter_term(at) + at.bias_factor * ToFloat(bias);
  };
  // Zeroes the partial sums that no warp will write.
  if (!has_terms) plan.Sums(kStreamers)[threadIdx.x] = 0;
#pragma unroll 1
  for (int part = stage.share().spans; part < kStreamers; ++part) plan.Sums(part)[threadIdx.x] = 0;
#pragma unroll 1
  for (int first = 0; stage.share().Has(first); first += plan.round_strips) {
    if (first > 0) SyncRoles();
    if (has_terms) SumOverRoutes(stage, plan, first, term, plan.Sums(kStreamers));
    const auto store = stage.StoreOf(Output(plan, stage.share(), first, threadIdx.x));
    SyncRoles();
    float sums[4] = {plan.Sums(kStreamers)[threadIdx.x]};
#pragma unroll
    for (int part = 0; part < kStreamers; ++part) sums[part % 4] += plan.Sums(part)[threadIdx.x];
    store((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
}

// The StoreOf of a stage whose outputs go to p.y as they are.
__device__ __forceinline__ auto PlainStore(const Product& p, const Output& output) {
  const int row = output.strip * kSkinnyOutputs + output.row;
  return [&p, token = output.token, row, stores = output.exists && row < p.out](float value) {
    if (stores) StoreOutput(p, token, row, value);
  };
}

}  // namespace moiety::cuda::MOIETY_TIER
