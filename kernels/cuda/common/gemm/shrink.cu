// Shrink: the first stage of LoRA, shrunk[route, part] = scale * A x, for each row that has an adapter. The second
// stage, the product with B, is part of the base product's kernel. product.h defines the terms.
//
// A is small, so the work is cut into "pieces" of 16 rows of one adapter's A, times the rows of a block that use that
// adapter (its "members"). There are three kernels:
// - ShrinkKernel splits each piece's inputs among a block's warps (see skinny.cuh), or among a cluster's.
// - ExpertShrinkKernel gives each piece to one warp, for many experts with a few rows each.
// - GenericShrinkKernel is the fallback for unaligned operands.
//
// The tokens' adapter slots are read before WaitForInputs(). LoraArgs::row_slots has the rule that makes this safe for
// a dense product, and an experts' product's are older than its sort.
//
// If the adapters are sharded, the results are written in F32, summed over ranks, and then rounded to BF16.
#include <algorithm>

#include "kernels/cuda/common/cache_hints.cuh"
#include "kernels/cuda/common/cluster.cuh"
#include "kernels/cuda/common/gemm/gathered.cuh"
#include "kernels/cuda/sm90/cluster_fit.h"

namespace moiety::cuda::MOIETY_TIER {
namespace {

constexpr int kWarps = 8;
constexpr int kFewWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;

// Where results go: to `partial` if they must still be summed over ranks, and otherwise to `whole`.
struct Shrunk {
  float* partial;
  Bf16* whole;

  __device__ void Store(int64_t at, float value) const {
    if (partial != nullptr) {
      partial[at] = value;
    } else {
      whole[at] = ToBf16(value);
    }
  }
};

// This block's rows: at most `most` of them, from one tile. The count is not positive if there are none.
__device__ RowTile BlockRows(const Rows& rows, int most) {
  const int pieces = (rows.tile_rows + most - 1) / most;
  const int index = blockIdx.x / pieces;
  const int skipped = blockIdx.x % pieces * most;
  const int tiles = TileCount(rows);
  // Loaded without waiting for the count. Past the count it is garbage, and not used.
  const RowTile tile = TileAt(rows, index);
  return {tile.expert, tile.first + skipped, index < tiles ? min(most, tile.count - skipped) : 0};
}

// Asks L2 for the factors of the adapters in the lanes' `slot`s.
__device__ void PrefetchFactors(const Product& p, int expert, int slot) {
  constexpr int kMostValues = 1 << 17;
  const bool leads = __ffs(__match_any_sync(kAllLanes, slot)) - 1 == Lane();
  if (!leads || slot < 0) return;
  const LoraFactors& f = FactorsOf(p, slot, expert, blockIdx.y);
  Prefetch(f.a, min(f.a_rows * p.in, kMostValues), Warp(), Warps());
  if (p.experts == 1) Prefetch(f.b, min(f.b_rows * f.rank, kMostValues), Warp(), Warps());
}

// Each lane holds the `origin` of one row. This returns the input vector of lane `row`'s, or null if that lane is not
// in the mask `members`. The whole warp must call.
__device__ const Bf16* MemberRow(const Product& p, int row, unsigned members, const RowOrigin& origin) {
  const int x_row = FromLane(row, origin.x_row);
  return (members >> row & 1) != 0 ? p.x + x_row * p.x_stride : nullptr;
}

// One warp stores elements [first, first + 16) of the shrunk vectors, for the members among the 8 rows from lane `base`
// on. Elements that another rank computes get zeros.
__device__ __forceinline__ void StoreSums(const Product& p, const LoraFactors f, int first, int base, unsigned members,
                                          const RowOrigin& origin, const float (&sums)[4], const Shrunk& shrunk) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = base + SumToken(i);
    const int route = FromLane(row, origin.route);
    const int element = first + SumOutput(i);
    if ((members >> row & 1) == 0 || element >= f.rank) continue;
    const bool held = element >= f.a_begin && element < f.a_begin + f.a_rows;
    shrunk.Store(ShrunkOffset(p.adapters, route, blockIdx.y) + element, held ? f.scale * sums[i] : 0.0F);
  }
}

// How ShrinkKernel divides the work on one block's rows, among the blocks that differ only in blockIdx.z.
struct Division {
  int splits = 1;           // The blocks of a cluster, which share the inputs of each piece.
  int sharers = 1;          // Clusters, which take turns at the pieces.
  bool prefetches = false;  // Whether L2 is first asked for all the factors, which pays with few rows.

  __device__ int rank() const { return blockIdx.z % splits; }
  __device__ int sharer() const { return blockIdx.z / splits; }
  __device__ void Sync() const {
    if constexpr (kHopper) {
      if (splits > 1) return SyncCluster();
    }
    __syncthreads();
  }
};

// This warp's share of a piece. It calls WaitForInputs() once it has asked for its first weights.
template <int kGroups>
__device__ __forceinline__ void MultiplyPiece(const WeightRows& rows, const Bf16* const (&x)[kGroups],
                                              const Division& division, float (&sums)[kGroups][4]) {
#pragma unroll 1
  for (int begin = (division.rank() * Warps() + Warp()) * kSpan; begin < rows.in;
       begin += division.splits * Warps() * kSpan) {
    const WeightSpan span = LoadSpan(rows, begin);
    WaitForInputs();
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (kGroups <= 2 || __any_sync(kAllLanes, x[group] != nullptr))
        MultiplySpan(span, x[group], begin, rows.in, sums[group]);
    }
  }
}

// Adds up `count` warps' sums from shared memory, in order.
__device__ __forceinline__ float4 SumOf(const float4* parts, int count) {
  float4 sum = parts[Lane()];
#pragma unroll 4
  for (int i = 1; i < count; ++i) {
    const float4 part = parts[i * kWarpSize + Lane()];
    sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
  }
  return sum;
}

// Elements [first, first + 16) of one adapter's shrunk vectors, for the rows whose lanes are in `members`. Warp g adds
// up the sums of group g: first those of its block's warps, and then, in a cluster's first block, those of the blocks.
template <int kGroups>
__device__ void ShrinkRows(const Product& p, const LoraFactors& f, int first, unsigned members, const RowOrigin& origin,
                           const Division& division, const Shrunk& shrunk) {
  extern __shared__ float4 partial_sums[];
  const auto sums_of = [&](int group) { return partial_sums + group * (Warps() + division.splits) * kWarpSize; };
  const Bf16* x[kGroups];
#pragma unroll
  for (int group = 0; group < kGroups; ++group)
    x[group] = MemberRow(p, group * kSkinnyTokens + Lane() / 4, members, origin);
  division.Sync();  // Every block has started, and has read the last piece's sums.
  float sums[kGroups][4] = {};
  if (first < f.a_begin + f.a_rows && first + kSkinnyOutputs > f.a_begin) {
    MultiplyPiece(RowsOf(static_cast<const Bf16*>(f.a), f.a_rows, p.in, first - f.a_begin), x, division, sums);
  }
#pragma unroll
  for (int group = 0; group < kGroups; ++group)
    sums_of(group)[threadIdx.x] = {sums[group][0], sums[group][1], sums[group][2], sums[group][3]};
  __syncthreads();
  const bool adds = Warp() < kGroups;
  float4 total = adds ? SumOf(sums_of(Warp()), Warps()) : float4{};
  if constexpr (kHopper) {
    if (division.splits > 1) {
      float4* of_blocks = sums_of(Warp()) + blockDim.x;
      if (adds) InBlock(of_blocks, 0)[division.rank() * kWarpSize + Lane()] = total;
      SyncCluster();
      if (division.rank() > 0) return;
      if (adds) total = SumOf(of_blocks, division.splits);
    }
  }
  WaitForInputs();
  if (adds)
    StoreSums(p, f, first, Warp() * kSkinnyTokens, members, origin, {total.x, total.y, total.z, total.w}, shrunk);
}

// A block takes 8 * kGroups rows, one for each lane, and adapter part blockIdx.y. It needs kGroups warps or more.
template <int kGroups>
__global__ void __maxnreg__(kGroups == 1   ? 80
                            : kGroups == 2 ? 96
                                           : 128)
    ShrinkKernel(const __grid_constant__ Product p, Division division, Shrunk shrunk) {
  // In a dense product only the blocks after the last row hold the next kernel back, so the others can load A early.
  if (p.rows.tiles == nullptr && blockIdx.x < gridDim.x - 1) {
    LaunchDependents();
  } else {
    SettleRows(p.rows);
  }
  const RowTile tile = BlockRows(p.rows, kGroups * kSkinnyTokens);
  const bool has_row = Lane() < tile.count;
  const RowOrigin origin = has_row ? OriginOf(p, tile.first + Lane()) : RowOrigin{};
  const int lane_slot = has_row ? __ldcg(p.adapters.token_slots + origin.token) : -1;
  if (division.prefetches && blockIdx.z == 0) PrefetchFactors(p, tile.expert, lane_slot);
  int piece = 0;
  for (unsigned left = __ballot_sync(kAllLanes, lane_slot >= 0); left != 0;) {
    const int slot = __shfl_sync(kAllLanes, lane_slot, __ffs(left) - 1);
    const unsigned members = __ballot_sync(kAllLanes, lane_slot == slot);
    left &= ~members;
    const LoraFactors& f = FactorsOf(p, slot, tile.expert, blockIdx.y);
    for (int first = 0; first < f.rank; first += kSkinnyOutputs) {
      if (piece++ % division.sharers == division.sharer())
        ShrinkRows<kGroups>(p, f, first, members, origin, division, shrunk);
    }
  }
  // One block is enough for the kernel to end after those before it. Idle ones make room for the next kernel's.
  if (blockIdx.x + blockIdx.y + blockIdx.z == 0) WaitForInputs();
}

constexpr int kExpertDepth = 3;
constexpr int kExpertRingBytes = kFewWarps * kExpertDepth * kGatheredBytes;

// One warp computes a whole piece, through a ring of buffers in shared memory. The arguments are those of StoreSums.
__device__ __forceinline__ void StreamAlone(const Product& p, const LoraFactors& f, int first, int base,
                                            unsigned members, const RowOrigin& origin, float (&sums)[4]) {
  const Bf16* rows[kGatheredRows / 2];
#pragma unroll
  for (int i = 0; i < kSkinnyOutputs / 2; ++i) {
    const int64_t row = first - f.a_begin + 2 * i + Lane() / 16;
    rows[i] = row >= 0 && row < f.a_rows ? static_cast<const Bf16*>(f.a) + row * p.in : nullptr;
  }
#pragma unroll
  for (int i = 0; i < kSkinnyTokens / 2; ++i) {
    rows[kSkinnyOutputs / 2 + i] = MemberRow(p, base + 2 * i + Lane() / 16, members, origin);
  }
  MultiplyGathered<kExpertDepth>(rows, p.in, p.x, sums);
}

// For the first product of many experts with a few rows each. It runs beside that product, which makes every load slow,
// so it keeps many in flight. A block takes one tile and adapter part blockIdx.y, and each of its warps whole pieces.
__global__ void __maxnreg__(96) ExpertShrinkKernel(const __grid_constant__ Product p, Shrunk shrunk) {
  SettleRows(p.rows);
  WaitForInputs();
  const RowTile tile = BlockRows(p.rows, p.rows.tile_rows);
  const RowOrigin origin = Lane() < tile.count ? OriginOf(p, tile.first + Lane()) : RowOrigin{};
  const int lane_slot = Lane() < tile.count ? __ldcg(p.adapters.token_slots + origin.token) : -1;
  unsigned turn = Warp();
  for (unsigned left = __ballot_sync(kAllLanes, lane_slot >= 0); left != 0; --turn) {
    const int slot = FromLane(__ffs(left) - 1, lane_slot);
    const int base = (__ffs(left) - 1) / kSkinnyTokens * kSkinnyTokens;
    const unsigned members = __ballot_sync(kAllLanes, lane_slot == slot) & 0xffU << base;
    left &= ~members;
    if (turn % kFewWarps * kSkinnyOutputs >= p.adapters.max_rank) continue;
    const LoraFactors f = FactorsOf(p, slot, tile.expert, blockIdx.y);
    for (int first = turn % kFewWarps * kSkinnyOutputs; first < f.rank; first += kFewWarps * kSkinnyOutputs) {
      float sums[4] = {};
      StreamAlone(p, f, first, base, members, origin, sums);
      StoreSums(p, f, first, base, members, origin, sums, shrunk);
    }
  }
}

// A block takes one row and part, and a warp computes one element at a time.
__global__ void __launch_bounds__(kThreads) GenericShrinkKernel(const __grid_constant__ Product p, Shrunk shrunk) {
  SettleRows(p.rows);
  WaitForInputs();
  const RowTile tile = BlockRows(p.rows, 1);
  if (tile.count <= 0) return;
  const RowOrigin origin = OriginOf(p, tile.first);
  const int slot = p.adapters.token_slots[origin.token];
  if (slot < 0) return;
  const LoraFactors& f = FactorsOf(p, slot, tile.expert, blockIdx.y);
  for (int element = Warp(); element < f.rank; element += Warps()) {
    const int64_t row = element - f.a_begin;
    float value = 0;
    if (row >= 0 && row < f.a_rows) {
      value = f.scale * WarpDot(static_cast<const Bf16*>(f.a) + row * p.in, p.x + origin.x_row * p.x_stride, p.in);
    }
    if (Lane() == 0) shrunk.Store(ShrunkOffset(p.adapters, origin.route, blockIdx.y) + element, value);
  }
}

__global__ void ZeroKernel(float4* values, int64_t count) {
  LaunchDependents();
  WaitForInputs();
  const int64_t i = static_cast<int64_t>(blockIdx.x) * kThreads + threadIdx.x;
  if (i < count) values[i] = {};
}

__global__ void RoundKernel(const float4* from, uint2* to, int64_t count) {
  LaunchDependents();
  WaitForInputs();
  const int64_t i = static_cast<int64_t>(blockIdx.x) * kThreads + threadIdx.x;
  if (i >= count) return;
  const float4 values = from[i];
  to[i] = {PackBf16(values.x, values.y), PackBf16(values.z, values.w)};
}

dim3 GridOf(const Product& p, int block_rows) {
  return dim3(p.rows.max_tiles * Blocks(p.rows.tile_rows, block_rows), p.adapters.parts);
}

template <int kGroups>
void LaunchShrinkKernel(Context& context, const Product& p, const Shrunk& shrunk, int warps, const Division& division) {
  const int bytes = kGroups * (warps + division.splits) * kWarpSize * static_cast<int>(sizeof(float4));
  dim3 grid = GridOf(p, kGroups * kSkinnyTokens);
  grid.z = division.sharers * division.splits;
  if (p.rows.tiles == nullptr) ++grid.x;
  Launch(context, "shrink", ShrinkKernel<kGroups>, {grid, dim3(warps * kWarpSize), bytes, dim3(1, 1, division.splits)},
         p, division, shrunk);
}

// How many pieces the rows of one block can have, up to the number of blocks that are worth sharing them.
int MostSharers(const Product& p) {
  return std::clamp<int>(p.adapters.slots * CeilDiv(p.adapters.max_rank, kSkinnyOutputs), 1, 4);
}

// For a dense product in a decode step on Hopper. A multiprocessor's loads are slow beside the base product's, so many
// take a few each.
void ShrinkInClusters(Context& context, const Product& p, const Shrunk& shrunk) {
  int splits = std::min<int>(CeilDiv(p.in, kFewWarps * kSpan), Cluster::kBlocks);
  while (splits > 1 && sm90::ClustersThatFit(context, splits) == 0) --splits;
  LaunchShrinkKernel<4>(context, p, shrunk, kFewWarps, {splits, MostSharers(p), true});
}

// For experts in a decode step. The first product runs beside its shrink, which must leave it room. The second waits
// for its shrink, which has A in registers by the time that the inputs come.
void ShrinkFewRowsEach(Context& context, const Product& p, const Shrunk& shrunk) {
  const int rows = p.rows.tile_rows;
  const int sharers = MostSharers(p);
  if (p.rows.settled) {
    const int warps = sharers > 1 ? kFewWarps : std::clamp<int>(CeilDiv(p.in, kSpan), kFewWarps, kWarps);
    return LaunchShrinkKernel<2>(context, p, shrunk, warps, {1, sharers, true});
  }
  // One adapter of LoRA rank 16 counts as two pieces, since a fused gate and up may have twice that rank.
  if (rows <= (sharers > 2 ? kTileRowStep : kSmallTileRows)) {
    return Launch(context, "expert shrink", ExpertShrinkKernel,
                  {GridOf(p, rows), kFewWarps * kWarpSize, kExpertRingBytes}, p, shrunk);
  }
  LaunchShrinkKernel<4>(context, p, shrunk, rows <= kTileRowStep ? kFewWarps : kWarps, {.prefetches = true});
}

void LaunchShrink(Context& context, const Product& p, const Shrunk& shrunk) {
  constexpr int kFewRows = 256;
  constexpr int kMostRowsInClusters = 512;
  if (!Aligned(p)) return Launch(context, "generic shrink", GenericShrinkKernel, {GridOf(p, 1), kThreads}, p, shrunk);
  const bool dense = p.rows.tiles == nullptr;
  if (!context.deterministic()) {
    if (kHopper && dense && p.rows.count <= kMostRowsInClusters) return ShrinkInClusters(context, p, shrunk);
    if (!dense && p.rows.tile_rows <= kMediumTileRows) return ShrinkFewRowsEach(context, p, shrunk);
  }
  // The number of warps decides the order of the sums. For determinism it must not depend on the number of rows.
  const int warps = dense && p.in > kWarps * kSpan ? 2 * kWarps : kWarps;
  if (p.rows.count > kFewRows && p.rows.tile_rows > kSmallTileRows)
    return LaunchShrinkKernel<4>(context, p, shrunk, warps, {});
  const dim3 grid = GridOf(p, kSkinnyTokens);
  const int room = context.multiprocessors() / std::max<int>(grid.x * grid.y, 1);
  const Division division = {1, std::min(MostSharers(p), std::max(room, dense ? 1 : 2)), true};
  (dense ? LaunchShrinkKernel<1> : LaunchShrinkKernel<2>)(context, p, shrunk, warps, division);
}

}  // namespace

void Shrink(Context& context, Scratch& scratch, Reducer* reduce, Product& product) {
  const int64_t columns = static_cast<int64_t>(product.adapters.parts) * product.adapters.max_rank;
  const int64_t count = product.rows.count * columns;
  if (count == 0) return;
  const Shrunk shrunk = {reduce != nullptr ? scratch.Take<float>(count) : nullptr, scratch.Take<Bf16>(count)};
  auto* fours = reinterpret_cast<float4*>(shrunk.partial);
  const LaunchShape by_fours = {Blocks(count / 4, kThreads), kThreads};
  if (reduce != nullptr) Launch(context, "zero shrunk", ZeroKernel, by_fours, fours, count / 4);
  // This makes the shrink kernel wait for x before it lets the base product start, which Product::x_ready relies on.
  if (product.rows.tiles == nullptr && reduce == nullptr) product.rows.settled = false;
  LaunchShrink(context, product, shrunk);
  product.x_ready = !product.rows.settled && reduce == nullptr;
  product.rows.settled = true;
  product.adapters.shrunk = shrunk.whole;
  if (reduce == nullptr || !context.ok()) return;
  reduce->Sum(View::Dense(shrunk.partial, DType::kF32, product.rows.count, columns));
  Launch(context, "round shrunk", RoundKernel, by_fours, fours, reinterpret_cast<uint2*>(shrunk.whole), count / 4);
}

}  // namespace moiety::cuda::MOIETY_TIER
