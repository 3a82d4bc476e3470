// The device work of one step, from packed inputs to outputs, and the memory that it uses.
#pragma once

#include "runtime/layers/decoder.h"
#include "runtime/worker/cache_memory.h"
#include "runtime/worker/step_inputs.h"
#include "runtime/worker/step_outputs.h"

namespace moiety {

// What the pass is made of. All of it outlives the pass.
struct PassParts {
  const ModelConfig* config = nullptr;
  const Decoder* decoder = nullptr;
  const CacheMemory* caches = nullptr;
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

  Status Allocate(const EngineLimits& limits);

  // Queues the step. It can be captured if the step has only decode rows, none scored, and a fixed capacity.
  void Run(const PassShape& shape) const;

  Backend& backend() const { return *parts_.backend; }
  View inputs() const { return inputs_; }
  View inputs(Range range) const { return inputs_.Rows(range.begin, range.size); }
  const CacheMemory& caches() const { return *parts_.caches; }
  View seen() const { return seen_; }
  const StepOutputs& outputs() const { return outputs_; }

 private:
  // Logits for `count` of the layout's head rows, from `first`.
  View Logits(const Step& step, const InputLayout& layout, View hidden, int64_t first, int64_t count) const;

  PassParts parts_;
  Arena memory_;
  View inputs_;  // I32 [words, 1]
  View last_tokens_;
  View seen_;
  View rope_table_;
  View compressed_rope_table_;
  View selection_;
  View scratch_;
  View head_input_;
  View logits_;
  StepOutputs outputs_;
};

}  // namespace moiety
