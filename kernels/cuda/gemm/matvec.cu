// Dense and expert products for a few tokens, bound by reading the weights once.
#include <algorithm>

#include "kernels/cuda/gemm/stream.cuh"

namespace moiety::cuda {
namespace {

constexpr int kMostThreads = 256;
static_assert(kMatvecRows == kSkinnyTokens && kMatvecRoutes == kWarpSize);

__device__ int SpansOf(int inputs) { return (inputs + kSpan - 1) / kSpan; }

__global__ void __launch_bounds__(kMostThreads, 4) MatvecKernel(const __grid_constant__ Product p, Stream stream) {
  LaunchDependents();
  const int first = blockIdx.x * kSkinnyOutputs;
  const Bf16* weight = static_cast<const Bf16*>(p.weight) + static_cast<int64_t>(first) * p.in;
  const auto locate = [&](int i) {
    const int begin = i * kSpan;
    return Span{weight + begin, weight + 8 * p.in + begin, p.x + begin, p.in - begin};
  };
  float sums[4] = {};
  stream.Multiply(SpansOf(p.in), p.out - first, locate, sums);
  if (Warp() != 0) return;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int output = first + SumOutput(i);
    if (output >= p.out || SumToken(i) >= p.rows.count) continue;
    StoreOutput(p, SumToken(i), output, sums[i] + (p.bias != nullptr ? ToFloat(p.bias[output]) : 0.0F));
  }
}

// An expert's first route leads: it does the work of all routes to that expert, so each weight is read once.
struct FewRoutes {
  const Bf16* x;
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
  Activation activation;
  Bf16* activations;  // [leading route][token][width], times the token's weight for that expert, or 0 without one.
  Bf16* out;
  int64_t out_stride;
};

// The local slot of route Lane(), or -1.
__device__ int LaneExpert(const FewRoutes& p) {
  const int slot = Lane() < p.tokens * p.per_token ? __ldcg(p.slots + Lane()) : -1;
  return slot >= p.first_slot && slot < p.first_slot + p.experts ? slot - p.first_slot : -1;
}

// The bits of `routes` that are `token`'s.
__device__ unsigned RoutesOfToken(const FewRoutes& p, unsigned routes, int token) {
  return routes & (kAllLanes >> (kWarpSize - p.per_token) << (token * p.per_token));
}

// A block makes 8 activations for route blockIdx.y. Gate and up rows are paired so that one lane gets both sums.
__global__ void __launch_bounds__(kMostThreads, 4) GateUpKernel(const __grid_constant__ FewRoutes p, Stream stream) {
  __shared__ float route_weights[kMatvecRoutes];
  WaitForInputs();
  LaunchDependents();  // After the wait, so that DownKernel may read the routes before its own.
  const int lane_expert = LaneExpert(p);
  const float lane_weight = threadIdx.x < p.tokens * p.per_token ? p.weights[threadIdx.x] : 0.0F;
  const int expert = __shfl_sync(kAllLanes, lane_expert, blockIdx.y);
  const unsigned routes = __ballot_sync(kAllLanes, lane_expert == expert);
  if (expert < 0 || __ffs(routes) - 1 != blockIdx.y) return;

  const int64_t matrix = static_cast<int64_t>(p.width) * p.hidden;
  const Bf16* gate = p.gate_up + 2 * expert * matrix + static_cast<int64_t>(blockIdx.x) * 8 * p.hidden;
  const auto locate = [&](int i) {
    const int begin = i * kSpan;
    return Span{gate + begin, gate + matrix + begin, p.x + begin, p.hidden - begin};
  };
  if (Warp() == 0) route_weights[Lane()] = lane_weight;
  float sums[4] = {};
  stream.Multiply(SpansOf(p.hidden), kSkinnyOutputs, locate, sums);
  if (Warp() != 0) return;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (SumToken(i) >= p.tokens) continue;
    float value = 0;
    for (unsigned left = RoutesOfToken(p, routes, SumToken(i)); left != 0; left &= left - 1) {
      value += route_weights[__ffs(left) - 1] * Activate(p.activation, sums[i], sums[i + 2]);
    }
    p.activations[(blockIdx.y * p.tokens + SumToken(i)) * p.width + blockIdx.x * 8 + SumOutput(i)] = ToBf16(value);
  }
}

// A block makes 16 outputs: one product whose inputs are the activations of all chosen experts, end to end.
__global__ void __launch_bounds__(kMostThreads, 4) DownKernel(const __grid_constant__ FewRoutes p, Stream stream) {
  LaunchDependents();
  const int lane_expert = LaneExpert(p);
  const unsigned below = (1U << Lane()) - 1;
  const bool leads = (__match_any_sync(kAllLanes, lane_expert) & below) == 0 && lane_expert >= 0;
  const unsigned leaders = __ballot_sync(kAllLanes, leads);
  const int first = blockIdx.x * kSkinnyOutputs;
  const int64_t matrix = static_cast<int64_t>(p.width) * p.hidden;
  const int spans = SpansOf(p.width);
  const auto locate = [&](int i) {
    const int route = __ffs(__ballot_sync(kAllLanes, leads && __popc(leaders & below) == i / spans)) - 1;
    const int expert = __shfl_sync(kAllLanes, lane_expert, route);
    const int begin = i % spans * kSpan;
    const Bf16* weight = p.down + expert * matrix + static_cast<int64_t>(first) * p.width + begin;
    return Span{weight, weight + 8 * p.width, p.activations + route * p.tokens * p.width + begin, p.width - begin};
  };
  float sums[4] = {};
  stream.Multiply(__popc(leaders) * spans, p.hidden - first, locate, sums);
  if (Warp() != 0) return;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int output = first + SumOutput(i);
    if (output < p.hidden && SumToken(i) < p.tokens) p.out[SumToken(i) * p.out_stride + output] = ToBf16(sums[i]);
  }
}

// The rings of a multiprocessor's blocks fill about half of its shared memory, so that the next kernel's fit beside
// them.
template <typename Parameters>
void LaunchStream(Context& context, const char* name, void (*kernel)(Parameters, Stream), dim3 grid, int64_t spans,
                  const Parameters& parameters, Stream stream) {
  constexpr int kSlots = 26;
  const int64_t blocks_each = CeilDiv(static_cast<int64_t>(grid.x) * grid.y, context.multiprocessors());
  const int64_t slots = std::min(std::max<int64_t>(kSlots / std::max<int64_t>(blocks_each, 1), 8), spans);
  const int warps = slots > 8 ? 8 : 4;
  stream.depth = std::clamp<int>(slots / warps, 1, kMostStreamDepth);
  const LaunchShape shape = {grid, static_cast<unsigned>(warps * kWarpSize), warps * stream.depth * stream.SlotBytes()};
  Launch(context, name, kernel, shape, parameters, stream);
}

}  // namespace

void Matvec(Context& context, const Product& p) {
  LaunchStream(context, "matvec", MatvecKernel, Blocks(p.out, kSkinnyOutputs), CeilDiv(p.in, kSpan), p,
               {.tokens = p.rows.count, .weight_stride = p.in, .x_stride = p.x_stride});
}

void ExpertMatvec(Context& context, const ExpertsArgs& args) {
  const int64_t routes = args.routes.slots.elements();
  const int64_t hidden = args.x.cols;
  const int64_t width = args.down.in();
  Scratch scratch(context);
  const FewRoutes p = {
      .x = args.x.as<Bf16>(),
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
      .activation = args.activation,
      .activations = scratch.Take<Bf16>(routes * args.x.rows * width),
      .out = args.out.as<Bf16>(),
      .out_stride = args.out.stride,
  };
  LaunchStream(context, "expert gate and up", GateUpKernel, {Blocks(width, 8), Blocks(routes)}, CeilDiv(hidden, kSpan),
               p, {.tokens = p.tokens, .weight_stride = hidden, .x_stride = args.x.stride});
  LaunchStream(context, "expert down", DownKernel, Blocks(hidden, kSkinnyOutputs), routes * CeilDiv(width, kSpan), p,
               {.tokens = p.tokens, .weight_stride = width, .x_stride = width});
}

}  // namespace moiety::cuda
