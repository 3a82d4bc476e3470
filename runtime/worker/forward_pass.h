// The device work of one step on one rank: the model's layers, then sampling and prompt scoring. It reads the packed
// inputs, writes StepOutputs, and owns the device memory for both and for the activations.
#pragma once

#include <memory>

#include "kernels/draft_args.h"
#include "runtime/layers/decoder.h"
#include "runtime/layers/draft_head.h"
#include "runtime/worker/adjustment_tables.h"
#include "runtime/worker/cache_memory.h"
#include "runtime/worker/step_inputs.h"
#include "runtime/worker/step_outputs.h"

namespace moiety {

class Drafter;

// The objects that a ForwardPass uses. They must outlive it.
struct PassParts {
  const ModelConfig* config = nullptr;
  const Decoder* decoder = nullptr;
  const DraftHead* draft_head = nullptr;  // Null unless it drafts.
  const CacheMemory* caches = nullptr;
  Backend* backend = nullptr;
  Communicator* group = nullptr;  // The tensor-parallel group.
  TokenExchange* exchange = nullptr;
  const ExpertTables* expert_tables = nullptr;
  const SplitProduct* split_head = nullptr;  // Optional.
};

// All that the host decides about one pass. A captured graph replays one such shape.
struct PassShape {
  InputLayout layout;
  LoraStages lora = LoraStages::kNone;
  ExchangeStep peers;
  int64_t most_sampling = 0;  // The most sequences that sample in any data-parallel group.
  int top_logprobs = 0;
};

class ForwardPass {
 public:
  explicit ForwardPass(const PassParts& parts);
  ForwardPass(const ForwardPass&) = delete;
  ForwardPass& operator=(const ForwardPass&) = delete;
  ~ForwardPass();

  Status Allocate(const EngineLimits& limits);

  // Queues the step on the device. It can be captured as a CUDA graph if it has only decode rows, and scores none.
  void Run(const PassShape& shape) const;

  // The Drafter calls these three. The logits are valid until the next call that computes any.
  View LogitsOf(const Step& step, View hidden, View adapters) const;
  ExchangeChunks ChunksFor(const ExchangeStep& peers) const;
  // Without the fields that are a draft head's.
  DraftArgs DraftArgsFor(const InputLayout& layout, DraftPhase phase, int round) const;

  const ModelConfig& config() const { return *parts_.config; }
  Scratch scratch() const { return {scratch_, backend().activation_dtype()}; }
  Backend& backend() const { return *parts_.backend; }
  View inputs() const { return inputs_; }
  View inputs(Range range) const { return inputs_.Rows(range.begin, range.size); }
  const CacheMemory& caches() const { return *parts_.caches; }
  View last_tokens() const { return last_tokens_; }
  View seen() const { return seen_; }
  const Sampler& sampler() const { return sampler_; }
  AdjustmentTables& adjustments() const { return *adjustments_; }
  const StepOutputs& outputs() const { return outputs_; }

 private:
  // Logits for `count` of the layout's head rows, from `first`.
  View Logits(const Step& step, const InputLayout& layout, View hidden, int64_t first, int64_t count) const;
  // Samples from each sequence's rows until a token differs from its next draft. `logits` has the layout's sample rows.
  void SampleAndVerify(const InputLayout& layout, View logits) const;

  PassParts parts_;
  Sampler sampler_;
  std::unique_ptr<Drafter> drafter_;
  Arena memory_;
  View inputs_;       // I32 [words, 1]
  View last_tokens_;  // By sequence index: the token that was sampled last.
  View seen_;         // By sequence index: a bit for each token that the repetition penalty applies to.
  std::unique_ptr<AdjustmentTables> adjustments_ = std::make_unique<AdjustmentTables>();
  View shared_prefixes_;  // See AttentionBatch. Only grouped-query attention has a use for it.
  LayerBuffers layer_buffers_;
  Arena scratch_memory_;  // Apart from the rest, since it can sleep.
  View scratch_;
  View head_input_;  // The hidden states of the rows that go through the LM head.
  View logits_;
  StepOutputs outputs_;
};

}  // namespace moiety
