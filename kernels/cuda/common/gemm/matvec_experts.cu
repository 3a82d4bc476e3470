// ExpertMatvec: the experts of up to 8 tokens, in any weight format, with their adapters. stream.cuh describes how a
// product works.
//
// There are two kernels, and both products have a row for each route. The first one's y is the second one's x: the
// activations, already multiplied by the route's weight. Either kernel takes more than half of a multiprocessor's
// registers, so no two blocks share one, and a block of DownKernel starts as one of GateUpKernel ends.
#include "kernels/cuda/common/gemm/few_routes.cuh"
#include "kernels/cuda/common/gemm/matvec_block.cuh"

namespace moiety::cuda::MOIETY_TIER {
namespace {

constexpr int kRegisters = 72;
// The buffers of a streamer. DownKernel has more, since it fills them while it waits for the activations.
constexpr int kGateUpDepth = 2;
constexpr int kDownDepth = 3;
// The last warp reads the adapter slots, and the one before it the routes.
constexpr int kRoutesWarp = kStreamThreads / kWarpSize - 2;

// The sizes of one expert's gate and up weight.
struct GateUpShape {
  Divisor strips;
  int rows;
  int first_up;  // The first of its up rows. 0 without a gate, when one row gives both inputs of the activation.
};

// A strip is 8 gate rows of a chosen expert, and their 8 up rows.
template <typename Buffer>
class GateUpStage {
 public:
  static constexpr int kRouteLanes = 1;

  __device__ GateUpStage(const MatvecPlan& plan, const GateUpShape& shape, const FewRoutes& routes)
      : p_(plan.product),
        layout_(plan.layout),
        shape_(shape),
        routes_(routes),
        share_{routes.chosen_count * shape.strips.value, layout_.spans.value},
        inputs_(SharedAddress(TokenRow(layout_, min(Buffer::LaneToken(), plan.stream.tokens - 1)))) {}

  __device__ const Share& share() const { return share_; }
  __device__ Span Weights(int strip, int span) const {
    const int place = shape_.strips.Quotient(strip);
    const int gate = routes_.chosen[place] * shape_.rows + FirstRow(strip, place);
    return SpanOf<Buffer>(p_, layout_, gate, gate + shape_.first_up, kSkinnyOutputs, span);
  }
  __device__ uint32_t Inputs(int span) const { return inputs_ + span * Buffer::kTokenBytes; }
  __device__ int ExpertOf(int route) const { return routes_.experts[route]; }
  __device__ const char* InputOf(unsigned route) const { return TokenRow(layout_, route / p_.rows.per_token); }

  template <typename Visit>
  __device__ __forceinline__ void ForEachRoute(const Output& output, int /*lane*/, Visit visit) const {
    const int place = shape_.strips.Quotient(output.strip);
    const int route = routes_.route_of[place][output.token];
    const int row = FirstRow(output.strip, place) + output.row % 8 + (output.row < 8 ? 0 : shape_.first_up);
    if (route >= 0) visit(RouteRow{route, output.token, routes_.chosen[place], row, 1});
  }
  __device__ __forceinline__ auto StoreOf(const Output& output) const {
    Bf16* to = nullptr;
    float weight = 0;
    if (output.exists && output.row < 8) {
      ForEachRoute(output, 0, [&](const RouteRow& at) {
        to = static_cast<Bf16*>(p_.y) + at.route * p_.y_stride + at.row;
        weight = routes_.weights[at.route];
      });
    }
    return [&activation = p_.activation, to, weight](float gate) {
      const float value = weight * Activate(activation, gate, __shfl_down_sync(kAllLanes, gate, 8));
      if (to != nullptr) *to = ToBf16(value);
    };
  }

 private:
  __device__ int FirstRow(int strip, int place) const { return (strip - place * shape_.strips.value) * 8; }

  const Product& p_;
  const SpanLayout& layout_;
  const GateUpShape& shape_;
  const FewRoutes& routes_;
  Share share_;
  uint32_t inputs_;
};

// The weighted sum over experts is one long product: a strip is 16 rows of every chosen expert, end to end. A token's
// inputs are `zeros` where it did not choose the expert.
template <typename Buffer>
class DownStage {
 public:
  static constexpr int kRouteLanes = 8;

  __device__ DownStage(const MatvecPlan& plan, const FewRoutes& routes, const uint4* zeros)
      : p_(plan.product),
        layout_(plan.layout),
        routes_(routes),
        share_{(p_.out + kSkinnyOutputs - 1) / kSkinnyOutputs, routes.chosen_count * layout_.spans.value},
        zeros_(zeros) {}

  __device__ const Share& share() const { return share_; }
  __device__ Span Weights(int strip, int span) const {
    const int place = layout_.spans.Quotient(span);
    const int first = strip * kSkinnyOutputs;
    const int row = routes_.chosen[place] * p_.out + first;
    return SpanOf<Buffer>(p_, layout_, row, row + 8, p_.out - first, span - place * layout_.spans.value);
  }
  __device__ uint32_t Inputs(int span) const {
    const int place = layout_.spans.Quotient(span);
    const int route = routes_.route_of[place][Buffer::LaneToken()];
    const int offset = route * layout_.token_pitch + (span - place * layout_.spans.value) * Buffer::kTokenBytes;
    return route < 0 ? SharedAddress(zeros_) : SharedAddress(InputOf(0)) + offset;
  }
  __device__ int ExpertOf(int route) const { return routes_.experts[route]; }
  __device__ const char* InputOf(int route) const { return TokenRow(layout_, route); }

  template <typename Visit>
  __device__ __forceinline__ void ForEachRoute(const Output& output, int lane, Visit visit) const {
    const int row = output.strip * kSkinnyOutputs + output.row;
#pragma unroll 1
    for (int j = lane; j < p_.rows.per_token && row < p_.out; j += kRouteLanes) {
      const int route = output.token * p_.rows.per_token + j;
      if (ExpertOf(route) >= 0) visit(RouteRow{route, output.token, ExpertOf(route), row, routes_.weights[route]});
    }
  }
  __device__ auto StoreOf(const Output& output) const { return PlainStore(p_, output); }

 private:
  const Product& p_;
  const SpanLayout& layout_;
  const FewRoutes& routes_;
  Share share_;
  const uint4* zeros_;
};

template <typename Buffer>
__global__ void __maxnreg__(kRegisters)
    GateUpKernel(const __grid_constant__ MatvecPlan plan, const __grid_constant__ GivenRoutes given,
                 const __grid_constant__ GateUpShape shape) {
  __shared__ FewRoutes routes;
  __shared__ int adapter_slots[kSkinnyTokens];
  StreamRing<Buffer> ring(plan.stream);
  WaitForInputs();
  LaunchDependents();  // After the wait, so that DownKernel may read the routes before its own.
  if (const int warp = FromLane(0, Warp()); warp == kRoutesWarp) {
    routes.Fill(given);
  } else if (warp > kRoutesWarp) {
    ReadAdapterSlots(plan.product, plan.stream.tokens, adapter_slots);
  } else {
    FetchTokens<Buffer, kRoutesWarp * kWarpSize>(plan.product, plan.layout, plan.stream.tokens);
  }
  __syncthreads();
  RunStage(
      plan, GateUpStage<Buffer>(plan, shape, routes), ring, adapter_slots, [] {}, [] {});
}

template <typename Buffer>
__global__ void __maxnreg__(kRegisters)
    DownKernel(const __grid_constant__ MatvecPlan plan, const __grid_constant__ GivenRoutes given) {
  __shared__ FewRoutes routes;
  __shared__ int adapter_slots[kSkinnyTokens];
  __shared__ uint4 zeros[Buffer::kTokenBytes / sizeof(uint4)];
  LaunchDependents();
  StreamRing<Buffer> ring(plan.stream);
  if (threadIdx.x < Buffer::kTokenBytes / sizeof(uint4)) zeros[threadIdx.x] = {};
  if (FromLane(0, Warp()) == kRoutesWarp) routes.Fill(given);
  ReadAdapterSlots(plan.product, plan.stream.tokens, adapter_slots);
  __syncthreads();
  const auto fetch_activations = [&] {
    WaitForInputs();
    FetchTokens<Buffer>(plan.product, plan.layout, given.count);
    __syncthreads();
  };
  RunStage(plan, DownStage<Buffer>(plan, routes, zeros), ring, adapter_slots, fetch_activations, [] {});
}

SpanLayout LayoutOf(const Product& p) {
  return WithBuffer(p, [&](auto buffer) { return SpanLayout(buffer, p); });
}

// For a product whose x has `rows` rows.
StreamPlan PlanRings(const Product& p, int tokens, int rows, int depth) {
  const int buffer_bytes = WithBuffer(p, [](auto buffer) { return buffer.kBytes; });
  return PlanLongStream(tokens, int64_t{rows} * LayoutOf(p).token_pitch, buffer_bytes, depth);
}

}  // namespace

bool ExpertMatvec(Context& context, const MatvecGpu& gpu, const ExpertsArgs& args, Product gate_up, Product down) {
  const auto tokens = static_cast<int>(args.x.rows);
  const auto per_token = static_cast<int>(args.routes.slots.cols);
  const int routes = tokens * per_token;
  const StreamPlan gate_up_rings = PlanRings(gate_up, tokens, tokens, kGateUpDepth);
  const StreamPlan down_rings = PlanRings(down, tokens, routes, kDownDepth);
  if (std::min(gate_up_rings.buffers, down_rings.buffers) < kStreamers) return false;

  const int width = down.in;
  Scratch scratch(context);
  Bf16* activations = scratch.Take<Bf16>(int64_t{routes} * width);
  gate_up.y = activations;
  down.x = activations;
  gate_up.y_stride = down.x_stride = width;
  gate_up.rows = down.rows = {.count = routes, .per_token = per_token};
  gate_up.activation = args.activation;
  const GivenRoutes given = {args.routes.slots.as<int32_t>(),
                             args.routes.weights.as<float>(),
                             routes,
                             Divisor(per_token),
                             args.first_slot,
                             gate_up.experts};
  const auto launch = [&](const char* name, auto kernel, const Product& p, const StreamPlan& rings, auto... more) {
    const int blocks = context.multiprocessors();
    Launch(context, name, kernel, {Blocks(blocks), kStreamThreads, rings.bytes},
           MatvecPlan{p, LayoutOf(p), rings, ShrinkPlan(context, scratch, p, blocks, gpu.alone)}, given, more...);
  };
  const auto rows = static_cast<int>(args.gate_up.out());
  launch("expert gate and up", WithBuffer(gate_up, []<typename Buffer>(Buffer) { return &GateUpKernel<Buffer>; }),
         gate_up, gate_up_rings, GateUpShape{Divisor(width / 8), rows, rows - width});
  launch("expert down", WithBuffer(down, []<typename Buffer>(Buffer) { return &DownKernel<Buffer>; }), down,
         down_rings);
  return true;
}

}  // namespace moiety::cuda::MOIETY_TIER
