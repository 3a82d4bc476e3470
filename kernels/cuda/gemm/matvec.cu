// Dense and expert products for a few tokens, bound by reading the weights once.
#include <algorithm>

#include "kernels/cuda/gemm/skinny.cuh"

namespace moiety::cuda {
namespace {

constexpr int kMostThreads = 1024;
static_assert(kMatvecRows == kSkinnyTokens && kMatvecRoutes == kWarpSize);

__global__ void __launch_bounds__(kMostThreads) MatvecKernel(const __grid_constant__ Product p, bool prefetch) {
  extern __shared__ float4 partial_sums[];
  LaunchDependents();
  const int first = blockIdx.x * kSkinnyOutputs;
  if (prefetch && Lane() == 0) {
    const int64_t rows = min(kSkinnyOutputs, p.out - first);
    Prefetch(p.weight + static_cast<int64_t>(first) * p.in, rows * p.in, Warp(), Warps());
  }
  const Bf16* const x[1] = {Lane() / 4 < p.rows.count ? p.x + Lane() / 4 * p.x_stride : nullptr};
  float sums[1][4] = {};
  MultiplyShare(RowsOf(p.weight, p.out, p.in, first, EvictFirst()), x, sums);
  SumOverWarps(sums[0], partial_sums);
  if (Warp() != 0) return;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int output = first + SumOutput(i);
    if (output >= p.out || SumToken(i) >= p.rows.count) continue;
    StoreOutput(p, SumToken(i), output, sums[0][i] + (p.bias != nullptr ? ToFloat(p.bias[output]) : 0.0F));
  }
}

// An expert's first route leads: it does the work of all routes to that expert, so each weight is read once.
struct FewRoutes {
  const Bf16* x;
  int64_t x_stride;
  const int32_t* slots;
  const float* weights;
  int tokens;
  int per_token;
  int first_slot;
  int experts;
  int hidden;
  int width;
  const Bf16* gate_up;
  const Bf16* down;
  Bf16* activations;  // [leading route][token][width], times the token's weight for that expert, or 0 without one.
  Bf16* out;
  int64_t out_stride;
  int prefetch;
};

// The local slot of route Lane(), or -1.
__device__ int LaneExpert(const FewRoutes& p) {
  const int slot = Lane() < p.tokens * p.per_token ? __ldcg(p.slots + Lane()) : -1;
  return slot >= p.first_slot && slot < p.first_slot + p.experts ? slot - p.first_slot : -1;
}

// The bits of `routes` that are `token`'s.
__device__ unsigned RoutesOfToken(const FewRoutes& p, unsigned routes, int token) {
  return token < p.tokens ? routes & (kAllLanes >> (kWarpSize - p.per_token) << (token * p.per_token)) : 0;
}

// A block makes 8 activations for route blockIdx.y. Gate and up rows are paired so that one lane gets both sums.
__global__ void __launch_bounds__(kMostThreads) GateUpKernel(const __grid_constant__ FewRoutes p) {
  extern __shared__ float4 partial_sums[];
  __shared__ float route_weights[kMatvecRoutes];
  WaitForInputs();
  LaunchDependents();  // After the wait, so that DownKernel may read the routes before its own.
  const int lane_expert = LaneExpert(p);
  const float lane_weight = threadIdx.x < p.tokens * p.per_token ? p.weights[threadIdx.x] : 0.0F;
  const int expert = __shfl_sync(kAllLanes, lane_expert, blockIdx.y);
  const unsigned routes = __ballot_sync(kAllLanes, lane_expert == expert);
  if (expert < 0 || __ffs(routes) - 1 != blockIdx.y) return;

  const int64_t matrix = static_cast<int64_t>(p.width) * p.hidden;
  const int output = blockIdx.x * 8 + Lane() / 4;
  const Bf16* gate = p.gate_up + 2 * expert * matrix + static_cast<int64_t>(output) * p.hidden;
  if ((p.prefetch & 4) && Lane() == 0) {
    Prefetch(gate, 8 * p.hidden, Warp(), Warps());
    Prefetch(gate + matrix, 8 * p.hidden, Warp(), Warps());
  }
  const Bf16* const x[1] = {RoutesOfToken(p, routes, Lane() / 4) != 0 ? p.x + Lane() / 4 * p.x_stride : nullptr};
  float sums[1][4] = {};
  MultiplyShare({gate, gate + matrix, p.hidden, EvictFirst()}, x, sums);
  if ((p.prefetch & 1) && Lane() == 0) {
    Prefetch(p.down + expert * matrix + blockIdx.x * 8 * static_cast<int64_t>(p.hidden), 8 * p.hidden, Warp(), Warps());
  }
  if (Warp() == 0) route_weights[Lane()] = lane_weight;
  SumOverWarps(sums[0], partial_sums);
  if (Warp() != 0) return;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (SumToken(i) >= p.tokens) continue;
    float weight = 0;
    for (unsigned left = RoutesOfToken(p, routes, SumToken(i)); left != 0; left &= left - 1) {
      weight += route_weights[__ffs(left) - 1];
    }
    p.activations[(blockIdx.y * p.tokens + SumToken(i)) * p.width + output] =
        ToBf16(weight * SiluTimes(sums[0][i], sums[0][i + 2]));
  }
}

// A block makes 16 outputs: one product whose inputs are the activations of all chosen experts, end to end.
__global__ void __launch_bounds__(kMostThreads) DownKernel(const __grid_constant__ FewRoutes p) {
  extern __shared__ float4 partial_sums[];
  LaunchDependents();
  const int lane_expert = LaneExpert(p);
  const unsigned below = (1U << Lane()) - 1;
  const bool leads = (__match_any_sync(kAllLanes, lane_expert) & below) == 0 && lane_expert >= 0;
  const unsigned leaders = __ballot_sync(kAllLanes, leads);
  const int first = blockIdx.x * kSkinnyOutputs;
  const int64_t matrix = static_cast<int64_t>(p.width) * p.hidden;
  if ((p.prefetch & 2) && leads) {
    const int64_t rows = min(kSkinnyOutputs, p.hidden - first);
    Prefetch(p.down + lane_expert * matrix + static_cast<int64_t>(first) * p.width, rows * p.width, Warp(), Warps());
  }

  const int spans = (p.width + kSpan - 1) / kSpan;
  float sums[4] = {};
#pragma unroll 1
  for (int item = Warp(); item < __popc(leaders) * spans; item += Warps()) {
    const int route = __ffs(__ballot_sync(kAllLanes, leads && __popc(leaders & below) == item / spans)) - 1;
    const int expert = __shfl_sync(kAllLanes, lane_expert, route);
    const int begin = item % spans * kSpan;
    const WeightSpan span = LoadSpan(RowsOf(p.down + expert * matrix, p.hidden, p.width, first, EvictFirst()), begin);
    WaitForInputs();
    const Bf16* x = Lane() / 4 < p.tokens ? p.activations + (route * p.tokens + Lane() / 4) * p.width : nullptr;
    MultiplySpan(span, x, begin, p.width, sums);
  }
  WaitForInputs();
  SumOverWarps(sums, partial_sums);
  if (Warp() != 0) return;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int output = first + SumOutput(i);
    if (output < p.hidden && SumToken(i) < p.tokens) p.out[SumToken(i) * p.out_stride + output] = ToBf16(sums[i]);
  }
}

// As many warps to a block as have work, and as leave room for the whole grid at once.
LaunchShape SkinnyShape(const Context& context, dim3 grid, int64_t spans, const char* tune) {
  constexpr int kResidentWarps = 32;
  const int64_t blocks_each = CeilDiv(static_cast<int64_t>(grid.x) * grid.y, context.multiprocessors());
  int warps = 16;
  while (warps > 4 && (warps * blocks_each > kResidentWarps || warps >= 2 * spans)) warps /= 2;
  warps = Tune(tune, warps);
  return {grid, static_cast<unsigned>(warps * kWarpSize), warps * kWarpSize * static_cast<int>(sizeof(float4))};
}

}  // namespace

void Matvec(Context& context, const Product& product) {
  const bool prefetch = static_cast<int64_t>(product.out) * product.in * 2 <= kPrefetchBytes;
  Launch(context, "matvec", MatvecKernel,
         SkinnyShape(context, Blocks(product.out, kSkinnyOutputs), CeilDiv(product.in, kSpan), "T_MVW"), product,
         Tune("T_MVP", prefetch));
}

void ExpertMatvec(Context& context, const ExpertsArgs& args) {
  const int64_t routes = args.routes.slots.elements();
  const int64_t hidden = args.x.cols;
  const int64_t width = args.down.in();
  Scratch scratch(context);
  const FewRoutes p = {
      .x = args.x.as<Bf16>(),
      .x_stride = args.x.stride,
      .slots = args.routes.slots.as<int32_t>(),
      .weights = args.routes.weights.as<float>(),
      .tokens = static_cast<int>(args.x.rows),
      .per_token = static_cast<int>(args.routes.slots.cols),
      .first_slot = args.first_slot,
      .experts = static_cast<int>(args.gate_up.count),
      .hidden = static_cast<int>(hidden),
      .width = static_cast<int>(width),
      .gate_up = args.gate_up.values.as<Bf16>(),
      .down = args.down.values.as<Bf16>(),
      .activations = scratch.Take<Bf16>(routes * args.x.rows * width),
      .out = args.out.as<Bf16>(),
      .out_stride = args.out.stride,
      .prefetch = Tune("T_EP", routes * hidden * width * 2 <= kPrefetchBytes ? 1 : 0),
  };
  Launch(context, "expert gate and up", GateUpKernel,
         SkinnyShape(context, {Blocks(width, 8), Blocks(routes)}, CeilDiv(hidden, kSpan), "T_GW"), p);
  Launch(context, "expert down", DownKernel,
         SkinnyShape(context, Blocks(hidden, kSkinnyOutputs), routes * CeilDiv(width, kSpan), "T_DW"), p);
}

}  // namespace moiety::cuda
