// What the layers are given for one step of the engine: the batch, the KV caches, the back end and the other ranks.
// A row is one token of the batch. Memory that only some kinds of layer need is declared by them (see buffers.h).
#pragma once

#include <span>

#include "kernels/arena.h"
#include "kernels/backend.h"
#include "lora/target.h"
#include "parallel/token_exchange.h"
#include "runtime/layers/buffers.h"
#include "runtime/layers/cache.h"
#include "runtime/layers/expert_tables.h"

namespace moiety {

// A bump allocator for a layer's intermediate results. Pass it by value, and what the callee took is free again when it
// returns; pass it by reference to let the callee return views into it.
class Scratch {
 public:
  Scratch() = default;
  Scratch(View bytes, DType activation_dtype)
      : next_(bytes.as<char>()), end_(next_ + bytes.bytes()), dtype_(activation_dtype) {}

  View Take(int64_t rows, int64_t cols) { return Take(rows, cols, dtype_); }
  View Take(int64_t rows, int64_t cols, DType dtype) {
    const View view = View::Dense(next_, dtype, rows, cols);
    const int64_t bytes = RoundUp(view.bytes(), Arena::kAlignment);
    MOIETY_CHECK(bytes <= end_ - next_, "a layer takes more scratch memory than it declared");
    next_ += bytes;
    return view;
  }

 private:
  char* next_ = nullptr;
  char* end_ = nullptr;
  DType dtype_ = DType::kF32;
};

struct Step {
  Backend* backend = nullptr;
  Communicator* group = nullptr;  // This rank's tensor-parallel group.
  TokenExchange* exchange = nullptr;
  const ExpertTables* expert_tables = nullptr;
  const LayerBuffers* buffers = nullptr;
  std::span<const CacheView> caches;  // Indexed by what Builder::DeclareCache returned.

  View tokens;    // I32 [rows, 1]. An idle data-parallel group runs a step with no rows.
  View adapters;  // I32 [rows, 1]: each row's adapter slot.
  LoraStages lora = LoraStages::kNone;
  // Its page table serves the caches that have no window and pages of kPageSize tokens; BatchFor gives any other's.
  // When drafts are verified, several decode rows hold consecutive positions of one sequence, and padding rows may lie
  // between them.
  AttentionBatch attention;
  ExchangeChunks chunks;              // In which the tokens of all data-parallel groups travel to their experts.
  const int32_t* rotation = nullptr;  // Varies which replica of an expert a token goes to; see RouteArgs.
  View routes;                        // Output: I32 [rows, MoE layers * top_k], the experts that each row chose.

  AttentionBatch BatchFor(int cache) const {
    AttentionBatch batch = attention;
    batch.page_table = caches[cache].page_table;
    if (batch.page_table.data != attention.page_table.data) batch.shared_prefixes = nullptr;
    return batch;
  }
};

// The kernel arguments that apply adapters to `target`, for rows whose adapter slots are `adapters`. They are empty if
// this step applies no adapter there.
inline LoraArgs LoraFor(const LoraTarget& target, const Step& step, View adapters) {
  const LoraBinding& binding = target.binding;
  if (binding.table == nullptr || step.lora < target.stage) return {};
  LoraArgs args{.table = binding.table,
                .row_slots = adapters.as<int32_t>(),
                .slots = binding.slots,
                .max_rank = binding.max_rank,
                .parts = static_cast<int>(target.base.parts.size()),
                .replaces = binding.replaces,
                .reduce = binding.reduce ? step.group : nullptr};
  for (int part = 0; part < args.parts; ++part) {
    args.part_begin[part + 1] = args.part_begin[part] + static_cast<int32_t>(target.base.parts[part].rows.size);
  }
  return args;
}

// Attention, a dense MLP or a mixture of experts: it computes an update to the residual from the normalised residual.
class Sublayer {
 public:
  virtual ~Sublayer() = default;
  // `x` and `out` are dense [rows, hidden], and each is the same on every rank of the tensor-parallel group. If
  // `norm` is given, it has yet to compute `x`, and the sublayer passes it on to its first operation.
  virtual void Forward(const Step& step, Scratch scratch, const NormArgs* norm, View x, View out) const = 0;
};

}  // namespace moiety
