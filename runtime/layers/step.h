// What a layer sees of a step.
#pragma once

#include <span>

#include "kernels/arena.h"
#include "kernels/backend.h"
#include "lora/target.h"
#include "parallel/token_exchange.h"
#include "runtime/layers/cache.h"
#include "runtime/layers/expert_tables.h"

namespace moiety {

// Memory for a layer's intermediate results. It is passed by value, so a callee's share is free when it returns.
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
  Communicator* group = nullptr;  // Tensor-parallel.
  TokenExchange* exchange = nullptr;
  const ExpertTables* expert_tables = nullptr;
  Rope rope;
  Rope compressed_rope;
  std::span<const CacheView> caches;  // By the numbers that Builder::DeclareCache gave.

  View tokens;    // I32 [rows, 1]. There may be no rows.
  View adapters;  // I32 [rows, 1]: adapter slots.
  LoraStages lora = LoraStages::kNone;
  // Its page table is that of caches with no window and pages of kPageSize tokens. When drafts are verified, several
  // decode rows hold consecutive positions of one sequence, and padding may lie between them.
  AttentionBatch attention;
  ExchangeStep peers;
  const int32_t* rotation = nullptr;  // See RouteArgs.
  View routes;                        // Out: I32 [rows, MoE layers * top_k].
  View selection;                     // I32 [rows, the indexer's top_k]. It lasts from layer to layer.
  View carry;                         // Out, if the step drafts: the state that a DraftHead reads, dense.

  AttentionBatch BatchFor(int cache) const {
    AttentionBatch batch = attention;
    batch.page_table = caches[cache].page_table;
    return batch;
  }
};

// The adapter stage of `target` in this step, if it has one.
inline LoraArgs LoraFor(const LoraTarget& target, const Step& step, View adapters) {
  const LoraBinding& binding = target.binding;
  if (binding.table == nullptr || step.lora < target.stage) return {};
  LoraArgs args{.table = binding.table,
                .row_slots = adapters.as<int32_t>(),
                .slots = binding.slots,
                .max_rank = binding.max_rank,
                .parts = static_cast<int>(target.parts.size()),
                .replaces = binding.replaces,
                .reduce = binding.reduce ? step.group : nullptr};
  for (int part = 0; part < args.parts; ++part) {
    args.part_begin[part + 1] = args.part_begin[part] + static_cast<int32_t>(target.parts[part].rows.size);
  }
  return args;
}

// Attention or an MLP: a function of the normalised hidden state.
class Sublayer {
 public:
  virtual ~Sublayer() = default;
  // `x` and `out` are dense [rows, hidden], and the same on every rank of the group.
  virtual void Forward(const Step& step, Scratch scratch, View x, View out) const = 0;
};

}  // namespace moiety
