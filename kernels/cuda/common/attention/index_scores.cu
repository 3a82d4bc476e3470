// The first stage of Backend::Select: the indexer's score for each row and each cache entry that it sees. SelectArgs
// has the formula.
//
// For keys of 128 channels and up to 64 heads, a warp keeps one row's queries in registers, and scores a range of
// entries on tensor cores, 16 at a time. Other shapes take a slow kernel. The grid does not depend on the sequences'
// lengths: each row's entries are divided among its warps on the device.
#include "kernels/cuda/common/attention/select.cuh"
#include "kernels/cuda/common/cache_hints.cuh"

namespace moiety::cuda::MOIETY_TIER {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kFastWidth = 128;
constexpr int kGroupHeads = 32;
constexpr int kGroups = 2;
constexpr int kTileKeys = 16;
constexpr int kFewestWarpTiles = 4;  // A warp takes at least this many tiles, since loading its queries costs as much.
constexpr int kLaneChunks = kFastWidth / (4 * kChunk);

__device__ __forceinline__ float WeightOf(const View& weights, int row, int head) {
  const int64_t at = row * weights.stride + head;
  return weights.dtype == DType::kF32 ? static_cast<const float*>(weights.data)[at]
                                      : ToFloat(static_cast<const Bf16*>(weights.data)[at]);
}

// One lane's quarter of a query or key: every fourth chunk. That is not the order in which Mma expects its inputs, but
// both operands are permuted in the same way, so they can be loaded straight from global memory.
struct LaneShare {
  uint4 chunks[kLaneChunks];

  __device__ __forceinline__ void Load(const Bf16* vector) {
#pragma unroll
    for (int i = 0; i < kLaneChunks; ++i) chunks[i] = reinterpret_cast<const uint4*>(vector)[4 * i + threadIdx.x % 4];
  }
};

// A row's heads in one warp's registers. Heads past the last repeat it, with a weight of zero.
class WarpQueries {
 public:
  __device__ __forceinline__ WarpQueries(const SelectArgs& args, int row)
      : heads_(static_cast<int>(args.weights.cols)) {
    const int lane = threadIdx.x % kWarpSize;
    const Bf16* queries = static_cast<const Bf16*>(args.queries.data) + row * args.queries.stride;
#pragma unroll
    for (int n = 0; n < kEights; ++n) {
      queries_[n].Load(queries + min(8 * n + lane / 4, heads_ - 1) * kFastWidth);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int head = 8 * n + lane % 4 * 2 + i;
        weights_[n][i] = head < heads_ ? WeightOf(args.weights, row, head) : 0.0F;
      }
    }
  }

  // Scores a tile of 16 keys, and returns the scores of keys lane / 4 and lane / 4 + 8.
  __device__ __forceinline__ float2 Score(const LaneShare (&keys)[2]) const {
    float2 sums = {};
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (group * kGroupHeads >= heads_) break;
      float dots[kGroupEights][4] = {};
#pragma unroll
      for (int i = 0; i < kLaneChunks; ++i) {
        const uint4& low = keys[0].chunks[i];
        const uint4& high = keys[1].chunks[i];
#pragma unroll
        for (int n = 0; n < kGroupEights; ++n) {
          const uint4& query = queries_[group * kGroupEights + n].chunks[i];
          Mma(dots[n], {low.x, high.x, low.y, high.y}, query.x, query.y);
          Mma(dots[n], {low.z, high.z, low.w, high.w}, query.z, query.w);
        }
      }
#pragma unroll
      for (int n = 0; n < kGroupEights; ++n) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const float weight = weights_[group * kGroupEights + n][i];
          sums.x = fmaf(weight, fmaxf(dots[n][i], 0.0F), sums.x);
          sums.y = fmaf(weight, fmaxf(dots[n][2 + i], 0.0F), sums.y);
        }
      }
    }
    return {WarpSum<4>(sums.x), WarpSum<4>(sums.y)};
  }

 private:
  static constexpr int kGroupEights = kGroupHeads / 8;
  static constexpr int kEights = kGroups * kGroupEights;

  int heads_;
  LaneShare queries_[kEights];
  float weights_[kEights][2];
};

// One warp prefetches the keys [begin, end) into L2. This is safe before WaitForInputs().
__device__ __forceinline__ void PrefetchKeys(const PagedEntries& cache, int sequence, int begin, int end) {
#pragma unroll 1
  for (int entry = begin + threadIdx.x % kWarpSize; entry < end; entry += kWarpSize) {
    const Bf16* key = static_cast<const Bf16*>(cache.entries.data) + ReadRowOf(cache, sequence, entry) * kFastWidth;
    PrefetchLine(key);
    PrefetchLine(key + kFastWidth / 2);
  }
  __syncwarp();
}

// A warp takes one row and one of `splits` ranges of its entries. A block's warps take neighbouring rows, which in a
// prefill span read the same keys.
__global__ void __launch_bounds__(kThreads, 2) FastScoresKernel(SelectRound round, int splits) {
  LaunchDependents();
  const int lane = threadIdx.x % kWarpSize;
  const int unit = blockIdx.x * kWarps + threadIdx.x / kWarpSize;
  const int index = unit % round.count;
  const int visible = round.Visible(index);
  const int share = max((visible - 1) / (splits * kTileKeys) + 1, kFewestWarpTiles) * kTileKeys;
  const int begin = unit / round.count * share;
  const int end = min(begin + share, visible);
  const bool idle = visible <= round.top_k() || begin >= end;
  const PagedEntries& cache = round.args.keys;
  const int sequence = round.Sequence(index);
  if (!idle) PrefetchKeys(cache, sequence, begin, min(end, begin + kFewestWarpTiles * kTileKeys));
  WaitForInputs();
  if (idle) return;

  // Keys past the end repeat the last.
  const auto find = [&](int first) {
    return int2{cache.RowOf(sequence, min(first + lane / 4, end - 1)),
                cache.RowOf(sequence, min(first + lane / 4 + 8, end - 1))};
  };
  const auto load = [&](int2 found, LaneShare(&keys)[2]) {
    keys[0].Load(static_cast<const Bf16*>(cache.entries.data) + int64_t{found.x} * kFastWidth);
    keys[1].Load(static_cast<const Bf16*>(cache.entries.data) + int64_t{found.y} * kFastWidth);
  };
  float* scores = round.scores + index * round.stride;
  LaneShare keys[2];
  load(find(begin), keys);
  int2 found = find(begin + kTileKeys);
  const WarpQueries queries(round.args, round.first_row + index);
#pragma unroll 1
  for (int first = begin; first < end; first += kTileKeys) {
    LaneShare next[2];
    load(found, next);
    found = find(first + 2 * kTileKeys);
    const float2 pair = queries.Score(keys);
    const int entry = first + lane / 4 + lane % 4 * 8;
    if (lane % 4 < 2 && entry < end) scores[entry] = lane % 4 == 0 ? pair.x : pair.y;
    keys[0] = next[0];
    keys[1] = next[1];
  }
}

// The fallback for any shape, in which a thread scores one entry at a time.
__global__ void __launch_bounds__(kThreads) PlainScoresKernel(SelectRound round) {
  LaunchDependents();
  WaitForInputs();
  const SelectArgs& args = round.args;
  const int row = round.first_row + blockIdx.x;
  const int visible = round.Visible(blockIdx.x);
  if (visible <= round.top_k()) return;
  const int64_t width = args.keys.entries.cols;
  for (int entry = blockIdx.y * kThreads + threadIdx.x; entry < visible; entry += gridDim.y * kThreads) {
    const Bf16* key =
        static_cast<const Bf16*>(args.keys.entries.data) + args.keys.RowOf(round.rows.sequences[row], entry) * width;
    const Bf16* query = static_cast<const Bf16*>(args.queries.data) + row * args.queries.stride;
    float score = 0;
    for (int head = 0; head < args.weights.cols; ++head, query += width) {
      float dot = 0;
      for (int i = 0; i < width; ++i) dot = fmaf(ToFloat(query[i]), ToFloat(key[i]), dot);
      score = fmaf(WeightOf(args.weights, row, head), fmaxf(dot, 0.0F), score);
    }
    round.scores[blockIdx.x * round.stride + entry] = score;
  }
}

}  // namespace

void ScoreEntries(Context& context, const SelectRound& round) {
  const SelectArgs& args = round.args;
  // Enough splits to fill the GPU twice over, so that long and short rows even out.
  const int splits = std::clamp<int64_t>(4 * kWarps * context.multiprocessors() / round.count, 1,
                                         CeilDiv(round.stride, kFewestWarpTiles * kTileKeys));
  if (args.keys.entries.cols == kFastWidth && args.weights.cols <= kGroups * kGroupHeads &&
      HasWholeChunks(args.queries) && HasWholeChunks(args.keys.entries)) {
    Launch(context, "index_scores", FastScoresKernel, {Blocks(round.count * splits, kWarps), kThreads}, round, splits);
  } else {
    Launch(context, "index_scores_plainly", PlainScoresKernel,
           {{Blocks(round.count), Blocks(splits, kWarps)}, kThreads}, round);
  }
}

}  // namespace moiety::cuda::MOIETY_TIER
