#include "runtime/worker/head_drafter.h"

namespace moiety {

void HeadDrafter::Plan(const EngineLimits& limits, Arena& arena) {
  const DType dtype = pass_.backend().activation_dtype();
  const int64_t sequences = limits.max_num_seqs;
  const int64_t rows = limits.max_num_batched_tokens;
  drafts_ = limits.draft_tokens;
  arena.Plan(state_, DType::kI32, sequences, drafts_ + 2);
  arena.Plan(seeds_, DType::kU8, sequences, sizeof(uint64_t));
  arena.Plan(carry_, head_.carry_dtype(dtype), rows, head_.carry_width());
  arena.Plan(routes_, DType::kI32, rows, int64_t{limits.moe_layers + 1} * limits.top_k);
  for (View* view : {&last_rows_, &deeper_tokens_, &deeper_positions_, &deeper_sequences_}) {
    arena.Plan(*view, DType::kI32, sequences, 1);
  }
  arena.Plan(draft_samples_, DType::kU8, sequences, sizeof(SampleRow));
  arena.Plan(draft_logprobs_, DType::kF32, sequences, 1);
  arena.Plan(seen_, DType::kI32, sequences, pass_.seen().cols);
  arena.Plan(hidden_, dtype, sequences, pass_.config().hidden);
  arena.Plan(deeper_carry_, carry_.dtype, sequences, carry_.cols);
}

DraftArgs HeadDrafter::ArgsFor(const InputLayout& layout, DraftPhase phase, int round) const {
  DraftArgs args = pass_.DraftArgsFor(layout, phase, round);
  args.drafts = drafts_;
  args.state = state_.as<int32_t>();
  args.seeds = seeds_.as<uint64_t>();
  args.next_tokens = pass_.inputs(layout.next_tokens).as<int32_t>();
  args.last_rows = last_rows_.as<int32_t>();
  args.draft_samples = draft_samples_.as<SampleRow>();
  args.deeper = {deeper_tokens_.as<int32_t>(), deeper_positions_.as<int32_t>(), deeper_sequences_.as<int32_t>()};
  return args;
}

void HeadDrafter::LayOut(const InputLayout& layout) const {
  pass_.backend().Draft(ArgsFor(layout, DraftPhase::kLayOut, 0));
}

void HeadDrafter::KeepCarry(const Residual& residual) const {
  pass_.backend().device().Copy(head_.CarryOf(residual), carry_.Rows(0, residual.normed.rows));
}

void HeadDrafter::Propose(const Step& verified, const PassShape& shape) const {
  Step step = verified;
  Backend& backend = pass_.backend();
  const InputLayout& layout = shape.layout;
  const int64_t count = layout.sampling;
  backend.Draft(ArgsFor(layout, DraftPhase::kAdvance, 0));
  step.tokens = pass_.inputs(layout.next_tokens);
  step.lora = LoraStages::kNone;
  step.routes = routes_.Rows(0, layout.rows);
  View carry = carry_.Rows(0, layout.rows);
  const View all_hidden = head_.Forward(step, pass_.scratch(), carry);
  if (shape.most_sampling == 0) return;

  View hidden = hidden_.Rows(0, count);
  backend.GatherRows(all_hidden, last_rows_.as<int32_t>(), hidden);
  backend.GatherRows(pass_.seen(), deeper_sequences_.as<int32_t>(), seen_.Rows(0, count));
  if (drafts_ > 1) backend.GatherRows(carry, last_rows_.as<int32_t>(), deeper_carry_.Rows(0, count));

  step.tokens = deeper_tokens_.Rows(0, count);
  step.adapters = step.adapters.Rows(0, count);
  step.attention = {.decode_rows = static_cast<int32_t>(count),
                    .positions = deeper_positions_.as<int32_t>(),
                    .sequences = deeper_sequences_.as<int32_t>(),
                    .page_table = step.attention.page_table};
  step.chunks = pass_.ChunksFor({shape.most_sampling, shape.peers.group_rows, shape.peers.may_wait});
  step.routes = routes_.Rows(0, count);
  carry = deeper_carry_.Rows(0, count);
  for (int round = 0; round < drafts_; ++round) {
    // This runs even with no rows, because other data-parallel groups may send tokens to this rank's experts.
    if (round > 0) hidden = head_.Forward(step, pass_.scratch(), carry);
    if (count == 0) continue;
    pass_.sampler().Sample({.logits = pass_.LogitsOf(step, hidden, step.adapters),
                            .rows = draft_samples_.as<SampleRow>(),
                            .seen = seen_,
                            .last_tokens = deeper_tokens_.as<int32_t>(),
                            .tokens = deeper_tokens_.as<int32_t>(),
                            .logprobs = draft_logprobs_.as<float>(),
                            .biases = pass_.adjustments().biases(),
                            .counts = pass_.adjustments().counts()},
                           layout.needs);
    backend.Draft(ArgsFor(layout, DraftPhase::kPropose, round));
  }
}

}  // namespace moiety
