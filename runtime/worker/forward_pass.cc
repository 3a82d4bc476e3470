#include "runtime/worker/forward_pass.h"

#include <algorithm>
#include <cmath>

namespace moiety {
namespace {

constexpr int64_t kLeastHeadRows = 64;  // Scoring a prompt reads the head once for this many rows, or more.

}  // namespace

Status ForwardPass::Allocate(const EngineLimits& limits) {
  const DType dtype = backend().activation_dtype();
  const int64_t head_rows = std::max<int64_t>(limits.max_num_seqs, kLeastHeadRows);
  memory_.Plan(inputs_, DType::kI32, MostInputWords(limits), 1);
  memory_.Plan(page_table_, DType::kI32, limits.max_num_seqs, PagesPerSequence(limits));
  memory_.Plan(last_tokens_, DType::kI32, limits.max_num_seqs, 1);
  memory_.Plan(seen_, DType::kI32, limits.max_num_seqs, CeilDiv(limits.vocab_size, 32));
  memory_.Plan(rope_table_, DType::kF32, limits.max_model_len, parts_.config->rope.width());
  memory_.Plan(scratch_, DType::kU8, 1, parts_.decoder->ScratchBytes(limits.max_num_batched_tokens, dtype));
  memory_.Plan(head_input_, dtype, head_rows, parts_.config->hidden);
  memory_.Plan(logits_, DType::kF32, head_rows, parts_.decoder->vocabulary().workspace_per_row());
  outputs_.Plan(limits, memory_);
  RETURN_IF_ERROR(memory_.Allocate(backend().device(), MemoryTag::kScratch));
  return FillRopeTable();
}

Status ForwardPass::FillRopeTable() {
  const RopeConfig& rope = parts_.config->rope;
  const size_t pairs = rope.frequencies.size();
  std::vector<float> table(rope_table_.elements());
  for (int64_t position = 0; position < rope_table_.rows; ++position) {
    float* row = table.data() + position * rope_table_.cols;
    for (size_t pair = 0; pair < pairs; ++pair) {
      const float angle = static_cast<float>(position) * rope.frequencies[pair];  // Rounded to F32, as trainers do.
      row[pair] = rope.magnitude * std::cos(angle);
      row[pairs + pair] = rope.magnitude * std::sin(angle);
    }
  }
  return backend().device().Transfer(View::Dense(table.data(), DType::kF32, rope_table_.rows, rope_table_.cols),
                                     rope_table_);
}

int64_t ForwardPass::PageBytes() const {
  int64_t bytes = 0;
  for (const CacheSpec& spec : parts_.caches) bytes += spec.PageBytes(backend().activation_dtype());
  return bytes;
}

Status ForwardPass::AllocateCache(int64_t pages) {
  cache_memory_ = {};
  caches_.assign(parts_.caches.size(), {.page_table = page_table_});
  for (size_t cache = 0; cache < caches_.size(); ++cache) {
    const CacheSpec& spec = parts_.caches[cache];
    MOIETY_CHECK(spec.page_tokens() == kPageSize);
    cache_memory_.Plan(caches_[cache].entries, spec.dtype.value_or(backend().activation_dtype()),
                       pages * spec.entries_per_page, spec.width);
  }
  return cache_memory_.Allocate(backend().device(), MemoryTag::kKvCache);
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
                  .caches = caches_,
                  .tokens = inputs(layout.tokens),
                  .adapters = inputs(layout.adapters),
                  .lora = shape.lora,
                  .attention = {.decode_rows = static_cast<int32_t>(layout.decode_rows),
                                .spans = layout.spans,
                                .device_spans = inputs(layout.device_spans).as<PrefillSpan>(),
                                .positions = inputs(layout.positions).as<int32_t>(),
                                .sequences = inputs(layout.sequences).as<int32_t>(),
                                .page_table = page_table_},
                  .peers = shape.peers,
                  .rotation = inputs(layout.rotation).as<int32_t>(),
                  .routes = outputs_.routes.Rows(0, layout.rows)};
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
