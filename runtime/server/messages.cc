#include "runtime/server/messages.h"

namespace moiety {
namespace {

template <typename T>
void Copy(const std::vector<T>& values, google::protobuf::RepeatedField<T>* field) {
  field->Add(values.begin(), values.end());
}

}  // namespace

void Fill(const Output& output, v1::Output& message) {
  message.set_prompt(output.request);
  if (!output.error.ok()) {
    message.mutable_error()->set_code(output.error.raw_code());
    message.mutable_error()->set_message(std::string(output.error.message()));
    return;
  }
  message.set_index(output.index);
  message.set_finish_reason(NameOf(output.finish_reason));
  message.set_cached_tokens(output.cached_tokens);
  Copy(output.token_ids, message.mutable_token_ids());
  Copy(output.logprobs, message.mutable_logprobs());
  Copy(output.top_token_ids, message.mutable_top_token_ids());
  Copy(output.top_logprobs, message.mutable_top_logprobs());
  Copy(output.prompt_logprobs, message.mutable_prompt_logprobs());
  Copy(output.prompt_top_token_ids, message.mutable_prompt_top_token_ids());
  Copy(output.prompt_top_logprobs, message.mutable_prompt_top_logprobs());
  Copy(output.routed_experts, message.mutable_routed_experts());
  for (const VersionSpan& span : output.versions) {
    v1::VersionSpan& added = *message.add_versions();
    added.set_start(span.start);
    added.set_end(span.end);
    added.set_base(span.versions.base);
    if (const std::optional<int64_t> adapter = span.versions.adapter) added.set_adapter(*adapter);
    added.set_base_commit_id(span.versions.base_commit_id);
    added.set_adapter_commit_id(span.versions.adapter_commit_id);
  }
}

void Fill(const Engine& engine, v1::StatusResponse& message) {
  const EngineLimits& limits = engine.limits();
  message.set_data_parallel_size(limits.groups);
  message.set_max_model_len(limits.max_model_len);
  message.set_max_num_seqs(limits.max_num_seqs);
  message.set_max_num_batched_tokens(limits.max_num_batched_tokens);
  message.set_max_queued_requests(engine.settings().max_queued_requests);
  message.set_vocab_size(limits.vocab_size);
  Copy(limits.eos_token_ids, message.mutable_eos_token_ids());
  message.set_moe_layers(limits.moe_layers);
  message.set_top_k(limits.top_k);
  message.set_total_pages(int64_t{limits.pages} * limits.groups);

  const EngineStatus status = engine.status();
  message.set_base_version(status.base.version);
  message.set_base_commit_id(status.base.id);
  message.set_dummy_weights(status.base.dummy);
  message.set_step_commands(status.step_commands);
  message.set_paused(status.paused);
  if (status.weights_asleep) message.add_asleep("weights");
  if (status.kv_cache_asleep) message.add_asleep("kv_cache");
  message.set_refusal(status.refusal);
  message.set_running(status.running);
  message.set_waiting(status.waiting);
  message.set_used_pages(status.used_pages);
  message.set_steps(status.counters.steps);
  message.set_prompt_tokens(status.counters.prompt_tokens);
  message.set_cached_tokens(status.counters.cached_tokens);
  message.set_generated_tokens(status.counters.generated_tokens);
  message.set_draft_tokens(status.counters.draft_tokens);
  message.set_accepted_draft_tokens(status.counters.accepted_draft_tokens);
  message.set_preemptions(status.counters.preemptions);
  message.set_finished_samples(status.counters.finished_samples);
  message.set_device_seconds(status.counters.device_seconds);
}

}  // namespace moiety
