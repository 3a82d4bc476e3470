// One warp's sums in the portable tier's tiled product, and all that is added to them: the stages, and then the
// adapters. tiled_stage.cuh describes the design.
#pragma once

#include "kernels/cuda/common/gemm/extension.cuh"
#include "kernels/cuda/common/gemm/skinny.cuh"
#include "kernels/cuda/portable/tiled_stage.cuh"

namespace moiety::cuda::portable {

// What the adapters need to know about a piece's rows, in shared memory.
template <int kRows>
struct AdaptedRows {
  int slots[kRows];  // -1 for a row without an adapter, or past the piece's count.
  int routes[kRows];
  int x_rows[kRows];
};

template <typename Shape>
class WarpSums {
 public:
  __device__ explicit WarpSums(const Piece<Shape>& piece) : piece_(piece) {}

  __device__ __forceinline__ void AddStage(int step, PieceStage<Shape> stage) {
    if constexpr (Shape::kFp8Tokens) {
      AddCodes(stage);
    } else if constexpr (Shape::kPlain) {
      AddTiles(stage, [&](int t, int tile, Fragments& a) {
#pragma unroll
        for (int k = 0; k < 4; ++k) LoadMatrices(a[k], WeightsAt(stage.weights() + tile * Shape::kBoxBytes, t, k));
      });
    } else {
      const Expander<Shape> expanders[2] = {{stage, step, FirstRow(0), Lane()},
                                            {stage, step, FirstRow(kTiles - 1), Lane()}};
      AddTiles(stage, [&](int t, int tile, Fragments& a) { expanders[kTiles == 1 ? 0 : t].Expand(tile, a); });
    }
  }

  // After the last stage. Expander made every packed weight too small by this factor.
  __device__ __forceinline__ void Rescale() {
    if constexpr (Shape::kPacked && !Shape::kFp8Tokens) ForEach([](float& sum, int, int) { sum *= kLargestScale; });
  }

  // Adds each row's adapter, in one of the product's splits. The other splits only drop the sums of a replaced weight.
  __device__ __forceinline__ void AddAdapters(const AdaptedRows<Shape::kRows>& rows, bool adds) {
    const Product& p = piece_.p;
    const Adapters& adapters = p.adapters;
    const auto slot_from = [&](int least) { return LowestSlotFrom(rows.slots, Shape::kRows, least); };
#pragma unroll 1
    for (int slot = slot_from(0); slot >= 0; slot = slot_from(slot + 1)) {
      // Part -1 is the replacement weight.
#pragma unroll 1
      for (int part = adapters.replaces ? -1 : 0; part < (adds ? adapters.parts : 0); ++part) {
        const LoraFactors f = FactorsOf(p, slot, piece_.tile.expert, max(part, 0));
        Extension e = Extension::OfFactor(p, f, part);
        if (part < 0) {
          if (f.replacement == nullptr) continue;
          ForEach([&](float& sum, int, int token) { sum = rows.slots[token] == slot ? 0.0F : sum; });
          if (!adds) continue;
          e = Extension::OfReplacement(p, f);
        }
        Extend(e, part >= 0 && f.rank > 0 ? f.bias : nullptr, rows, slot);
      }
    }
  }

  // To [rows][Shape::kSumStride].
  __device__ __forceinline__ void Store(float* to) {
    ForEach([&](float sum, int own, int token) { to[token * Shape::kSumStride + OwnRow(own)] = sum; });
  }

 private:
  static constexpr int kTiles = Shape::kWarpTiles;
  static constexpr int kGroups = Shape::kRows / 8;  // Of tokens.
  // The groups that are multiplied together, or skipped together if the piece has no such rows.
  static constexpr int kGroupsAtOnce = std::min(kGroups, 4);
  static_assert(kTiles <= 2);

  // The first of this warp's weight rows in its tile `t`, and this thread's weight row number `own`, of 2 * kTiles.
  __device__ static int FirstRow(int t) { return (Warp() * kTiles + t) * 16; }
  __device__ static int OwnRow(int own) { return FirstRow(0) + 8 * own + Lane() / 4; }

  // Calls visit(sum, own, token).
  template <typename Visit>
  __device__ __forceinline__ void ForEach(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kTiles * kGroups * 4; ++i) {
      const int t = i / (kGroups * 4);
      visit(sums_[t][i / 4 % kGroups][i % 4], 2 * t + i / 2 % 2, i / 4 % kGroups * 8 + SumToken(i % 4));
    }
  }

  // This lane's addresses for ldmatrix, for the 32 bytes of each row from 32 * k on: of 16 weight rows, and of the 16
  // tokens from `group` on.
  __device__ static uint32_t WeightsAt(uint32_t tile, int t, int k) {
    return tile + FirstRow(t) * kTileRowBytes + Swizzled(Lane() % 16, 2 * k + Lane() / 16);
  }
  __device__ static uint32_t TokensAt(uint32_t tile, int group, int k) {
    return tile + 8 * group * kTileRowBytes + Swizzled(Lane() % 8 + Lane() / 16 * 8, 2 * k + Lane() / 8 % 2);
  }

  // load(t, tile, a) gives the weights of the warp's tile `t` for the stage's token tile number `tile`.
  template <typename Load>
  __device__ __forceinline__ void AddTiles(PieceStage<Shape> stage, const Load& load) {
#pragma unroll
    for (int tile = 0; tile < Shape::kDepth; ++tile) {
      Fragments a[kTiles];
#pragma unroll
      for (int t = 0; t < kTiles; ++t) load(t, tile, a[t]);
#pragma unroll
      for (int first = 0; first < kGroups; first += kGroupsAtOnce) {
        if (first > 0 && 8 * first >= piece_.tile.count) break;
#pragma unroll
        for (int i = 0; i < 2 * kGroupsAtOnce; ++i) {
          const int k = i / (kGroupsAtOnce / 2);
          const int group = first + 2 * i % kGroupsAtOnce;
          uint32_t b[4];
          LoadMatrices(b, TokensAt(stage.tokens() + tile * Shape::kTokenBytes, group, k));
#pragma unroll
          for (int t = 0; t < kTiles; ++t) {
            Mma(sums_[t][group], a[t][k], b[0], b[1]);
            Mma(sums_[t][group + 1], a[t][k], b[2], b[3]);
          }
        }
      }
    }
  }

  // A stage of FP8 weights and FP8 tokens, which is one quantisation group of both. The codes are widened to BF16,
  // which is exact, and the two scales are applied to their product. A lane gets four neighbouring inputs of either
  // operand.
  __device__ __forceinline__ void AddCodes(PieceStage<Shape> stage) {
    float unscaled[kTiles][kGroups][4] = {};
#pragma unroll 1
    for (int k = 0; k < 4; ++k) {
      uint32_t a[kTiles][2][4];
#pragma unroll
      for (int t = 0; t < kTiles; ++t) {
        uint32_t codes[4];
        LoadMatrices(codes, WeightsAt(stage.weights(), t, k));
#pragma unroll
        for (int i = 0; i < 8; ++i) a[t][i / 4][i % 4] = E4m3Pair(codes[i / 4 * 2 + i % 2], i / 2 % 2);
      }
#pragma unroll
      for (int group = 0; group < kGroups; group += 2) {
        uint32_t codes[4];
        LoadMatrices(codes, TokensAt(stage.tokens(), group, k));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint32_t b[2] = {E4m3Pair(codes[i], 0), E4m3Pair(codes[i], 1)};
#pragma unroll
          for (int t = 0; t < kTiles; ++t) Mma(unscaled[t][group + i / 2], a[t][i % 2], b[0], b[1]);
        }
      }
    }
    const auto* weight_scales = reinterpret_cast<const float*>(stage.scales());
    const auto* token_scales = reinterpret_cast<const float*>(stage.scales() + Shape::kTokenScaleOffset);
    const float* next = unscaled[0][0];
    ForEach([&](float& sum, int own, int token) {
      sum = fmaf(*next++ * weight_scales[OwnRow(own)], token_scales[token], sum);
    });
  }

  __device__ static uint32_t E4m3Pair(uint32_t codes, int half) {
    return MultiplyPairs(TinyE4m3Pair(codes, half), PackBf16(kE4m3Factor, kE4m3Factor));
  }

  // Adds an extension, and `bias` unless it is null, to the rows in adapter slot `slot`. Both operands come straight
  // from global memory, 16 bytes to a lane, as in skinny.cuh.
  __device__ __forceinline__ void Extend(const Extension& e, const float* bias,
                                         const AdaptedRows<Shape::kRows>& adapted, int slot) {
    const int* slots = adapted.slots;
    const int* x_rows = e.replaces ? adapted.x_rows : adapted.routes;
    int rows[2 * kTiles];  // Of the matrix, or -1.
    bool meets = false;
#pragma unroll
    for (int own = 0; own < 2 * kTiles; ++own) {
      const int row = piece_.WeightRow(OwnRow(own)) - e.first;
      rows[own] = row >= 0 && row < e.rows ? row : -1;
      meets |= rows[own] >= 0;
    }
    if (!__any_sync(kAllLanes, meets)) return;
#pragma unroll 1
    for (int begin = 0; begin < e.inputs; begin += 32) {
      const int input = SpanInput(begin, 0);
      const auto load = [&](const Bf16* matrix, int row, int64_t stride) {
        return row >= 0 && input < e.inputs ? *reinterpret_cast<const uint4*>(matrix + row * stride + input) : uint4{};
      };
      uint4 a[2 * kTiles];
#pragma unroll
      for (int own = 0; own < 2 * kTiles; ++own) a[own] = load(e.matrix, rows[own], e.inputs);
#pragma unroll
      for (int first = 0; first < kGroups; first += kGroupsAtOnce) {
        if (!__any_sync(kAllLanes, slots[8 * first + Lane() % (8 * kGroupsAtOnce)] == slot)) continue;
        uint4 b[kGroupsAtOnce];
#pragma unroll
        for (int i = 0; i < kGroupsAtOnce; ++i) {
          const int token = 8 * (first + i) + Lane() / 4;
          b[i] = load(e.x, slots[token] == slot ? x_rows[token] : -1, e.x_stride);
        }
#pragma unroll
        for (int i = 0; i < kTiles * kGroupsAtOnce; ++i) {
          const uint4& low = a[i % kTiles * 2];
          const uint4& high = a[i % kTiles * 2 + 1];
          const uint4& x = b[i / kTiles];
          Mma(sums_[i % kTiles][first + i / kTiles], {low.x, high.x, low.y, high.y}, x.x, x.y);
          Mma(sums_[i % kTiles][first + i / kTiles], {low.z, high.z, low.w, high.w}, x.z, x.w);
        }
      }
    }
    if (bias == nullptr) return;
    float biases[2 * kTiles];
#pragma unroll
    for (int own = 0; own < 2 * kTiles; ++own) biases[own] = rows[own] >= 0 ? bias[rows[own]] : 0.0F;
    ForEach([&](float& sum, int own, int token) { sum += slots[token] == slot ? biases[own] : 0.0F; });
  }

  const Piece<Shape>& piece_;
  float sums_[kTiles][kGroups][4] = {};
};

}  // namespace moiety::cuda::portable
