// The device work of one step, from packed inputs to outputs, and the memory that it uses.
#pragma once

#include <vector>

#include "runtime/layers/decoder.h"
#include "runtime/worker/step_inputs.h"
#include "runtime/worker/step_outputs.h"

namespace moiety {

// What the pass is made of. All of it outlives the pass.
struct PassParts {
  const ModelConfig* config = nullptr;
  const Decoder* decoder = nullptr;
  std::span<const CacheSpec> caches;
  Backend* backend = nullptr;
  Communicator* group = nullptr;
  TokenExchange* exchange = nullptr;
  const ExpertTables* expert_tables = nullptr;
};

struct PassShape {
  InputLayout layout;
  LoraStages lora = LoraStages::kNone;
  ExchangeStep peers;
  int top_logprobs = 0;
};

class ForwardPass {
 public:
  explicit ForwardPass(const PassParts& parts) : parts_(parts) {}
  ForwardPass(const ForwardPass&) = delete;
  ForwardPass& operator=(const ForwardPass&) = delete;

  // Everything but the KV cache.
  Status Allocate(const EngineLimits& limits);
  int64_t PageBytes() const;
  // Replaces the cache, so it comes before any graph is captured.
  Status AllocateCache(int64_t pages);

  // Queues the step. It can be captured if the step has only decode rows, none scored, and a fixed capacity.
  void Run(const PassShape& shape) const;

  Backend& backend() const { return *parts_.backend; }
  View inputs() const { return inputs_; }
  View inputs(Range range) const { return inputs_.Rows(range.begin, range.size); }
  View page_table() const { return page_table_; }
  View seen() const { return seen_; }
  const StepOutputs& outputs() const { return outputs_; }

 private:
  Status FillRopeTable();
  // Logits for `count` of the layout's head rows, from `first`.
  View Logits(const Step& step, const InputLayout& layout, View hidden, int64_t first, int64_t count) const;

  PassParts parts_;
  Arena memory_;
  View inputs_;  // I32 [words, 1]
  View page_table_;
  View last_tokens_;
  View seen_;
  View rope_table_;
  View scratch_;
  View head_input_;
  View logits_;
  StepOutputs outputs_;
  Arena cache_memory_;
  std::vector<CacheView> caches_;
};

}  // namespace moiety
