// The norm before a router, the router's logits and the choice of experts in one kernel, for a decode step. The whole
// weight waits in registers, and each input is read once.
//
// A cluster takes one or two groups of 8 tokens, and each of its 8 blocks takes 256 of their columns. The blocks trade
// their sums of squares, and normalise and multiply their own columns. Block t then gets all blocks' partial logits for
// token t of each group, and routes those tokens.
#include "kernels/cuda/common/cache_hints.cuh"
#include "kernels/cuda/common/chunks.cuh"
#include "kernels/cuda/common/gemm/choose_experts.cuh"
#include "kernels/cuda/sm90/mailbox.cuh"

namespace moiety::cuda::sm90 {
namespace {

constexpr int kBlocks = kSkinnyTokens;  // Of a cluster.
constexpr int kWarps = kSkinnyTokens;
constexpr int kMostExperts = kWarps * kSkinnyOutputs;
constexpr int kBlockColumns = kWarpSize * kChunk;
constexpr int kSpans = kBlockColumns / kSpan;
constexpr int kMostClusters = 16;  // More would not all run at once.
constexpr int kMostGroups = 2;     // With more, separate kernels are as fast.

// What a block keeps in shared memory for one group of tokens.
struct Group {
  Bf16 normed[kSkinnyTokens][kBlockColumns + 32];  // The padding avoids bank conflicts.
  float4 logits[kBlocks][kWarpSize];               // Of this block's token, by sender. See SendLogits.
  float squares[kSkinnyTokens][kBlocks];
  RowFacts facts;
};

// Sends a warp's sums, laid out as Mma's c, to the blocks of the group's first `tokens` tokens. Element i of
// Group::logits gets the experts 16 * (i / 4) + 2 * (i % 4) + {0, 1, 8, 9}.
__device__ __forceinline__ void SendLogits(const float (&sums)[4], int tokens, Group& group, const Barrier& arrived) {
  const bool odd = Lane() / 4 % 2 == 1;
  const float low = __shfl_xor_sync(kAllLanes, odd ? sums[0] : sums[1], 4);
  const float high = __shfl_xor_sync(kAllLanes, odd ? sums[2] : sums[3], 4);
  const int token = SumToken(odd ? 1 : 0);
  if (token >= tokens) return;
  Mailbox(token, arrived)
      .Send(&group.logits[blockIdx.x % kBlocks][4 * Warp() + Lane() / 8],
            odd ? float4{low, sums[1], high, sums[3]} : float4{sums[0], low, sums[2], high});
}

// The expert of component i of this lane's element of Group::logits.
__device__ __forceinline__ int OwnExpert(int i) {
  return Lane() / 4 * kSkinnyOutputs + Lane() % 4 * 2 + i / 2 * 8 + i % 2;
}

// In the norm, warp w takes token w of each group, and a lane one chunk. In the product it takes 16 experts. At the
// end, warp g routes the block's token of group g.
template <int kGroups>
__global__ void __maxnreg__(112)
    NormRouteKernel(const __grid_constant__ RouteArgs args, const __grid_constant__ NormArgs norm) {
  extern __shared__ uint32_t words[];
  __shared__ Group groups[kGroups];
  __shared__ Barrier squares_arrived;
  __shared__ Barrier logits_arrived[kGroups];
  const int rank = blockIdx.x % kBlocks;
  const int first_row = (blockIdx.x - rank) * kGroups;
  const int tokens = static_cast<int>(args.x.rows) - first_row;  // It may be more than the cluster's.
  const int hidden = static_cast<int>(args.x.cols);
  const int warp = FromLane(0, Warp());
  const int own_token = warp * kSkinnyTokens + rank;
  const bool routes = warp < kGroups && own_token < tokens;
  const RouteWorkspace w(args, words + warp * RouteWorkspace::Words(args));

  const WeightRows rows =
      RowsOf(static_cast<const Bf16*>(args.weight.values.data), w.experts, hidden, warp * kSkinnyOutputs);
  WeightSpan spans[kSpans];
#pragma unroll
  for (int i = 0; i < kSpans; ++i) spans[i] = LoadSpan(rows, rank * kBlockColumns + i * kSpan);
  const int column = rank * kBlockColumns + Lane() * kChunk;
  const auto* scales_at = reinterpret_cast<const uint4*>(static_cast<const Bf16*>(norm.weight.data) + column);
  const uint4 packed_scales = column < hidden ? *scales_at : uint4{};
  const auto exists = [&](int group) { return group * kSkinnyTokens + warp < tokens && column < hidden; };
  const auto chunk_of = [&]<typename T>(const View& view, int group, T /*type*/) {
    return static_cast<T*>(view.data) + (first_row + group * kSkinnyTokens + warp) * view.stride + column;
  };
#pragma unroll
  for (int g = 0; g < kGroups; ++g) {
    if (exists(g)) PrefetchLine(chunk_of(norm.residual, g, float{}));
  }
  if (threadIdx.x < w.experts) PrefetchForChoice(args, threadIdx.x);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (routes && OwnExpert(i) < w.experts) w.scores[OwnExpert(i)] = LogitBias(args, OwnExpert(i));
  }
  if (threadIdx.x < kGroups) ExpectMail(logits_arrived[threadIdx.x], sizeof(Group::logits));
  if (threadIdx.x == kGroups) ExpectMail(squares_arrived, kGroups * sizeof(Group::squares));
  MeetCluster();
  WaitForInputs();
  LaunchDependents();  // No sooner, or later kernels would take bandwidth from the product before this one.

  uint4 updates[kGroups] = {};
  Chunk values[kGroups] = {};
#pragma unroll
  for (int g = 0; g < kGroups; ++g) {
    if (!exists(g)) continue;
    updates[g] = *reinterpret_cast<const uint4*>(chunk_of(norm.x, g, Bf16{}));
    LoadChunk(chunk_of(norm.residual, g, float{}), true, kChunk, values[g]);
  }
  if (routes && Lane() == 0) groups[warp].facts.Fetch(args, first_row + own_token);
  __syncwarp();
#pragma unroll
  for (int g = 0; g < kGroups; ++g) {
    Chunk update;
    Unpack8(updates[g], update);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      values[g][i] = fmaf(norm.x_scale, update[i], values[g][i]);
      sum = fmaf(values[g][i], values[g][i], sum);
    }
    sum = WarpSum(sum);
    if (Lane() < kBlocks) Mailbox(Lane(), squares_arrived).Send(&groups[g].squares[warp][rank], sum);
  }
#pragma unroll
  for (int g = 0; g < kGroups; ++g) {
    if (exists(g)) StoreChunk(chunk_of(norm.residual, g, float{}), true, kChunk, values[g]);
  }
  Chunk scales;
  Unpack8(packed_scales, scales);
  const float inverse_columns = 1.0F / static_cast<float>(hidden);
  squares_arrived.Wait(0);
  __syncwarp();
#pragma unroll
  for (int g = 0; g < kGroups; ++g) {
    const float sum = WarpSum<kBlocks>(groups[g].squares[warp][Lane() % kBlocks]);
    const float factor = exists(g) ? rsqrtf(fmaf(sum, inverse_columns, norm.eps)) : 0.0F;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[g][i] = values[g][i] * factor * (scales[i] + norm.weight_offset);
    StoreChunk(groups[g].normed[warp] + Lane() * kChunk, true, kChunk, values[g]);
    if (exists(g)) StoreChunk(chunk_of(norm.out, g, Bf16{}), true, kChunk, values[g]);
  }
  __syncthreads();

#pragma unroll
  for (int g = 0; g < kGroups; ++g) {
    float parts[kSpans][4] = {};
#pragma unroll
    for (int i = 0; i < kSpans; ++i)
      MultiplySpan(spans[i], groups[g].normed[Lane() / 4], i * kSpan, kBlockColumns, parts[i]);
#pragma unroll
    for (int i = 0; i < 4; ++i) parts[0][i] += parts[1][i];
    SendLogits(parts[0], tokens - g * kSkinnyTokens, groups[g], logits_arrived[g]);
  }
  if (!routes) return;

  WaitForCopies<0>();
  logits_arrived[warp].Wait(0);
  float logits[4] = {};
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    const float4 part = groups[warp].logits[block][Lane()];
    logits[0] += part.x, logits[1] += part.y, logits[2] += part.z, logits[3] += part.w;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (const int e = OwnExpert(i); e < w.experts) w.scores[e] = ScoreAlone(args.rule.score, w.scores[e] + logits[i]);
  }
  __syncwarp();
  Select<kMostExperts>(args, groups[warp].facts, w);
}

}  // namespace

bool FitsNormRoute(const RouteArgs& args) {
  const NormArgs* norm = args.norm;
  // For one row FusedRoute takes the norm too, and is quicker.
  return args.x.rows > 1 && args.x.rows <= kMostClusters * kMostGroups * kSkinnyTokens &&
         args.x.cols <= kBlocks * kBlockColumns && args.logits.cols <= kMostExperts && !args.gate_logits &&
         norm != nullptr && norm->residual && HasWholeChunks(norm->x) && HasWholeChunks(norm->residual) &&
         HasWholeChunks(norm->weight) && HasWholeChunks(norm->out);
}

void NormRoute(Context& context, const RouteArgs& args) {
  const int groups = args.x.rows > kMostClusters * kSkinnyTokens ? kMostGroups : 1;
  const int bytes = groups * RouteWorkspace::Words(args) * static_cast<int>(sizeof(uint32_t));
  Launch(context, "norm and router", groups == 1 ? NormRouteKernel<1> : NormRouteKernel<kMostGroups>,
         {Blocks(args.x.rows, groups * kSkinnyTokens) * kBlocks, kWarps * kWarpSize, bytes, kBlocks}, args, *args.norm);
}

}  // namespace moiety::cuda::sm90
