// A dense product of up to a few hundred rows, such as attention's projections in a decode step. It is over in
// microseconds, so what counts is how little is left to do once its inputs are ready.
//
// A cluster takes up to 128 weight rows and 128 tokens, and each of its blocks a part of the inputs. So most
// multiprocessors work, and each reads few tokens. While earlier kernels still run, a block loads its first weights and
// asks L2 for the others. At the end, each warp gets the other blocks' sums for some of the tokens, and stores those.
// With many tokens a cluster may be a single block.
//
// In a block two warps load, into a ring of stages, and one or two warpgroups multiply 64 weight rows each.
#include "kernels/cuda/common/gemm/clustered.h"

#include <algorithm>
#include <optional>

#include "kernels/cuda/common/cache_hints.cuh"
#include "kernels/cuda/common/gemm/skinny.cuh"
#include "kernels/cuda/sm90/cluster_fit.h"
#include "kernels/cuda/sm90/clustered_outputs.cuh"
#include "kernels/cuda/sm90/expand_multiply.cuh"
#include "kernels/cuda/sm90/mailbox.cuh"
#include "kernels/cuda/sm90/tensor_map.h"

namespace moiety::cuda::sm90 {

#define MOIETY_NAMES_48 MOIETY_NAMES_28 MOIETY_TEN(3) MOIETY_TEN(4)
#define MOIETY_SUMS_48(i) MOIETY_SUMS_32(i), MOIETY_SUMS_16(i + 32)
MOIETY_WGMMA(96, 48)

namespace {

constexpr int kMostTokens = 128;  // Of a cluster.
constexpr int kMostRows = 512;
constexpr int kMostFp8Rows = 64;  // With more, the registers run out.
constexpr int kFewRows = 64;      // Up to here a product is bound by memory, not by its blocks' loads from L2.
constexpr int kWarps = 8;         // That multiply.
constexpr int kMostOutputs = kWarps * kSkinnyOutputs;
constexpr int kThreads = (kWarps + 2) * kWarpSize;
constexpr int kMostStages = 12;
constexpr int kMostPrefetchedSteps = 12;
constexpr int kMostSplits = 8;
// All that a tile's offset in the ring can have. Masking with them lets the compiler simplify the tile's descriptors.
constexpr int kOffsetBits = 0x3fc00;

struct Maps {
  CUtensorMap weight;
  CUtensorMap tokens;
};

struct Plan {
  int outputs;      // Of a cluster: a multiple of 16. Warps beyond them multiply whatever follows in the ring, and drop
                    // that.
  int splits;       // The blocks of a cluster.
  int steps;        // Of kTileRowBytes of each weight row, in the whole product.
  int groups;       // Of a cluster's tokens.
  int groups_each;  // That one warp stores.
  int token_tiles;  // In a step: one, or two with FP8 weights.
  int stages;
  int barriers;    // Their offset in shared memory.
  bool y_aligned;  // y is BF16, and can be stored in whole chunks.
  // Whether later kernels start only once the inputs are ready. That suits a sublayer's last product, which is the one
  // that narrows: what follows it would otherwise take memory's bandwidth from the attention before it.
  bool holds_back;
  int inverse;  // Of `splits`, times 2^16.

  // That multiply: one warpgroup or both.
  __host__ __device__ int warps() const { return outputs > kMostOutputs / 2 ? kWarps : kWarps / 2; }

  __device__ int FirstToken(int group) const { return (blockIdx.z * groups + group) * kSkinnyTokens; }
  __host__ __device__ int weight_bytes() const { return outputs * kTileRowBytes; }
  __host__ __device__ int token_bytes() const { return groups * kSkinnyTokens * kTileRowBytes; }
  __host__ __device__ int stage_bytes() const { return weight_bytes() + token_tiles * token_bytes(); }
  // Once the cluster has multiplied, the ring's memory holds each warp's sums, and then the other blocks' that it
  // stores.
  __host__ __device__ int warp_sums() const { return (groups + (splits - 1) * groups_each) * kWarpSize; }
};

struct Barriers {
  Barrier full[kMostStages];
  Barrier empty[kMostStages];
  Barrier mail[kWarps];
};

// This block's part of the product.
struct Part {
  int first_output;
  int first_step;
  int steps;

  __device__ Part(const Plan& plan)
      : first_output(blockIdx.y * plan.outputs),
        first_step(plan.steps * blockIdx.x / gridDim.x),
        steps(plan.steps * (blockIdx.x + 1) / gridDim.x - first_step) {}
};

// `rank` modulo the blocks of a cluster, without a division.
__device__ __forceinline__ int Wrapped(const Plan& plan, int rank) {
  return rank - (rank * plan.inverse >> 16) * plan.splits;
}

// The groups that this warp's counterpart in block `rank` stores. The shares are uneven, so they rotate from warp to
// warp.
struct Share {
  int first;
  int count;

  __device__ Share(const Plan& plan, int rank)
      : first(Wrapped(plan, rank + Warp()) * plan.groups_each),
        count(max(min(plan.groups - first, plan.groups_each), 0)) {}
};

// A place in the ring.
struct Turn {
  int stage = 0;
  uint32_t parity = 0;

  __device__ void Advance(const Plan& plan) {
    if (++stage == plan.stages) stage = 0, parity ^= 1;
  }
  __device__ int offset(const Plan& plan) const { return stage * plan.stage_bytes() & kOffsetBits; }
};

// One thread of a warp calls copy(step, offset in the ring, barrier) for each step, to load `bytes` of its stage. That
// takes it about as long as the products of a small step, so the weights and the tokens have a warp each.
template <typename Copy>
__device__ __forceinline__ void Load(const Plan& plan, const Part& part, int bytes, Barriers& barriers,
                                     const Copy& copy) {
  uint32_t elected;  // A test of the lane would make the compiler wrap each copy in a loop over the lanes.
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}" : "=r"(elected));
  if (elected == 0) return;
  Turn turn;
#pragma unroll 1
  for (int step = 0; step < part.steps; ++step, turn.Advance(plan)) {
    barriers.empty[turn.stage].WaitUnbounded(turn.parity ^ 1);  // Earlier kernels may take any time.
    barriers.full[turn.stage].ArriveExpecting(bytes);
    copy(part.first_step + step, turn.offset(plan), barriers.full[turn.stage]);
  }
}

// Every warp that multiplies calls, once it has finished with `stage`.
__device__ __forceinline__ void Release(Barriers& barriers, int stage) {
  if (Lane() == 0) barriers.empty[stage].Arrive();
  __syncwarp();
}

// Asks L2 for the weights that do not fit in the ring. A thread takes one row, and blocks with the same rows
// share them out.
__device__ __forceinline__ void PrefetchWeights(const Product& p, const Plan& plan, const Part& part) {
  const int row = part.first_output + threadIdx.x;
  const int row_bytes = static_cast<int>(WeightRowBytes(p));
  const int begin = (part.first_step + plan.stages) * kTileRowBytes;
  const int end =
      min((part.first_step + min(part.steps, plan.stages + kMostPrefetchedSteps)) * kTileRowBytes, row_bytes);
  if (threadIdx.x % gridDim.z == blockIdx.z && threadIdx.x < plan.outputs && row < p.out && begin < end)
    PrefetchToL2(static_cast<const char*>(p.weight) + int64_t{row} * row_bytes + begin, end - begin);
  __syncwarp();
}

template <int kTokens>
__device__ __forceinline__ void Multiply(const Plan& plan, const Part& part, uint32_t ring, Barriers& barriers,
                                         float (&sums)[kTokens / 2]) {
  const TileDescriptor<> weights(ring + threadIdx.x / kWarpgroupSize * 64 * kTileRowBytes);
  const TileDescriptor<> tokens(ring + plan.weight_bytes());
  Turn turn;
  Pin(sums);
#pragma unroll 1
  for (int step = 0, previous = 0; step < part.steps; ++step, previous = turn.stage, turn.Advance(plan)) {
    const int offset = turn.offset(plan);
    barriers.full[turn.stage].Wait(turn.parity);
    FenceWgmma();
#pragma unroll
    for (int i = 0; i < 4; ++i) Wgmma(sums, weights.At(offset) + 2 * i, tokens.At(offset) + 2 * i);  // 32 bytes apart.
    OverlapWgmma();
    if (step > 0 && step + plan.stages <= part.steps) Release(barriers, previous);
  }
  WaitForWgmma<0>();
  Pin(sums);
}

// Multiply for FP8 weights, which are expanded in registers. It waits for the inputs itself, after its first scales.
template <int kTokens>
__device__ __forceinline__ void MultiplyFp8(const Product& p, const Plan& plan, const Part& part, const char* ring,
                                            Barriers& barriers, float (&sums)[kTokens / 2]) {
  using Shape = TileShape<Operands::kFp8Weights, 2, kTokens, 2>;
  const int first_row = Warp() * kSkinnyOutputs;
  const auto scales_of = [&](int half) {
    const int row = min(part.first_output + first_row + SumOutput(2 * half), p.out - 1);
    return reinterpret_cast<const float*>(ScalesOf(p, row)) + part.first_step;
  };
  const float* const rows[2] = {scales_of(0), scales_of(1)};
  float scales[2] = {rows[0][0], rows[1][0]};
  const TileDescriptor<> tokens(SharedAddress(ring) + plan.weight_bytes());
  if (!p.x_ready) WaitForInputs();
  Turn turn;
#pragma unroll 1
  for (int step = 0; step < part.steps; ++step, turn.Advance(plan)) {
    const Expander<Shape> expander(ring + turn.offset(plan), scales, first_row, Lane());
#pragma unroll
    for (int half = 0; half < 2; ++half) scales[half] = rows[half][min(step + 1, part.steps - 1)];
    barriers.full[turn.stage].Wait(turn.parity);
    MultiplyExpanded<Shape::kDepth>(expander, tokens, turn.offset(plan), plan.token_bytes() & kOffsetBits, sums);
    if (step + plan.stages < part.steps) Release(barriers, turn.stage);
  }
#pragma unroll
  for (float& sum : sums) sum *= kLargestScale;  // See codes.cuh.
}

// Moves the warp's sums to `own`, and sends each other block its share of them.
template <int kGroups>
__device__ __forceinline__ void SendSums(const Plan& plan, float (&sums)[kGroups][4], float4* own,
                                         const Barrier& mail) {
  const int rank = Wrapped(plan, blockIdx.x + 1 + Lane());
  const Share share(plan, rank);
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    float(&four)[4] = sums[group];
    if (group < plan.groups) own[group * kWarpSize + Lane()] = {four[0], four[1], four[2], four[3]};
    four[0] = four[1] = four[2] = four[3] = 0;
  }
  FenceAsyncProxy();
  __syncwarp();
  if (Lane() < plan.splits - 1 && share.count > 0) {
    Mailbox(rank, mail)
        .Copy(own + (plan.groups + Lane() * plan.groups_each) * kWarpSize, own + share.first * kWarpSize,
              share.count * kWarpSize);
  }
  __syncwarp();
}

// Adds every block's sums for this warp's share, which is at most half of the groups.
template <int kGroups>
__device__ __forceinline__ void AddShares(const Plan& plan, const Share& share, const float4* own,
                                          float (&sums)[kGroups][4]) {
#pragma unroll 1
  for (int sender = 0, place = share.first; sender < plan.splits; place = plan.groups + sender++ * plan.groups_each) {
#pragma unroll
    for (int i = 0; i < kGroups / 2; ++i) {
      const float4 part = i < share.count ? own[(place + i) * kWarpSize + Lane()] : float4{};
      sums[i][0] += part.x, sums[i][1] += part.y, sums[i][2] += part.z, sums[i][3] += part.w;
    }
  }
}

// With more, the next kernel's blocks could not start beside these.
constexpr int MostRegisters(int tokens, bool fp8) { return tokens > 64 || fp8 ? 96 : tokens > 32 ? 88 : 72; }

template <int kTokens, bool kFp8>
__global__ void __maxnreg__(MostRegisters(kTokens, kFp8))
    ClusteredKernel(const __grid_constant__ Maps maps, const __grid_constant__ Product p,
                    const __grid_constant__ Plan plan) {
  extern __shared__ __align__(1024) char clustered_memory[];
  if (!plan.holds_back) LaunchDependents();
  auto& barriers = *reinterpret_cast<Barriers*>(clustered_memory + plan.barriers);
  const uint32_t ring = SharedAddress(clustered_memory);
  const Part part(plan);
  const Share share(plan, blockIdx.x);
  if (threadIdx.x < plan.stages) {
    barriers.full[threadIdx.x].Init(2);
    barriers.empty[threadIdx.x].Init(plan.warps());
  }
  if (Lane() == 0 && Warp() < kWarps)
    ExpectMail(barriers.mail[Warp()], share.count * (plan.splits - 1) * kWarpSize * sizeof(float4));
  if (threadIdx.x == kWarps * kWarpSize) asm volatile("prefetch.tensormap [%0];" ::"l"(&maps.tokens));
  FenceAsyncProxy();
  __syncthreads();
  const int warp = __shfl_sync(kAllLanes, Warp(), 0);
  constexpr int kTokenTiles = kFp8 ? 2 : 1;
  if (warp == kWarps) {
    return Load(plan, part, plan.weight_bytes(), barriers, [&](int step, int offset, Barrier& full) {
      CopyTensor(ring + offset, maps.weight, {step * kTokenTiles * kTileInputs, part.first_output, 0, 0, 0}, full,
                 EvictFirst());
    });
  }
  if (warp > kWarps) {
    if (!p.x_ready) WaitForInputs();
    return Load(plan, part, kTokenTiles * plan.token_bytes(), barriers, [&](int step, int offset, Barrier& full) {
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        CopyTensor(ring + offset + plan.weight_bytes() + tile * plan.token_bytes(), maps.tokens,
                   (step * kTokenTiles + tile) * kTileInputs, plan.FirstToken(0), full);
      }
    });
  }
  if (warp >= plan.warps()) return;  // The cluster's barriers do not wait for warps that have ended.

  PrefetchWeights(p, plan, part);
  typename WarpOutputs<kTokens>::Sums sums = {};
  auto& flat = reinterpret_cast<float(&)[kTokens / 2]>(sums);
  if constexpr (kFp8) MultiplyFp8<kTokens>(p, plan, part, clustered_memory, barriers, flat);
  if (!p.x_ready) WaitForInputs();
  if (plan.holds_back) LaunchDependents();
  const int first_token = plan.FirstToken(share.first);
  const bool stores = warp * kSkinnyOutputs < plan.outputs;
  WarpOutputs<kTokens> outputs(p, part.first_output + warp * kSkinnyOutputs, first_token,
                               stores ? min(share.count * kSkinnyTokens, p.rows.count - first_token) : 0);
  if constexpr (!kFp8) Multiply<kTokens>(plan, part, ring, barriers, flat);
  float4* own = reinterpret_cast<float4*>(clustered_memory) + warp * plan.warp_sums();
  if (plan.splits > 1) {
    MeetCluster();  // Every ring is free.
    if (!stores) return;
    SendSums(plan, sums, own, barriers.mail[warp]);
  }
  WaitForInputs();
  if (p.adapters.table != nullptr) outputs.AddAdapters(sums);
  if (plan.splits > 1) {
    barriers.mail[warp].Wait(0);
    AddShares(plan, share, own, sums);
  }
  outputs.Store(sums, plan.y_aligned);
  if (plan.splits > 1) MeetCluster();  // Every copy has landed.
}

// The tokens of the kernel's instance for a plan.
int KernelTokens(const Plan& plan) { return RoundUp(plan.groups * kSkinnyTokens, kWarpSize); }

// A block's time, as the bytes that it could load meanwhile.
int64_t CostOf(const Product& p, const Plan& plan) {
  constexpr int kLeastStep = 16 << 10;  // A smaller step takes no less time.
  constexpr int kPlacing = 48 << 10;    // A larger cluster waits longer for room beside a wide step's kernels.
  const int products = plan.warps() * kWarpSize * KernelTokens(plan);
  const int64_t sent =
      int64_t{plan.outputs} * plan.groups * kSkinnyTokens * sizeof(float) * (plan.splits - 1) / plan.splits;
  // Sending is about half as fast as loading.
  return CeilDiv(plan.steps, plan.splits) * std::max({plan.stage_bytes(), products, kLeastStep}) + 2 * sent +
         (p.rows.count > kFewRows ? (plan.splits - 1) * kPlacing : 0);
}

// Chooses the clusters' outputs, tokens and blocks so that all run at once, and each block takes the least time.
std::optional<Plan> Divide(const Context& context, const Product& p) {
  const int rows = p.rows.count;
  const int token_tiles = p.format == WeightFormat::kFp8 ? 2 : 1;
  const int steps = static_cast<int>(CeilDiv(p.in, token_tiles * kTileInputs));
  const int fewest_tiles = static_cast<int>(CeilDiv(rows, kMostTokens));
  // The next kernels start on the other multiprocessors, which gains more than using those too.
  const int blocks = context.multiprocessors() * (rows <= kFewRows ? 9 : 11) / 12;
  std::optional<Plan> best;
  for (int row_tiles = fewest_tiles; row_tiles <= fewest_tiles + (fewest_tiles > 1 ? 1 : 0); ++row_tiles) {
    const int groups = static_cast<int>(CeilDiv(rows, row_tiles * kSkinnyTokens));
    for (int splits = rows <= kFewRows ? 2 : 1; splits <= std::min(kMostSplits, steps / 2); ++splits) {
      const int clusters = std::min(ClustersThatFit(context, splits), blocks / splits) / row_tiles;
      const int outputs = clusters > 0 ? RoundUp(CeilDiv(p.out, clusters), kSkinnyOutputs) : INT32_MAX;
      if (outputs > kMostOutputs) continue;
      const Plan plan = {outputs, splits, steps, groups, static_cast<int>(CeilDiv(groups, splits)), token_tiles};
      if (!best || CostOf(p, plan) < CostOf(p, *best)) best = plan;
    }
  }
  return best;
}

// cuBLASLt multiplies many rows faster, but overlaps no other kernel and knows no adapters.
bool BeatsBlas(const Product& p, const Plan& plan) {
  if (p.rows.count <= kMostTokens || p.adapters.table != nullptr) return true;
  return CostOf(p, plan) <= (p.rows.count <= 2 * kMostTokens ? 1024 : 384) << 10;
}

template <int kTokens, bool kFp8 = false>
void LaunchClustered(Context& context, const Product& p, Plan plan) {
  // This leaves room for a block of attention, which then loads its first pages while this kernel runs.
  const int ring_bytes = (kTokens > 64 ? 150 : kFp8 ? 128 : 120) << 10;
  plan.stages = std::min(ring_bytes / plan.stage_bytes(), kMostStages);
  plan.holds_back = !kFp8 && p.in > p.out;
  plan.inverse = (1 << 16) / plan.splits + 1;
  plan.y_aligned = !p.y_f32 && RowsAligned(p.y, p.y_stride) && p.out % 8 == 0;
  const int last_stage =
      std::max(plan.stage_bytes() - plan.token_bytes() + kTokens * kTileRowBytes, kMostOutputs * kTileRowBytes);
  plan.barriers =
      std::max<int>((plan.stages - 1) * plan.stage_bytes() + last_stage,
                    plan.splits == 1 ? 0 : plan.outputs / kSkinnyOutputs * plan.warp_sums() * sizeof(float4));

  const cuuint64_t in = p.in;
  const cuuint64_t row = WeightRowBytes(p);
  const cuuint64_t all = row * p.out;
  const cuuint64_t weight_sizes[] = {in, static_cast<cuuint64_t>(p.out), 1, 1, 1};
  const cuuint64_t weight_strides[] = {row, all, all, all};
  const cuuint32_t weight_box[] = {static_cast<cuuint32_t>(plan.token_tiles * kTileInputs),
                                   static_cast<cuuint32_t>(plan.outputs), 1, 1, 1};
  const cuuint64_t token_sizes[] = {in, static_cast<cuuint64_t>(p.rows.count)};
  const cuuint64_t token_strides[] = {p.x_stride * sizeof(Bf16)};
  const cuuint32_t token_box[] = {kTileInputs, static_cast<cuuint32_t>(plan.groups * kSkinnyTokens)};
  Maps maps = {};
  if (!EncodeTensorMap(context, {p.weight, kFp8, weight_sizes, weight_strides, weight_box}, maps.weight)) return;
  if (!EncodeTensorMap(context, {p.x, false, token_sizes, token_strides, token_box}, maps.tokens)) return;
  const unsigned splits = plan.splits;
  Launch(context, "clustered product", ClusteredKernel<kTokens, kFp8>,
         {{splits, Blocks(p.out, plan.outputs), Blocks(p.rows.count, plan.groups * kSkinnyTokens)},
          kThreads,
          plan.barriers + static_cast<int>(sizeof(Barriers)),
          splits},
         maps, p, plan);
}

}  // namespace

bool FitsClusters(const Context& context, const Product& p) {
  const Adapters& adapters = p.adapters;
  const auto starts_a_warp = [](int begin) { return begin % kSkinnyOutputs == 0; };
  const bool plain = EncodingOf(p) == Encoding::kBf16 && p.rows.count <= kMostRows;
  const bool fp8 = p.format == WeightFormat::kFp8 && !p.fp8_tokens && p.rows.count <= kMostFp8Rows;
  if (!(plain || fp8) || adapters.replaces ||
      !std::all_of(adapters.part_begin, adapters.part_begin + adapters.parts, starts_a_warp))
    return false;
  const std::optional<Plan> plan = Divide(context, p);
  return plan && BeatsBlas(p, *plan);
}

void ClusteredProduct(Context& context, const Product& p) {
  const Plan plan = *Divide(context, p);
  const int tokens = KernelTokens(plan);
  if (p.format == WeightFormat::kFp8)
    return (tokens == 32 ? LaunchClustered<32, true> : LaunchClustered<kMostFp8Rows, true>)(context, p, plan);
  (tokens == 32   ? LaunchClustered<32>
   : tokens == 64 ? LaunchClustered<64>
   : tokens == 96 ? LaunchClustered<96>
                  : LaunchClustered<kMostTokens>)(context, p, plan);
}

}  // namespace moiety::cuda::sm90
