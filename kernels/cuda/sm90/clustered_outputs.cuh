// The end of the clustered product (see clustered.cu): a warp adds adapters and biases to its sums, and stores them.
#pragma once

#include "kernels/cuda/common/gemm/skinny.cuh"

namespace moiety::cuda::sm90 {

// A warp's 16 outputs, which must lie in one part of the weight, for a run of up to kTokens tokens.
template <int kTokens>
class WarpOutputs {
 public:
  static constexpr int kGroups = kTokens / kSkinnyTokens;
  using Sums = float[kGroups][4];  // Mma's c for each group of 8 tokens.

  // x must be complete. The shrunk vectors need not be.
  __device__ WarpOutputs(const Product& p, int first_output, int first_token, int tokens)
      : p_(p), first_output_(first_output), first_token_(first_token), tokens_(tokens) {
#pragma unroll
    for (int i = 0; i < 2 && p.bias != nullptr; ++i)
      biases_[i] = p.bias[min(first_output + SumOutput(2 * i), p.out - 1)];
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      const int token = i * kWarpSize + Lane();
      slots_[i] =
          p_.adapters.table != nullptr && token < tokens_ ? __ldcg(p_.adapters.token_slots + first_token_ + token) : -1;
    }
  }

  __device__ __forceinline__ void AddAdapters(Sums& sums) {
    int part = 0;
    while (part + 1 < p_.adapters.parts && PartBegin(p_.adapters, part + 1) <= first_output_) ++part;
#pragma unroll 1
    for (int slot = NextSlot(); slot >= 0; slot = NextSlot()) {
      unsigned members[kSlots];
#pragma unroll
      for (int i = 0; i < kSlots; ++i) {
        members[i] = __ballot_sync(kAllLanes, slots_[i] == slot);
        if (slots_[i] == slot) slots_[i] = -1;
      }
      AddAdapter(FactorsOf(p_, slot, 0, part), part, members, sums);
    }
  }

  // Adds the bias too. `aligned` says that y is BF16, and can be stored in whole chunks.
  __device__ __forceinline__ void Store(const Sums& sums, bool aligned) const {
    const float biases[2] = {ToFloat(biases_[0]), ToFloat(biases_[1])};
    if (aligned) {
      // Neighbouring lanes trade halves, so that one instruction writes a token's 16 outputs, which are a whole sector
      // of L2.
      const bool odd = Lane() % 2 == 1;
      const int output = first_output_ + (odd ? 8 : 0) + Lane() % 4 / 2 * 4;
      const int left = output < p_.out ? tokens_ - Lane() / 4 : 0;
      Bf16* y = static_cast<Bf16*>(p_.y) + (first_token_ + Lane() / 4) * p_.y_stride + output;
#pragma unroll
      for (int i = 0; i < kGroups; ++i, y += kSkinnyTokens * p_.y_stride) {
        if (i % 4 == 0 && i * kSkinnyTokens >= tokens_) break;
        const uint32_t low = Transposed(PackBf16(sums[i][0] + biases[0], sums[i][1] + biases[0]));
        const uint32_t high = Transposed(PackBf16(sums[i][2] + biases[1], sums[i][3] + biases[1]));
        const uint32_t other = __shfl_xor_sync(kAllLanes, odd ? low : high, 1);
        if (i * kSkinnyTokens < left) *reinterpret_cast<uint2*>(y) = odd ? uint2{other, high} : uint2{low, other};
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) {
      if (i % 4 == 0 && i / 4 * kSkinnyTokens >= tokens_) break;
      const int token = i / 4 * kSkinnyTokens + SumToken(i % 4);
      const int output = first_output_ + SumOutput(i % 4);
      if (token < tokens_ && output < p_.out)
        StoreOutput(p_, first_token_ + token, output, sums[i / 4][i % 4] + biases[i % 4 / 2]);
    }
  }

 private:
  static constexpr int kSlots = kTokens / kWarpSize;

  // The adapter slot of any token that is yet to get its adapter, or -1.
  __device__ __forceinline__ int NextSlot() const {
    int slot = -1;
#pragma unroll
    for (const int own : slots_) slot = max(slot, own);
    return __reduce_max_sync(kAllLanes, slot);
  }

  // Adds B * shrunk and the adapter's bias, for the tokens whose bits are set in `members`.
  __device__ __forceinline__ void AddAdapter(const LoraFactors f, int part, const unsigned (&members)[kSlots],
                                             Sums& sums) const {
    constexpr int kAtOnce = kGroups > 12 ? 4 : kGroups;  // With more, the registers run out.
    const auto is_member = [&](int group, int token) {
      return (members[group / 4] >> token >> group % 4 * 8 & 1) != 0;
    };
    const unsigned row = first_output_ - PartBegin(p_.adapters, part) - f.b_begin + Lane() / 4;
    const bool has_row[2] = {row < f.b_rows, row + 8 < f.b_rows};
    const int element = 4 * (Lane() % 4);
    const Bf16* b = static_cast<const Bf16*>(f.b) + int64_t{static_cast<int>(row)} * f.rank + element;
    const Bf16* shrunk = p_.adapters.shrunk + ShrunkOffset(p_.adapters, first_token_ + Lane() / 4, part) + element;
    const int group_stride = ShrunkOffset(p_.adapters, kSkinnyTokens, 0);
#pragma unroll 1
    for (int first = 0; first < f.rank; first += 16) {
      const auto load = [&](const Bf16* from, bool exists) {
        return exists && first + element < f.rank ? __ldcg(reinterpret_cast<const uint2*>(from + first)) : uint2{};
      };
      const uint2 low = load(b, has_row[0]);
      const uint2 high = load(b + 8 * f.rank, has_row[1]);
#pragma unroll
      for (int group = 0; group < kGroups; group += kAtOnce) {
        uint2 x[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          x[i] = load(shrunk + (group + i) * group_stride, is_member(group + i, Lane() / 4));
        __syncwarp();  // Keeps the last loads from being issued after the first products.
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) Mma(sums[group + i], {low.x, high.x, low.y, high.y}, x[i].x, x[i].y);
      }
    }
    if (f.bias == nullptr) return;
    const float biases[2] = {has_row[0] ? f.bias[row] : 0.0F, has_row[1] ? f.bias[row + 8] : 0.0F};
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) {
      if (is_member(i / 4, SumToken(i % 4))) sums[i / 4][i % 4] += biases[i % 4 / 2];
    }
  }

  const Product& p_;
  int first_output_;
  int first_token_;
  int tokens_;
  Bf16 biases_[2] = {};
  int slots_[kSlots];  // Of the tokens, 32 apart, or -1.
};

}  // namespace moiety::cuda::sm90
