#include "runtime/worker/forward_pass.h"

#include <algorithm>

#include "runtime/worker/head_drafter.h"

namespace moiety {
namespace {

// A prompt is scored in blocks of at least this many rows, since each block reads the whole LM head.
constexpr int64_t kLeastHeadRows = 64;

}  // namespace

ForwardPass::ForwardPass(const PassParts& parts)
    : parts_(parts), sampler_(*parts.backend, *parts.group, parts.decoder->vocabulary().shard(), parts.config->vocab) {
  if (parts.draft_head != nullptr) {
    drafter_ = std::make_unique<HeadDrafter>(*this, *parts.draft_head);
  } else {
    drafter_ = std::make_unique<PlannedDrafter>(*this);
  }
}

ForwardPass::~ForwardPass() = default;

Status ForwardPass::Allocate(const EngineLimits& limits) {
  const DType dtype = backend().activation_dtype();
  const int64_t head_rows = std::max<int64_t>(limits.most_decode_rows(), kLeastHeadRows);
  const int64_t rows = limits.max_num_batched_tokens;
  const DraftHead* head = parts_.draft_head;
  const int64_t draft_scratch = head != nullptr ? head->ScratchBytes(rows, dtype) : 0;
  memory_.Plan(inputs_, DType::kI32, MostInputWords(limits), 1);
  memory_.Plan(last_tokens_, DType::kI32, limits.max_num_seqs, 1);
  memory_.Plan(seen_, DType::kI32, limits.max_num_seqs, CeilDiv(limits.vocab_size, 32));
  adjustments_->Plan(limits, memory_);
  sampler_.Plan(head_rows, memory_);
  if (HasGroupedAttention(config())) memory_.Plan(shared_prefixes_, DType::kI32, rows, kSharedPrefixWords);
  layer_buffers_.Plan(head != nullptr ? head->buffers() : parts_.decoder->buffers(), limits.max_model_len, rows,
                      memory_);
  scratch_memory_.Plan(scratch_, DType::kU8, 1, std::max(parts_.decoder->ScratchBytes(rows, dtype), draft_scratch));
  memory_.Plan(head_input_, dtype, head_rows, parts_.config->hidden);
  memory_.Plan(logits_, DType::kF32, head_rows, parts_.decoder->vocabulary().workspace_per_row());
  outputs_.Plan(limits, memory_);
  drafter_->Plan(limits, memory_);
  RETURN_IF_ERROR(memory_.Allocate(backend().device(), MemoryTag::kScratch));
  RETURN_IF_ERROR(scratch_memory_.Allocate(backend().device(), MemoryTag::kKvCache));
  return layer_buffers_.FillRopes(backend().device());
}

View ForwardPass::Logits(const Step& step, const InputLayout& layout, View hidden, int64_t first, int64_t count) const {
  if (layout.sample_rows == layout.rows && first == 0) return LogitsOf(step, hidden, step.adapters);
  const View chosen = head_input_.Rows(0, count);
  backend().GatherRows(hidden, inputs(layout.head_rows).Rows(first, count).as<int32_t>(), chosen);
  return LogitsOf(step, chosen, inputs(layout.head_adapters).Rows(first, count));
}

View ForwardPass::LogitsOf(const Step& step, View hidden, View adapters) const {
  // Only in a CUDA graph do all groups have the same number of rows.
  const bool in_graph = !step.chunks.may_wait;
  return parts_.decoder->vocabulary().Logits(step, hidden, adapters, logits_, in_graph ? parts_.split_head : nullptr);
}

ExchangeChunks ForwardPass::ChunksFor(const ExchangeStep& peers) const {
  return parts_.exchange != nullptr ? parts_.exchange->plan().Cut(peers) : ExchangeChunks{.may_wait = peers.may_wait};
}

DraftArgs ForwardPass::DraftArgsFor(const InputLayout& layout, DraftPhase phase, int round) const {
  const auto ints = [this](Range range) { return inputs(range).as<int32_t>(); };
  return {.phase = phase,
          .round = round,
          .count = static_cast<int32_t>(layout.sampling),
          .sequences = inputs(layout.draft_sequences).as<DraftSequence>(),
          .step = {ints(layout.tokens), ints(layout.positions), ints(layout.sequences)},
          .samples = inputs(layout.samples).as<SampleRow>(),
          .sampled = outputs_.tokens(),
          .counts = outputs_.counts()};
}

// Each round samples one row of every sequence, since a row's penalties depend on the tokens before it.
void ForwardPass::SampleAndVerify(const InputLayout& layout, View logits) const {
  for (int round = 0; round < layout.rounds; ++round) {
    sampler_.Sample({.logits = logits,
                     .rows = inputs(layout.samples).as<SampleRow>(),
                     .seen = seen_,
                     .last_tokens = last_tokens_.as<int32_t>(),
                     .tokens = outputs_.tokens(),
                     .logprobs = outputs_.logprobs(),
                     .biases = adjustments_->biases(),
                     .counts = adjustments_->counts(),
                     .top_tokens = outputs_.alternative_tokens,
                     .top_logprobs = outputs_.alternative_logprobs},
                    layout.needs);
    if (layout.counted) backend().Draft(DraftArgsFor(layout, DraftPhase::kAccept, round));
  }
}

void ForwardPass::Run(const PassShape& shape) const {
  const InputLayout& layout = shape.layout;
  const Step step{.backend = parts_.backend,
                  .group = parts_.group,
                  .exchange = parts_.exchange,
                  .expert_tables = parts_.expert_tables,
                  .buffers = &layer_buffers_,
                  .caches = caches().views(),
                  .tokens = inputs(layout.tokens),
                  .adapters = inputs(layout.adapters),
                  .lora = shape.lora,
                  .attention = {.decode_rows = static_cast<int32_t>(layout.decode_rows),
                                .spans = layout.spans,
                                .device_spans = inputs(layout.device_spans).as<PrefillSpan>(),
                                .positions = inputs(layout.positions).as<int32_t>(),
                                .sequences = inputs(layout.sequences).as<int32_t>(),
                                .page_table = caches().TableOf(0),
                                .rows_share_sequences = layout.rounds > 1,
                                .shared_prefixes = shared_prefixes_.as<int32_t>()},
                  .chunks = ChunksFor(shape.peers),
                  .rotation = inputs(layout.rotation).as<int32_t>(),
                  .routes = outputs_.routes.Rows(0, layout.rows)};
  drafter_->LayOut(layout);
  backend().FindSharedPrefixes(step.attention);
  const Residual residual = parts_.decoder->Forward(step, scratch());
  drafter_->KeepCarry(residual);
  const View hidden = residual.normed;

  if (layout.sample_rows > 0) SampleAndVerify(layout, Logits(step, layout, hidden, 0, layout.sample_rows));
  for (int64_t first = 0; first < layout.scored_rows; first += head_input_.rows) {
    const int64_t count = std::min(head_input_.rows, layout.scored_rows - first);
    const auto top = [&](View all) { return all.Shaped(layout.scored_rows, shape.top_logprobs).Rows(first, count); };
    sampler_.Score({.logits = Logits(step, layout, hidden, layout.sample_rows + first, count),
                    .targets = inputs(layout.targets).Rows(first, count).as<int32_t>(),
                    .logprobs = outputs_.scores.Rows(first, count).as<float>(),
                    .top_tokens = top(outputs_.top_tokens),
                    .top_logprobs = top(outputs_.top_logprobs)});
  }
  drafter_->Propose(step, shape);
}

}  // namespace moiety
