// Matvec and ExpertMatvec: dense and expert products for up to 8 tokens, with BF16 weights. With so few tokens, a
// product takes as long as reading its weights once, so these kernels are built to keep memory busy. A block computes
// 16 weight rows for all tokens, with the inputs split among its warps (see stream.cuh).
//
// ExpertMatvec is two kernels, GateUpKernel and DownKernel. It has at most 32 routes, so it needs no sort: lane l of
// each warp holds route l. With adapters (kAdapted), the grid has extra blocks and each block an extra warp, as
// matvec_adapters.cuh describes.
#include <algorithm>

#include "kernels/cuda/gemm/matvec_adapters.cuh"

namespace moiety::cuda {
namespace {

constexpr int kMostWarps = 8;
constexpr int MostThreads(bool adapted) { return (kMostWarps + (adapted ? 1 : 0)) * kWarpSize; }
static_assert(kMatvecRows == kSkinnyTokens && kMatvecRoutes == kWarpSize);

// Prefetches a shrink task's rows of A into L2 while earlier kernels finish. Those may still be writing the tokens'
// adapter slots, so the value read may be garbage and is checked.
__device__ void PrefetchTask(const Product& p, const ShrinkTask& task) {
  const int slot = __ldcg(p.adapters.token_slots + task.route);
  if (slot < 0 || slot >= p.adapters.slots) return;
  const LoraFactors& f = FactorsOf(p, slot, 0, task.part);
  Prefetch(static_cast<const Bf16*>(f.a) + static_cast<int64_t>(task.first) * p.in,
           min(f.a_rows - task.first, kSkinnyOutputs) * int64_t{p.in}, threadIdx.x, blockDim.x);
}

template <bool kAdapted>
__global__ void __launch_bounds__(MostThreads(kAdapted), 4)
    MatvecKernel(const __grid_constant__ Product p, const __grid_constant__ FewAdapters adapters, Stream stream) {
  LaunchDependents();
  const int lane_expert = Lane() < p.rows.count ? 0 : -1;
  if (kAdapted && blockIdx.x < adapters.shrinkers) {
    const ShrinkTask task(adapters);
    PrefetchTask(p, task);
    WaitForInputs();
    return LaneAdapters(adapters, lane_expert).Shrink(task, stream, p.x, p.in);
  }
  const int first = (blockIdx.x - adapters.shrinkers) * kSkinnyOutputs;
  const Bf16* weight = static_cast<const Bf16*>(p.weight) + static_cast<int64_t>(first) * p.in;
  const auto locate = [&](int i) {
    const int begin = i * kSpan;
    return Span{weight + begin, weight + 8 * p.in + begin, p.x + begin, p.in - begin};
  };
  float sums[4] = {};
  if (kAdapted && Warp() == stream.warps) {
    WaitForInputs();
    LaneAdapters(adapters, lane_expert).Expand(first, first + 8, 1, sums);
  }
  stream.Multiply(SpansOf(p.in), p.out - first, locate, sums);
  if (kAdapted && threadIdx.x == blockDim.x - 1) CountBlock(adapters);
  if (Warp() != 0) return;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int output = first + SumOutput(i);
    if (output >= p.out || SumToken(i) >= p.rows.count) continue;
    StoreOutput(p, SumToken(i), output, sums[i] + (p.bias != nullptr ? ToFloat(p.bias[output]) : 0.0F));
  }
}

// The operands of ExpertMatvec. The first route to an expert is its "leading" route, whose blocks do the work of all
// routes to that expert, so that each weight is read once.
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
  // [leading route][token][width]: the activations, already multiplied by the token's weight for that expert. They are
  // 0 for a token that did not choose it.
  Bf16* activations;
  Bf16* out;
  int64_t out_stride;
};

// The expert of route Lane(), counted from this rank's first expert slot. -1 if it is on another rank, or there is no
// such route.
__device__ int LaneExpert(const FewRoutes& p) {
  const int slot = Lane() < p.tokens * p.per_token ? __ldcg(p.slots + Lane()) : -1;
  return slot >= p.first_slot && slot < p.first_slot + p.experts ? slot - p.first_slot : -1;
}

__device__ float LaneWeight(const FewRoutes& p) {
  return Lane() < p.tokens * p.per_token ? __ldcg(p.weights + Lane()) : 0.0F;
}

// A block computes 8 activations of one route's expert, for all tokens, and exits if that route does not lead. Its 16
// weight rows are 8 gate rows and their 8 up rows, so that one lane gets both sums of an activation.
template <bool kAdapted>
__global__ void __launch_bounds__(MostThreads(kAdapted), 4)
    GateUpKernel(const __grid_constant__ FewRoutes p, const __grid_constant__ FewAdapters adapters, Stream stream) {
  __shared__ float route_weights[kMatvecRoutes];
  WaitForInputs();
  LaunchDependents();  // After the wait, so that DownKernel may read the routes before its own.
  const int lane_expert = LaneExpert(p);
  if (kAdapted && blockIdx.x < adapters.shrinkers) {
    return LaneAdapters(adapters, lane_expert).Shrink(ShrinkTask(adapters), stream, p.x, p.hidden);
  }
  const float lane_weight = Warp() == 0 ? LaneWeight(p) : 0.0F;
  const int route = (blockIdx.x - adapters.shrinkers) / (p.width / 8);
  const int first = (blockIdx.x - adapters.shrinkers) % (p.width / 8) * 8;
  const int expert = __shfl_sync(kAllLanes, lane_expert, route);
  const unsigned routes = __ballot_sync(kAllLanes, lane_expert == expert);
  if (expert < 0 || __ffs(routes) - 1 != route) {
    if (kAdapted && threadIdx.x == 0) CountBlock(adapters);
    return;
  }

  const int64_t matrix = static_cast<int64_t>(p.width) * p.hidden;
  const Bf16* gate = p.gate_up + 2 * expert * matrix + static_cast<int64_t>(first) * p.hidden;
  const auto locate = [&](int i) {
    const int begin = i * kSpan;
    return Span{gate + begin, gate + matrix + begin, p.x + begin, p.hidden - begin};
  };
  if (Warp() == 0) route_weights[Lane()] = lane_weight;
  float sums[4] = {};
  if (kAdapted && Warp() == stream.warps) {
    const bool tokens_first = __ffs(RoutesOfToken(routes, p.per_token, Lane() / p.per_token)) - 1 == Lane();
    LaneAdapters(adapters, lane_expert == expert ? expert : -1)
        .Expand(first, p.width + first, tokens_first ? 1 : 0, sums);
  }
  stream.Multiply(SpansOf(p.hidden), kSkinnyOutputs, locate, sums);
  if (kAdapted && threadIdx.x == blockDim.x - 1) CountBlock(adapters);
  if (Warp() != 0) return;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (SumToken(i) >= p.tokens) continue;
    float value = 0;
    for (unsigned left = RoutesOfToken(routes, p.per_token, SumToken(i)); left != 0; left &= left - 1) {
      value += route_weights[__ffs(left) - 1] * Activate(p.activation, sums[i], sums[i + 2]);
    }
    p.activations[(route * p.tokens + SumToken(i)) * p.width + first + SumOutput(i)] = ToBf16(value);
  }
}

// A block computes 16 outputs for all tokens. The weighted sum over experts is one long product, whose inputs are the
// activations of all the chosen experts, end to end.
template <bool kAdapted>
__global__ void __launch_bounds__(MostThreads(kAdapted), 4)
    DownKernel(const __grid_constant__ FewRoutes p, const __grid_constant__ FewAdapters adapters, Stream stream) {
  LaunchDependents();
  const int lane_expert = LaneExpert(p);
  const int lane_leader = __ffs(__match_any_sync(kAllLanes, lane_expert)) - 1;
  if (kAdapted && blockIdx.x < adapters.shrinkers) {
    const ShrinkTask task(adapters);
    const Bf16* x = p.activations + FromLane(task.route, lane_leader) * p.tokens * p.width;
    return LaneAdapters(adapters, lane_expert).Shrink(task, stream, x, p.width);
  }
  const unsigned below = (1U << Lane()) - 1;
  const bool leads = lane_leader == Lane() && lane_expert >= 0;
  const unsigned leaders = __ballot_sync(kAllLanes, leads);
  const int first = (blockIdx.x - adapters.shrinkers) * kSkinnyOutputs;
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
  if (kAdapted && Warp() == stream.warps) {
    const LaneAdapters lanes(adapters, lane_expert);
    const float lane_weight = LaneWeight(p);
    WaitForInputs();
    lanes.Expand(first, first + 8, lane_weight, sums);
  }
  stream.Multiply(__popc(leaders) * spans, p.hidden - first, locate, sums);
  if (kAdapted && threadIdx.x == blockDim.x - 1) CountBlock(adapters);
  if (Warp() != 0) return;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int output = first + SumOutput(i);
    if (output < p.hidden && SumToken(i) < p.tokens) p.out[SumToken(i) * p.out_stride + output] = ToBf16(sums[i]);
  }
}

FewAdapters PlanAdapters(Context& context, Scratch& scratch, const Adapters& adapters, int tokens, int per_token) {
  const int vectors = tokens * per_token * adapters.parts;
  return {adapters,
          tokens,
          per_token,
          vectors * static_cast<int>(CeilDiv(adapters.max_rank, kSkinnyOutputs)),
          scratch.Take<Bf16>(int64_t{vectors} * tokens * adapters.max_rank),
          reinterpret_cast<unsigned long long*>(context.counters())};
}

template <typename Parameters>
using StreamKernel = void (*)(Parameters, FewAdapters, Stream);

// Chooses the warps and the rings' depth, and launches. The rings of a multiprocessor's blocks are sized to about half
// of its shared memory, so that the next kernel can start while this one runs.
template <typename Parameters>
void LaunchStream(Context& context, const char* name, StreamKernel<Parameters> bare, StreamKernel<Parameters> adapted,
                  int64_t blocks, int64_t spans, const Parameters& parameters, const FewAdapters& adapters,
                  Stream stream) {
  constexpr int kSlots = 26;
  const int64_t blocks_each = CeilDiv(blocks, context.multiprocessors());
  const int64_t slots = std::min(std::max<int64_t>(kSlots / std::max<int64_t>(blocks_each, 1), 8), spans);
  stream.warps = slots > kMostWarps ? kMostWarps : kMostWarps / 2;
  stream.depth = std::clamp<int>(slots / stream.warps, 1, kMostStreamDepth);
  const unsigned threads = (stream.warps + (adapters.shrinkers > 0 ? 1 : 0)) * kWarpSize;
  const LaunchShape shape = {Blocks(adapters.shrinkers + blocks), threads,
                             stream.warps * stream.depth * stream.SlotBytes()};
  Launch(context, name, adapters.shrinkers > 0 ? adapted : bare, shape, parameters, adapters, stream);
}

}  // namespace

void Matvec(Context& context, const Product& p) {
  Scratch scratch(context);
  LaunchStream(context, "matvec", MatvecKernel<false>, MatvecKernel<true>, CeilDiv(p.out, kSkinnyOutputs),
               CeilDiv(p.in, kSpan), p, PlanAdapters(context, scratch, p.adapters, p.rows.count, 1),
               {.tokens = p.rows.count, .weight_stride = p.in, .x_stride = p.x_stride});
}

void ExpertMatvec(Context& context, const ExpertsArgs& args, const Adapters& gate_up, const Adapters& down) {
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
  LaunchStream(context, "expert gate and up", GateUpKernel<false>, GateUpKernel<true>, routes * width / 8,
               CeilDiv(hidden, kSpan), p, PlanAdapters(context, scratch, gate_up, p.tokens, p.per_token),
               {.tokens = p.tokens, .weight_stride = hidden, .x_stride = args.x.stride});
  LaunchStream(context, "expert down", DownKernel<false>, DownKernel<true>, CeilDiv(hidden, kSkinnyOutputs),
               routes * CeilDiv(width, kSpan), p, PlanAdapters(context, scratch, down, p.tokens, p.per_token),
               {.tokens = p.tokens, .weight_stride = width, .x_stride = width});
}

}  // namespace moiety::cuda
