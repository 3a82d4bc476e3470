// The device work of one step, from packed inputs to outputs, and the memory that it uses.
#pragma once

#include <memory>

#include "runtime/layers/decoder.h"
#include "runtime/layers/draft_head.h"
#include "runtime/worker/cache_memory.h"
#include "runtime/worker/step_inputs.h"
#include "runtime/worker/step_outputs.h"

namespace moiety {

class Drafter;

// What the pass is made of. All of it outlives the pass.
struct PassParts {
  const ModelConfig* config = nullptr;
  const Decoder* decoder = nullptr;
  const DraftHead* draft_head = nullptr;  // Optional.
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
  int64_t most_sampling = 0;  // Sequences, in any group.
  int top_logprobs = 0;
};

class ForwardPass {
 public:
  explicit ForwardPass(const PassParts& parts);
  ForwardPass(const ForwardPass&) = delete;
  ForwardPass& operator=(const ForwardPass&) = delete;
  ~ForwardPass();

  Status Allocate(const EngineLimits& limits);

  // Queues the step. It can be captured if the step has only decode rows, none scored, and a fixed capacity.
  void Run(const PassShape& shape) const;

  // Parts of a step, for the drafter. Logits last until the next are computed.
  View LogitsOf(const Step& step, View hidden, View adapters) const;
  void Sample(const InputLayout& layout, View logits, int round) const;

  const ModelConfig& config() const { return *parts_.config; }
  Scratch scratch() const { return {scratch_, backend().activation_dtype()}; }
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
  std::unique_ptr<Drafter> drafter_;  // Optional.
  Arena memory_;
  View inputs_;  // I32 [words, 1]
  View last_tokens_;
  View seen_;
  LayerBuffers layer_buffers_;
  View scratch_;
  View head_input_;
  View logits_;
  StepOutputs outputs_;
};

}  // namespace moiety
