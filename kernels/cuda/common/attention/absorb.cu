// The two products with kv_b that let latent attention work on the compressed cache without expanding it. kv_b has a
// key matrix [nope_dim, latent] and a value matrix [value_dim, latent] for each head.
//
// - AbsorbKeys multiplies each head's queries [rows, nope_dim] by its key matrix, into the latent space.
// - ProjectValues multiplies each head's attention results [rows, latent] by the transpose of its value matrix.
//
// One kernel does either (kKeys says which). A block takes one head and a 64 by 64 tile of the output, on tensor cores.
// A second kernel adds the adapters' terms, with a warp for each row and head.
#include "kernels/cuda/common/adapter.cuh"
#include "kernels/cuda/common/attention/tiles.cuh"
#include "kernels/cuda/common/cache_hints.cuh"
#include "kernels/cuda/common/fp8.cuh"

namespace moiety::cuda::MOIETY_TIER {
namespace {

constexpr int kSide = 64;  // A tile's rows, columns and inputs.
constexpr int kWarps = kSide / kWarpRows;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kStages = 4;
constexpr int kStageBytes = 2 * kSide * Tile<kSide>::kRowBytes;

// One matrix [rows, cols] for each head, `head_stride` elements apart.
struct Stack {
  Bf16* data;
  int64_t head_stride;
  int64_t stride;
  int rows;
  int cols;

  __device__ Bf16* At(int head, int row, int col) const { return data + head * head_stride + row * stride + col; }
  __host__ __device__ bool whole() const {
    return reinterpret_cast<uintptr_t>(data) % 16 == 0 && (head_stride | stride | cols) % kChunk == 0;
  }
};

// out = x w for keys, and x w^T for values.
struct Product {
  Stack x;
  Stack w;  // If kv_b is packed, only its sizes count.
  Stack out;
  int first_weight_row;  // The row of kv_b at which head 0's matrix starts.
  // Rows of kv_b from one head's matrix to the next.
  int head_weight_rows;
  Weight kv_b;
};

// Starts to copy a tile of this block's head, with zeros beyond the matrix.
__device__ __forceinline__ void CopyTileAsync(Tile<kSide> to, const Stack& from, int first_row, int first_col) {
  const int chunk = threadIdx.x % to.kRowChunks;
  const int cols = from.cols - first_col - chunk * kChunk;
#pragma unroll 1
  for (int row = threadIdx.x / to.kRowChunks; row < kSide; row += kThreads / to.kRowChunks) {
    const bool inside = first_row + row < from.rows && cols > 0;
    const Bf16* source = inside ? from.At(blockIdx.y, first_row + row, first_col + chunk * kChunk) : from.data;
    if (from.whole()) {
      CopyAsync16(to.At(row, chunk), source, inside);
    } else {
      Chunk values;
      LoadChunk(source, false, inside ? cols : 0, values);
      StoreShared(to.At(row, chunk), Pack8(values));
    }
  }
}

// The row of kv_b that holds row `in_head` of this block's matrix. Rows past the matrix's end give its last.
__device__ __forceinline__ int WeightRow(const Product& product, int in_head) {
  return product.first_weight_row + blockIdx.y * product.head_weight_rows + min(in_head, product.w.rows - 1);
}

__device__ __forceinline__ const uint8_t* CodesOf(const Product& product, int in_head, int col) {
  const View& codes = product.kv_b.values;
  return static_cast<const uint8_t*>(codes.data) + WeightRow(product, in_head) * codes.stride + col;
}

// As CopyTileAsync, for a tile of an FP8 kv_b, which it expands to BF16. A head's matrix need not start at the edge of
// a block of scales, so each row looks up its own scale.
__device__ __forceinline__ void ExpandTile(Tile<kSide> to, const Product& product, int first_row, int first_col) {
  constexpr int kPassRows = kThreads / Tile<kSide>::kRowChunks;
  const Weight& kv_b = product.kv_b;
  const int chunk = threadIdx.x % to.kRowChunks;
  const int cols = product.w.cols - first_col - chunk * kChunk;
  const int col = cols > 0 ? first_col + chunk * kChunk : 0;
  const auto row_of = [&](int pass) -> int { return first_row + pass * kPassRows + threadIdx.x / to.kRowChunks; };
  uint64_t codes[kSide / kPassRows] = {};
  if ((reinterpret_cast<uintptr_t>(kv_b.values.data) | kv_b.values.stride | kv_b.values.cols) % kChunk == 0) {
#pragma unroll
    for (int pass = 0; pass < kSide / kPassRows; ++pass) {
      codes[pass] = *reinterpret_cast<const uint64_t*>(CodesOf(product, row_of(pass), col));
    }
  } else {
#pragma unroll 1
    for (int i = 0; i < cols && i < kChunk; ++i) {
#pragma unroll
      for (int pass = 0; pass < kSide / kPassRows; ++pass) {
        codes[pass] |= uint64_t{*CodesOf(product, row_of(pass), col + i)} << 8 * i;
      }
    }
  }
  float scales[kSide / kPassRows];  // Zero beyond the matrix.
#pragma unroll
  for (int pass = 0; pass < kSide / kPassRows; ++pass) {
    const int block_row = WeightRow(product, row_of(pass)) >> (__ffs(kv_b.scale_rows) - 1);
    const float scale = static_cast<const float*>(kv_b.scales.data)[block_row * kv_b.scales.stride + col / kFp8Group];
    scales[pass] = row_of(pass) < product.w.rows && cols > 0 ? scale : 0.0F;
  }
#pragma unroll
  for (int pass = 0; pass < kSide / kPassRows; ++pass) {
    Chunk values;
#pragma unroll
    for (int i = 0; i < kChunk; i += 2) {
      const float2 pair = E4m3ToFloats(static_cast<uint16_t>(codes[pass] >> 8 * i));
      values[i] = pair.x * scales[pass];
      values[i + 1] = pair.y * scales[pass];
    }
    StoreShared(to.At(pass * kPassRows + threadIdx.x / to.kRowChunks, chunk), Pack8(values));
  }
}

__device__ __forceinline__ void StoreResults(const float (&sums)[kSide / 8][4], const Stack& out, int row, int col) {
#pragma unroll
  for (int i = 0; i < kSide / 4; ++i) {
    const int own_row = row + i % 2 * 8;
    const int own_col = col + i / 2 * 8;
    if (own_row >= out.rows || own_col >= out.cols) continue;
    const uint32_t pair = PackBf16(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
    Bf16* to = out.At(blockIdx.y, own_row, own_col);
    if (out.whole()) {
      *reinterpret_cast<uint32_t*>(to) = pair;
    } else {
      to[0] = static_cast<Bf16>(pair);
      if (own_col + 1 < out.cols) to[1] = static_cast<Bf16>(pair >> 16);
    }
  }
}

template <bool kKeys>
__global__ void __launch_bounds__(kThreads) ProductKernel(Product product, bool overlaps_top_k) {
  extern __shared__ __align__(128) char product_memory[];
  LaunchDependents();
  const int first_col = blockIdx.x * kSide;
  const int first_row = blockIdx.z * kSide;
  const int warp_row = threadIdx.x / kWarpSize * kWarpRows;
  const int steps = (product.x.cols + kSide - 1) / kSide;
  const auto tile_of = [&](int step) {
    return Tile<kSide>{SharedAddress(product_memory)}.From(step % kStages * 2 * kSide);
  };
  const auto fetch_weights = [&](int step) {
    if (step >= steps) return;
    const int row = kKeys ? step * kSide : first_col;
    const int col = kKeys ? first_col : step * kSide;
    if (product.kv_b.packed()) return ExpandTile(tile_of(step).From(kSide), product, row, col);
    CopyTileAsync(tile_of(step).From(kSide), product.w, row, col);
  };
  const auto fetch_rows = [&](int step) {
    if (step < steps) CopyTileAsync(tile_of(step), product.x, first_row, step * kSide);
    CommitCopies();
  };
  // ExpandTile loads its codes synchronously, so all the codes of this block are prefetched into L2 now.
  for (int i = threadIdx.x; product.kv_b.packed() && i < steps * kSide; i += kThreads) {
    PrefetchLine(kKeys ? CodesOf(product, i, first_col) : CodesOf(product, first_col + i % kSide, i / kSide * kSide));
  }
#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) fetch_weights(step);
  if (!overlaps_top_k) WaitForInputs();
  for (int step = 0; step < kStages - 1; ++step) fetch_rows(step);

  float sums[kSide / 8][4] = {};
  for (int step = 0; step < steps; ++step) {
    WaitForCopies<kStages - 2>();
    __syncthreads();
    fetch_weights(step + kStages - 1);
    fetch_rows(step + kStages - 1);
    if (first_row + warp_row >= product.x.rows) continue;
    const Tile<kSide> weights = tile_of(step).From(kSide);
#pragma unroll
    for (int k = 0; k < kSide / 16; ++k) {
      uint32_t left[4];
      tile_of(step).From(warp_row).LoadLeft(k, left);
#pragma unroll
      for (int n = 0; n < kSide / 16; ++n) {
        uint32_t right[4];
        kKeys ? weights.From(16 * k).LoadRightByInput(n, right) : weights.From(16 * n).LoadRightByOutput(k, right);
        Mma(sums[2 * n], left, right[0], right[1]);
        Mma(sums[2 * n + 1], left, right[2], right[3]);
      }
    }
  }
  StoreResults(sums, product.out, first_row + warp_row + threadIdx.x % kWarpSize / 4, first_col + threadIdx.x % 4 * 2);
  WaitIfLastBlock();
}

// What one warp needs to add the adapter's term for one row and head. The factors are not sharded: `a` is [a_rows,
// latent width]. `shrunk` is the warp's own shared memory.
struct AdaptedHead {
  LoraFactors factors;
  const Bf16* x;
  Bf16* out;
  int first_b_row;
  float* shrunk;
};

// out += scale * (x b) a
__device__ __forceinline__ void AdaptKeys(const Product& product, const AdaptedHead& head) {
  const int lane = threadIdx.x % kWarpSize;
  const LoraFactors& factors = head.factors;
  const Bf16* b = static_cast<const Bf16*>(factors.b) + static_cast<int64_t>(head.first_b_row) * factors.rank;
  for (int first = 0; first < factors.rank; first += kChunk) {
    Chunk sums = {};
#pragma unroll 4
    for (int j = lane; j < product.x.cols; j += kWarpSize) {
      Chunk values;
      LoadChunk(b + j * factors.rank + first, true, kChunk, values);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) sums[i] = fmaf(ToFloat(head.x[j]), values[i], sums[i]);
    }
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const float total = WarpSum(sums[i]);
      if (lane == 0) head.shrunk[first + i] = factors.scale * total;
    }
  }
  __syncwarp();
  const int width = product.out.cols;
  const bool whole = product.out.whole();
  for (int col = lane * kChunk; col < width; col += kWarpSize * kChunk) {
    Chunk sums;
    LoadChunk(head.out + col, whole, width - col, sums);
#pragma unroll 4
    for (int j = 0; j < factors.a_rows; ++j) {
      Chunk values;
      LoadChunk(static_cast<const Bf16*>(factors.a) + j * width + col, whole, width - col, values);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) sums[i] = fmaf(head.shrunk[j], values[i], sums[i]);
    }
    StoreChunk(head.out + col, whole, width - col, sums);
  }
}

// out += scale * b (a x)
__device__ __forceinline__ void AdaptValues(const Product& product, const AdaptedHead& head) {
  const int lane = threadIdx.x % kWarpSize;
  const LoraFactors& factors = head.factors;
  const int width = product.x.cols;
  const bool whole = product.x.whole();
  for (int first = 0; first < factors.rank; first += kChunk) {
    Chunk sums = {};
    for (int col = lane * kChunk; col < width; col += kWarpSize * kChunk) {
      Chunk inputs;
      LoadChunk(head.x + col, whole, width - col, inputs);
#pragma unroll
      for (int j = 0; j < kChunk; ++j) {
        if (first + j >= factors.a_rows) break;
        Chunk values;
        LoadChunk(static_cast<const Bf16*>(factors.a) + (first + j) * width + col, whole, width - col, values);
#pragma unroll
        for (int i = 0; i < kChunk; ++i) sums[j] = fmaf(inputs[i], values[i], sums[j]);
      }
    }
#pragma unroll
    for (int j = 0; j < kChunk; ++j) {
      const float total = WarpSum(sums[j]);
      if (lane == 0) head.shrunk[first + j] = factors.scale * total;
    }
  }
  __syncwarp();
  for (int j = lane; j < product.out.cols; j += kWarpSize) {
    head.out[j] = ToBf16(ToFloat(head.out[j]) + DotRank(factors.b, head.first_b_row + j, factors.rank, head.shrunk));
  }
}

template <bool kKeys>
__global__ void __launch_bounds__(kThreads) AdapterKernel(Product product, LoraArgs lora, int heads) {
  __shared__ float shrunk[kWarps][kMaxLoraRank];
  LaunchDependents();
  WaitForInputs();
  const int warp = threadIdx.x / kWarpSize;
  const int row = blockIdx.x;
  const int index = blockIdx.y * kWarps + warp;
  const AdaptedHead head = {FactorsOf(lora, row), product.x.At(index, row, 0), product.out.At(index, row, 0),
                            product.first_weight_row + index * product.head_weight_rows, shrunk[warp]};
  if (index >= heads || head.factors.rank == 0) return;
  kKeys ? AdaptKeys(product, head) : AdaptValues(product, head);
}

template <bool kKeys>
void Multiply(Context& context, const LatentAttentionArgs& args, const Stack& x, const Stack& out,
              bool overlaps_top_k) {
  const View& weights = args.kv_b.values;
  const int first_row = kKeys ? 0 : args.nope_dim;
  const int head_rows = args.nope_dim + args.value_dim;
  const Stack w = {weights.Rows(first_row, 1).as<Bf16>(), head_rows * weights.stride, weights.stride,
                   kKeys ? args.nope_dim : args.value_dim, static_cast<int>(weights.cols)};
  const Product product = {x, w, out, first_row, head_rows, args.kv_b};
  Launch(context, "kv_b", ProductKernel<kKeys>,
         {{Blocks(out.cols, kSide), Blocks(args.heads), Blocks(out.rows, kSide)},
          kThreads,
          std::min<int>(CeilDiv(x.cols, kSide), kStages) * kStageBytes},
         product, overlaps_top_k);
  if (!args.lora) return;
  Launch(context, "kv_b_adapters", AdapterKernel<kKeys>, {{Blocks(out.rows), Blocks(args.heads, kWarps)}, kThreads},
         product, args.lora, args.heads);
}

Stack LatentPart(int rows, const LatentProblem& problem) {
  return {problem.queries, problem.width, problem.heads * problem.width, rows, problem.value_width};
}

}  // namespace

void AbsorbKeys(Context& context, int rows, const LatentAttentionArgs& args, const LatentProblem& problem,
                bool overlaps_top_k) {
  Multiply<true>(context, args, {args.q.as<Bf16>(), args.q.cols / args.heads, args.q.stride, rows, args.nope_dim},
                 LatentPart(rows, problem), overlaps_top_k);
}

void ProjectValues(Context& context, int rows, const LatentAttentionArgs& args, const LatentProblem& problem) {
  Multiply<false>(context, args, LatentPart(rows, problem),
                  {args.out.as<Bf16>(), args.value_dim, args.out.stride, rows, args.value_dim}, false);
}

}  // namespace moiety::cuda::MOIETY_TIER
