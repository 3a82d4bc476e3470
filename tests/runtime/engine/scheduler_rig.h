// Runs the scheduler on the fake model, and checks every sample against what that model gives for it alone.
#pragma once

#include <gtest/gtest.h>

#include <set>

#include "runtime/engine/step_loop.h"
#include "tests/runtime/engine/fake_model.h"

namespace moiety {

inline EngineLimits SmallLimits() {
  return {.max_model_len = 128,
          .max_num_seqs = 8,
          .max_num_batched_tokens = 64,
          .pages = 64,
          .vocab_size = 50,
          .eos_token_ids = {0},
          .moe_layers = 2,
          .top_k = 2};
}

inline Request Counting(int prompt, int max_tokens, int first = 1) {
  Request request = {.max_tokens = max_tokens, .seed = 1, .ignore_eos = true};
  for (int i = 0; i < prompt; ++i) request.prompt_token_ids.push_back((first + i) % 49 + 1);
  return request;
}

struct Record {
  Request request;
  std::vector<std::vector<Output>> samples;
  Status error;
  bool done = false;
};

template <typename T>
std::vector<T> Joined(const std::vector<Output>& outputs, std::vector<T> Output::*field) {
  std::vector<T> all;
  for (const Output& output : outputs) all.insert(all.end(), (output.*field).begin(), (output.*field).end());
  return all;
}

inline uint64_t AdjustmentAfter(const Request& request, std::span<const int32_t> tokens) {
  const auto generated = tokens.subspan(request.prompt_token_ids.size() - request.resumed_tokens);
  std::vector<TokenBias> biases = request.logit_bias;
  if (std::ssize(generated) < request.min_tokens) {
    biases.push_back({0, -HUGE_VALF});
    for (const int32_t token : request.stop_token_ids) biases.push_back({token, -HUGE_VALF});
  }
  std::map<int32_t, int32_t> counts;
  for (const int32_t token : request.sampling.frequency_penalty != 0 ? generated : generated.first(0)) ++counts[token];
  return fake::Adjustment(biases, counts);
}

// The step loop on the test's own thread.
struct Rig {
  explicit Rig(const EngineLimits& limits, bool prefix_caching = true, int slots = 2)
      : limits(limits), adapters(slots), model(limits, adapters), loop(limits, prefix_caching, model, [](auto) {}) {
    loop.scheduler().SetAdapters(adapters);
  }

  Record& Add(const Request& request) {
    Record& record = records.emplace_back(Record{request, std::vector<std::vector<Output>>(request.n)});
    const auto sink = std::make_shared<OutputSink>([&record](Output output) {
      EXPECT_FALSE(std::exchange(record.done, output.last));
      record.error = output.error;
      if (output.error.ok()) record.samples.at(output.index).push_back(std::move(output));
    });
    loop.scheduler().Add({records.size(), 0}, request, sink, Validate(request, limits));
    return record;
  }

  void Step(int steps = 1) {
    for (int i = 0; i < steps; ++i) {
      adapters.Tick();
      loop.Advance();
    }
  }

  void CommitBase(RunningPolicy running) { loop.BaseChanged(++model.base, running); }

  // Runs to the end, and checks every output against what the model gives for that sample alone.
  void Finish() {
    for (int i = 0; i < 100'000 && loop.scheduler().unfinished_samples() > 0; ++i) Step();
    loop.FinishSteps();
    for (const Record& record : records) {
      ASSERT_TRUE(record.done);
      for (int index = 0; index < record.request.n && record.error.ok(); ++index) Check(record, index);
    }
    EXPECT_EQ(loop.scheduler().used_pages(), 0);
    EXPECT_TRUE(adapters.unused());
    EXPECT_TRUE(loop.drained());
  }

  void Check(const Record& record, int index) const {
    const Request& request = record.request;
    const std::vector<Output>& outputs = record.samples[index];
    ASSERT_FALSE(outputs.empty());
    EXPECT_TRUE(request.stream || outputs.size() == 1);
    std::vector<Versions> versions;
    for (const VersionSpan& span : Joined(outputs, &Output::versions)) {
      ASSERT_EQ(span.start, std::ssize(versions));
      EXPECT_EQ(span.versions.adapter.has_value(), !request.adapter.empty());
      EXPECT_EQ(span.versions.base_commit_id, span.versions.base + 1);
      EXPECT_EQ(span.versions.adapter_commit_id, span.versions.adapter.value_or(0));
      // Only a commit that keeps caches can leave a sample with the work of weights that gave it no token.
      EXPECT_TRUE(span.start < span.end || model.mixed_allowed || request.scores_only());
      versions.resize(span.end, span.versions);
    }
    if (request.scores_only() && !outputs[0].versions.empty()) versions = {outputs[0].versions.back().versions};
    const Output expected = Alone(request, index, versions);
    EXPECT_EQ(Joined(outputs, &Output::top_token_ids), expected.top_token_ids);
    EXPECT_EQ(Joined(outputs, &Output::top_logprobs), expected.top_logprobs);
    EXPECT_EQ(Joined(outputs, &Output::token_ids), expected.token_ids);
    EXPECT_EQ(Joined(outputs, &Output::logprobs), expected.logprobs);
    EXPECT_EQ(Joined(outputs, &Output::routed_experts), expected.routed_experts);
    EXPECT_EQ(outputs[0].prompt_logprobs, expected.prompt_logprobs);
    EXPECT_EQ(Joined(outputs, &Output::prompt_top_token_ids), expected.prompt_top_token_ids);
    EXPECT_EQ(Joined(outputs, &Output::prompt_top_logprobs), expected.prompt_top_logprobs);
    EXPECT_EQ(outputs.back().finish_reason, expected.finish_reason);
  }

  Output Alone(const Request& request, int index, const std::vector<Versions>& versions) const {
    Output output = {.finish_reason = FinishReason::kAbort};
    std::vector<int32_t> tokens = request.prompt_token_ids;
    const size_t prompt = tokens.size();
    uint64_t context = 0;
    uint64_t seed = RandomBits(MixBits(request.seed.value_or(0)), index);
    for (size_t at = 0; !versions.empty() && at + 1 < prompt + versions.size(); ++at) {
      if (request.scores_only() && at + 1 == prompt) {
        output.finish_reason = FinishReason::kLength;
        break;
      }
      context = fake::Extend(context, tokens[at]);
      seed = SeedAfter(seed, static_cast<int32_t>(at), tokens[at]);
      const uint64_t weights = fake::WeightsOf(versions[std::max(at + 1, prompt) - prompt]);
      const uint64_t shown = model.weights_show ? context ^ weights : context;
      for (int column = 0; request.return_routed_experts && column < 4; ++column) {
        output.routed_experts.push_back(fake::Route(shown, column));
      }
      if (at + 1 < prompt) {
        if (request.prompt_logprobs) output.prompt_logprobs.push_back(fake::Score(shown, tokens[at + 1]));
        for (int place = 0; place < request.prompt_logprobs.value_or(0); ++place) {
          output.prompt_top_token_ids.push_back(fake::Route(shown, place));
          output.prompt_top_logprobs.push_back(fake::Score(shown, place));
        }
        continue;
      }
      EXPECT_EQ(output.finish_reason, FinishReason::kAbort) << "a token after the end";
      const size_t seen = request.sampling.repetition_penalty == 1 ? 0 : std::set(tokens.begin(), tokens.end()).size();
      const int32_t token =
          fake::Draw(context, weights, seed + AdjustmentAfter(request, tokens), seen, limits.vocab_size);
      for (int place = 0; place < request.sampling.alternatives; ++place) {
        output.top_token_ids.push_back(fake::Route(context, place));
        output.top_logprobs.push_back(fake::Score(context ^ weights, place));
      }
      tokens.push_back(token);
      output.token_ids.push_back(token);
      output.logprobs.push_back(fake::Score(context ^ weights, token));
      if (std::ssize(output.token_ids) == request.max_tokens.value_or(limits.max_model_len - prompt)) {
        output.finish_reason = FinishReason::kLength;
      }
      if ((token == 0 && !request.ignore_eos) || std::ranges::count(request.stop_token_ids, token) > 0) {
        output.finish_reason = FinishReason::kStop;
      }
    }
    return output;
  }

  const EngineCounters& counters() { return loop.scheduler().counters(); }

  EngineLimits limits;
  fake::Adapters adapters;
  fake::Model model;
  StepLoop loop;
  std::deque<Record> records;
};

}  // namespace moiety
