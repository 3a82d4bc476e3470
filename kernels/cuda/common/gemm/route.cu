// Backend::Route on a GPU. SelectKernel chooses experts from logits that an earlier product wrote. For small batches,
// FusedRouteKernel computes the logits too, and for the fewest tokens the norm before them.
#include "kernels/cuda/common/cache_hints.cuh"
#include "kernels/cuda/common/cluster.cuh"
#include "kernels/cuda/common/gemm/choose_experts.cuh"
#include "kernels/cuda/common/gemm/fused_norm.cuh"
#include "kernels/cuda/common/gemm/route.h"
#include "kernels/cuda/common/ops.h"

#if MOIETY_HOPPER
#include "kernels/cuda/sm90/mailbox.cuh"
#endif

namespace moiety::cuda::MOIETY_TIER {
namespace {

constexpr int kFusedWarps = 8;
constexpr int kFusedThreads = kFusedWarps * kWarpSize;
// The part of a weight that a cluster of FusedRouteKernel holds in registers.
constexpr int kHeldExperts = Cluster::kBlocks * kSkinnyOutputs;
constexpr int kHeldInputs = 2 * kFusedWarps * kSpan;
constexpr int kSelectWarps = 4;

__global__ void __maxnreg__(96) SelectKernel(const __grid_constant__ RouteArgs args) {
  extern __shared__ uint32_t words[];
  LaunchDependents();
  WaitForInputs();
  const int row = blockIdx.x * kSelectWarps + Warp();
  if (row >= args.logits.rows) return;
  __shared__ RowFacts facts_of_warps[kSelectWarps];
  RowFacts& facts = facts_of_warps[Warp()];
  if (Lane() == 0) facts.Fetch(args, row);
  const RouteWorkspace w(args, words + Warp() * RouteWorkspace::Words(args));
  const float* logits = static_cast<const float*>(args.logits.data) + row * args.logits.stride;
#pragma unroll 4
  for (int e = Lane(); e < w.experts; e += kWarpSize) w.scores[e] = logits[e] + LogitBias(args, e);
#pragma unroll 1
  for (int e = Lane(); e < w.experts && args.rule.score != RouterScore::kSoftmax; e += kWarpSize)
    w.scores[e] = ScoreAlone(args.rule.score, w.scores[e]);
  WaitForCopies<0>();
  __syncwarp();
  GateAppended(args, facts, static_cast<const Bf16*>(args.x.data) + row * args.x.stride);
  Select<kMostRoutedExperts>(args, facts, w);
}

// Asks L2 for what the router reads after its wait, besides the tokens.
__device__ __forceinline__ void PrefetchRouter(const RouteArgs& args, int experts, int hidden) {
  if (Lane() == 0 && (hidden > kHeldInputs || experts > kHeldExperts)) {
    Prefetch(args.weight.values.data, int64_t{experts} * hidden, blockIdx.x * Warps() + Warp(), gridDim.x * Warps());
  }
  if (threadIdx.x == kWarpSize && args.gate_weight.values.data != nullptr)
    Prefetch(args.gate_weight.values.data, hidden, 0, 1);
#pragma unroll 1
  for (int e = threadIdx.x; e < experts; e += kFusedThreads) PrefetchForChoice(args, e);
}

// LogitMail carries each token's logits from all blocks of a cluster into the w.scores of the token's block. All
// threads make one, and all call Receive, after which warp 0 may read them.
#if MOIETY_HOPPER

class LogitMail {
 public:
  __device__ LogitMail(const RouteArgs& /*args*/, const RouteWorkspace& w, const Cluster& /*cluster*/) : w_(w) {
    if (threadIdx.x == 0) ExpectMail(Arrived(), w.experts * static_cast<int>(sizeof(float)));
    MeetCluster();
  }

  __device__ void Send(int row, int expert, float logit) const {
    Mailbox(row % kSkinnyTokens, Arrived()).Send(w_.scores + expert, logit);
  }
  __device__ void Receive(bool has_token) const {
    if (has_token) Arrived().Wait(0);
    __syncwarp();
  }

 private:
  __device__ static Barrier& Arrived() {
    __shared__ Barrier arrived;
    return arrived;
  }

  const RouteWorkspace& w_;
};

#else

// Through args.logits.
class LogitMail {
 public:
  __device__ LogitMail(const RouteArgs& args, const RouteWorkspace& w, const Cluster& cluster)
      : logits_(args.logits), w_(w), cluster_(cluster) {}

  __device__ void Send(int row, int expert, float logit) const { Row(row)[expert] = logit; }
  __device__ void Receive(bool has_token) const {
    cluster_.Sync();
    for (int e = Lane(); has_token && Warp() == 0 && e < w_.experts; e += kWarpSize) w_.scores[e] = Row(blockIdx.x)[e];
    __syncwarp();
  }

 private:
  __device__ float* Row(int row) const { return static_cast<float*>(logits_.data) + row * logits_.stride; }

  const View& logits_;
  const RouteWorkspace& w_;
  const Cluster& cluster_;
};

#endif

// Two of a warp's spans of 16 rows of the router's weight, in registers.
class SpanPair {
 public:
  __device__ SpanPair(const WeightRows& rows, int pair)
      : begin_(Begin(pair)), spans_{LoadSpan(rows, begin_), LoadSpan(rows, begin_ + kFusedWarps * kSpan)} {}

  __device__ static int Begin(int pair) { return (Warp() + 2 * pair * kFusedWarps) * kSpan; }

  // Returns `before` plus their product, laid out as Mma's c. `x` is as in MultiplySpan.
  __device__ __forceinline__ float4 Multiply(const Bf16* x, int in, const float4& before) const {
    float sums[2][4] = {{before.x, before.y, before.z, before.w}};
    MultiplySpan(spans_[0], x, begin_, in, sums[0]);
    MultiplySpan(spans_[1], x, begin_ + kFusedWarps * kSpan, in, sums[1]);
    return {sums[0][0] + sums[1][0], sums[0][1] + sums[1][1], sums[0][2] + sums[1][2], sums[0][3] + sums[1][3]};
  }

 private:
  int begin_;
  WeightSpan spans_[2];
};

__device__ __forceinline__ float4 MultiplyPairsFrom(int pair, const WeightRows& rows, const Bf16* x, float4 sums) {
#pragma unroll 1
  for (; SpanPair::Begin(pair) < rows.in; ++pair) sums = SpanPair(rows, pair).Multiply(x, rows.in, sums);
  return sums;
}

// The bytes from one normalised row to the next. The padding avoids bank conflicts.
constexpr int NormedPitch(int hidden) { return RoundUp(hidden * sizeof(Bf16), 128) + 64; }

// A cluster of 8 blocks takes 8 tokens. For the product, each block takes some of the experts and all 8 tokens. Block t
// then routes token t, and stores its part of `norm`. It leaves the registers for a block of GateUpKernel.
//
// With kHeld the whole weight waits in registers, and there are no loops. A kernel this short is bound by fetching its
// instructions, so that case has one of its own.
template <bool kHeld>
__global__ void __maxnreg__(112)
    FusedRouteKernel(const __grid_constant__ RouteArgs args, const __grid_constant__ FusedNorm norm, Cluster cluster) {
  static_assert(Cluster::kBlocks == kSkinnyTokens);
  extern __shared__ __align__(16) char route_memory[];
  __shared__ float4 partial_sums[kFusedWarps + 1][kWarpSize];  // The last row has the biases.
  __shared__ RowFacts facts;
  LaunchDependents();
  const int rows = static_cast<int>(args.x.rows);
  const int hidden = static_cast<int>(args.x.cols);
  const int pitch = NormedPitch(hidden);
  const RouteWorkspace w(args, reinterpret_cast<uint32_t*>(route_memory + norm.rows * pitch));
  const auto token_of = [&](int row) {
    return norm.rows > 0 ? reinterpret_cast<const Bf16*>(route_memory + row * pitch)
                         : static_cast<const Bf16*>(args.x.data) + row * args.x.stride;
  };
  const auto weights_of = [&](int first) {
    return RowsOf(static_cast<const Bf16*>(args.weight.values.data), w.experts, hidden, first);
  };
  const int rank = blockIdx.x % kSkinnyTokens;
  const int first_row = blockIdx.x - rank;
  const bool has_token = blockIdx.x < rows;
  const Bf16* x = first_row + Lane() / 4 < rows ? token_of(first_row + Lane() / 4) : nullptr;
  PrefetchRouter(args, w.experts, hidden);
  const LogitMail mail(args, w, cluster);

  // Thread 4l + i adds up sums[i] of lane l.
  const int own_output = threadIdx.x / 16 + threadIdx.x / 2 % 2 * 8;
  const int own_row = first_row + threadIdx.x / 4 % 4 * 2 + threadIdx.x % 2;
  const auto sends = [&](int first) {
    return threadIdx.x < 4 * kWarpSize && own_row < rows && first + own_output < w.experts;
  };
  const auto own_part = [&](int part) -> float& { return reinterpret_cast<float*>(partial_sums[part])[threadIdx.x]; };
  const auto fetch_bias = [&](int first) {
    if (sends(first)) own_part(kFusedWarps) = LogitBias(args, first + own_output);
  };
  const auto send_logits = [&](int first, const float4& sums) {
    partial_sums[Warp()][Lane()] = sums;
    __syncthreads();
    if (!sends(first)) return;
    float logit = own_part(kFusedWarps);
#pragma unroll
    for (int warp = 0; warp < kFusedWarps; ++warp) logit += own_part(warp);
    mail.Send(own_row, first + own_output, ScoreAlone(args.rule.score, logit));
  };

  int first = rank * kSkinnyOutputs;
  const SpanPair held(weights_of(first), 0);
  fetch_bias(first);
  const auto fetch_facts = [&] {
    if (threadIdx.x == kFusedThreads - 1 && has_token) facts.Fetch(args, blockIdx.x);
  };
  if (norm.rows > 0) {
    NormIntoShared(norm, route_memory, pitch, fetch_facts);
    __syncthreads();
  } else {
    WaitForInputs();
    fetch_facts();
  }
  float4 sums = held.Multiply(x, hidden, {});
  if (!kHeld) sums = MultiplyPairsFrom(1, weights_of(first), x, sums);
  send_logits(first, sums);
#pragma unroll 1
  while (!kHeld && (first += kHeldExperts) < w.experts) {
    fetch_bias(first);
    sums = MultiplyPairsFrom(0, weights_of(first), x, {});
    __syncthreads();
    send_logits(first, sums);
  }

  // Once the logits are here, every block that needs this token's inputs has read them.
  WaitForCopies<0>();
  __syncthreads();
  mail.Receive(has_token);
  if (!has_token) return;
  if (const int warp = FromLane(0, Warp()); warp == 0) {
    Select<kHeld ? kHeldExperts : kMostRoutedExperts>(args, facts, w);
  } else if (warp == 1) {
    GateAppended(args, facts, token_of(blockIdx.x));
  } else if (norm.rows > 0) {
    StoreNorm(norm, blockIdx.x, route_memory + blockIdx.x * pitch, threadIdx.x - 2 * kWarpSize,
              kFusedThreads - 2 * kWarpSize);
  }
}

int WorkspaceBytes(const RouteArgs& args) { return RouteWorkspace::Words(args) * static_cast<int>(sizeof(uint32_t)); }

}  // namespace

bool CanFuseRoute(const Context& context) {
  if (!kHopper) return true;
  // The driver's answer may differ between partitions, and the ranks of a tensor-parallel group must round alike.
  if (context.confined()) return false;
  cudaLaunchAttribute cluster = {.id = cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {kSkinnyTokens, 1, 1};
  const cudaLaunchConfig_t config = {.gridDim = kSkinnyTokens,
                                     .blockDim = kFusedThreads,
                                     .stream = context.stream(),
                                     .attrs = &cluster,
                                     .numAttrs = 1};
  int clusters = 0;
  if (cudaOccupancyMaxActiveClusters(&clusters, FusedRouteKernel<false>, &config) != cudaSuccess) cudaGetLastError();
  return clusters > 0;
}

void FusedRoute(Context& context, const RouteArgs& args) {
  const FusedNorm norm(args.norm, kFusedWarps);
  if (args.norm != nullptr && norm.rows == 0) Norm(context, *args.norm);
  const int bytes = WorkspaceBytes(args) + norm.rows * NormedPitch(norm.cols);
  const bool held = args.logits.cols <= kHeldExperts && args.x.cols <= kHeldInputs;
  Launch(context, "router", held ? FusedRouteKernel<true> : FusedRouteKernel<false>,
         {Blocks(RoundUp(args.x.rows, kSkinnyTokens)), kFusedThreads, bytes, kSkinnyTokens}, args, norm,
         Cluster(context));
}

void SelectRoutes(Context& context, const RouteArgs& args) {
  const int bytes = kSelectWarps * WorkspaceBytes(args);
  Launch(context, "select routes", SelectKernel,
         {Blocks(args.logits.rows, kSelectWarps), kSelectWarps * kWarpSize, bytes}, args);
}

}  // namespace moiety::cuda::MOIETY_TIER
