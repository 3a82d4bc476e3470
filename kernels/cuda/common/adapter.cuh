// Helpers for kernels that apply a LoRA adapter to one row at a time: the embedding, and latent attention's kv_b.
#pragma once

#include "kernels/cuda/common/chunks.cuh"
#include "kernels/lora_args.h"

namespace moiety::cuda::MOIETY_TIER {

// The adapter record of `row`, from a table with one record for each adapter slot. All zeros if the row has no adapter.
__device__ __forceinline__ LoraFactors FactorsOf(const LoraArgs& lora, int64_t row) {
  const int slot = lora.table == nullptr ? -1 : lora.row_slots[row];
  return slot < 0 ? LoraFactors{} : lora.table[slot];
}

// The dot product of `shrunk` with row `index` of the BF16 `matrix` [rows, rank], where `rank` is the LoRA rank.
__device__ __forceinline__ float DotRank(const void* matrix, int64_t index, int rank, const float* shrunk) {
  const Bf16* row = static_cast<const Bf16*>(matrix) + index * rank;
  float sum = 0;
  for (int first = 0; first < rank; first += kChunk) {
    Chunk values;
    LoadChunk(row + first, true, kChunk, values);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) sum = fmaf(values[i], shrunk[first + i], sum);
  }
  return sum;
}

}  // namespace moiety::cuda::MOIETY_TIER
