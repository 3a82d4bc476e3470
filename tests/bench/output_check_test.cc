// The decode benchmark's output check must pass a correct engine, and fail one that decodes with the wrong experts.
#include "bench/output_check.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <functional>
#include <thread>

#include "tests/runtime/rank/tiny_job.h"

namespace moiety {
namespace {

std::vector<Request> Requests() {
  std::vector<Request> requests;
  for (std::vector<int32_t>& prompt : TinyPrompts(3)) {
    requests.push_back({.prompt_token_ids = std::move(prompt), .max_tokens = 12, .seed = 1, .ignore_eos = true});
  }
  return requests;
}

// Decodes, with the experts swapped if `faulty`, and checks the outputs with the experts in their places.
StatusOr<LogprobGaps> DecodeAndCheck(Engine& engine, bool faulty) {
  if (faulty) RETURN_IF_ERROR(SwapExperts(engine));
  ASSIGN_OR_RETURN(const std::vector<Trace> decoded, TraceRequests(engine, Requests()));
  if (faulty) RETURN_IF_ERROR(SwapExperts(engine));
  return CheckOutputs(engine, Requests(), decoded);
}

void OnEachModel(const std::function<void(Engine&)>& client) {
  for (const TinyModel model : {TinyModel::kQwen3Moe, TinyModel::kQwen3MoeFp8, TinyModel::kDeepSeekV3}) {
    const auto lead = [&client](Worker& /*worker*/, Leader& leader) {
      const LogicalWeights before = ReadLogicalWeights(*leader.executor);
      std::thread thread([&] {
        client(*leader.engine);
        leader.engine->Stop();
      });
      leader.engine->Run();
      thread.join();
      EXPECT_TRUE(ReadLogicalWeights(*leader.executor) == before);
    };
    RunTinyJob(TinyOptions(model, /*tp_size=*/model == TinyModel::kDeepSeekV3 ? 2 : 1, /*dp_size=*/1), lead,
               AddSwapExperts);
  }
}

TEST(OutputCheck, PassesACorrectEngine) {
  OnEachModel([](Engine& engine) {
    const StatusOr<LogprobGaps> gaps = DecodeAndCheck(engine, /*faulty=*/false);
    ASSERT_EQ(gaps.status(), OkStatus());
    EXPECT_LT(gaps->as_prompt, 1e-4);
    EXPECT_GT(gaps->with_swapped_experts, 1e-3);
    EXPECT_LT(gaps->with_swapped_experts, 0.1) << "the fixed limit alone would catch the fault of the next test";
  });
}

TEST(OutputCheck, FailsWhenDecodeUsedSwappedExperts) {
  OnEachModel([](Engine& engine) {
    EXPECT_THAT(DecodeAndCheck(engine, /*faulty=*/true).status().ToString(),
                ::testing::HasSubstr("decode and prefill disagree"));
  });
}

}  // namespace
}  // namespace moiety
