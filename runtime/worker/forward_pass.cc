#include "runtime/worker/forward_pass.h"

#include <algorithm>
#include <cmath>

namespace moiety {
namespace {

constexpr int64_t kLeastHeadRows = 64;  // Scoring a prompt reads the head once for this many rows, or more.

Status FillRopeTable(const RopeConfig& rope, View on_device, Device& device) {
  const size_t pairs = rope.frequencies.size();
  if (pairs == 0) return OkStatus();
  std::vector<float> table(on_device.elements());
  for (int64_t position = 0; position < on_device.rows; ++position) {
    float* row = table.data() + position * on_device.cols;
    for (size_t pair = 0; pair < pairs; ++pair) {
      const float angle = static_cast<float>(position) * rope.frequencies[pair];  // Rounded to F32, as trainers do.
      row[pair] = rope.magnitude * std::cos(angle);
      row[pairs + pair] = rope.magnitude * std::sin(angle);
    }
  }
  return device.Transfer(View::Dense(table.data(), DType::kF32, on_device.rows, on_device.cols), on_device);
}

}  // namespace

Status ForwardPass::Allocate(const EngineLimits& limits) {
  const DType dtype = backend().activation_dtype();
  const int64_t head_rows = std::max<int64_t>(limits.max_num_seqs, kLeastHeadRows);
  memory_.Plan(inputs_, DType::kI32, MostInputWords(limits), 1);
  memory_.Plan(last_tokens_, DType::kI32, limits.max_num_seqs, 1);
  memory_.Plan(seen_, DType::kI32, limits.max_num_seqs, CeilDiv(limits.vocab_size, 32));
  memory_.Plan(rope_table_, DType::kF32, limits.max_model_len, parts_.config->rope.width());
  memory_.Plan(compressed_rope_table_, DType::kF32, limits.max_model_len, parts_.config->compressed_rope.width());
  memory_.Plan(selection_, DType::kI32, limits.max_num_batched_tokens, parts_.config->indexer.top_k);
  memory_.Plan(scratch_, DType::kU8, 1, parts_.decoder->ScratchBytes(limits.max_num_batched_tokens, dtype));
  memory_.Plan(head_input_, dtype, head_rows, parts_.config->hidden);
  memory_.Plan(logits_, DType::kF32, head_rows, parts_.decoder->vocabulary().workspace_per_row());
  outputs_.Plan(limits, memory_);
  RETURN_IF_ERROR(memory_.Allocate(backend().device(), MemoryTag::kScratch));
  RETURN_IF_ERROR(FillRopeTable(parts_.config->compressed_rope, compressed_rope_table_, backend().device()));
  return FillRopeTable(parts_.config->rope, rope_table_, backend().device());
}

View ForwardPass::Logits(const Step& step, const InputLayout& layout, View hidden, int64_t first, int64_t count) const {
  const Vocabulary& vocabulary = parts_.decoder->vocabulary();
  if (layout.sample_rows == layout.rows && first == 0) return vocabulary.Logits(step, hidden, step.adapters, logits_);
  const View chosen = head_input_.Rows(0, count);
  backend().GatherRows(hidden, inputs(layout.head_rows).Rows(first, count).as<int32_t>(), chosen);
  return vocabulary.Logits(step, chosen, inputs(layout.head_adapters).Rows(first, count), logits_);
}

void ForwardPass::Run(const PassShape& shape) const {
  const InputLayout& layout = shape.layout;
  const Step step{.backend = parts_.backend,
                  .group = parts_.group,
                  .exchange = parts_.exchange,
                  .expert_tables = parts_.expert_tables,
                  .rope = {rope_table_, parts_.config->rope.pairing},
                  .compressed_rope = {compressed_rope_table_, parts_.config->compressed_rope.pairing},
                  .caches = caches().views(),
                  .tokens = inputs(layout.tokens),
                  .adapters = inputs(layout.adapters),
                  .lora = shape.lora,
                  .attention = {.decode_rows = static_cast<int32_t>(layout.decode_rows),
                                .spans = layout.spans,
                                .device_spans = inputs(layout.device_spans).as<PrefillSpan>(),
                                .positions = inputs(layout.positions).as<int32_t>(),
                                .sequences = inputs(layout.sequences).as<int32_t>(),
                                .page_table = caches().TableOf(0)},
                  .peers = shape.peers,
                  .rotation = inputs(layout.rotation).as<int32_t>(),
                  .routes = outputs_.routes.Rows(0, layout.rows),
                  .selection = selection_.Rows(0, layout.rows)};
  backend().ResolveTokens(step.tokens, step.attention.sequences, last_tokens_.as<int32_t>());
  const View hidden = parts_.decoder->Forward(step, Scratch(scratch_, backend().activation_dtype()));

  if (layout.sample_rows > 0) {
    backend().Sample({.logits = Logits(step, layout, hidden, 0, layout.sample_rows),
                      .rows = inputs(layout.samples).as<SampleRow>(),
                      .seen = seen_,
                      .last_tokens = last_tokens_.as<int32_t>(),
                      .tokens = outputs_.tokens(),
                      .logprobs = outputs_.logprobs()});
  }
  for (int64_t first = 0; first < layout.scored_rows; first += head_input_.rows) {
    const int64_t count = std::min(head_input_.rows, layout.scored_rows - first);
    const auto top = [&](View all) { return all.Shaped(layout.scored_rows, shape.top_logprobs).Rows(first, count); };
    backend().Score({.logits = Logits(step, layout, hidden, layout.sample_rows + first, count),
                     .targets = inputs(layout.targets).Rows(first, count).as<int32_t>(),
                     .logprobs = outputs_.scores.Rows(first, count).as<float>(),
                     .top_tokens = top(outputs_.top_tokens),
                     .top_logprobs = top(outputs_.top_logprobs)});
  }
}

}  // namespace moiety
