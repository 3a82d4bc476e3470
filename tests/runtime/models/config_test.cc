// Comparing a pushed config with the served one, and declaring a model whose layers differ in kind.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>

#include "core/json.h"
#include "runtime/layers/decoder.h"
#include "runtime/models/config_comparison.h"
#include "runtime/models/families.h"
#include "runtime/weights/formats.h"

namespace moiety {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

Json With(Json config, const std::string& fields) {
  config.update(Json::parse("{" + fields + "}"));
  return config;
}

// Each family reads the keys that it knows, and ignores the others.
Json Config(const std::string& family) {
  Json config = Json::parse(R"({"hidden_size": 32, "vocab_size": 50, "num_hidden_layers": 4, "num_attention_heads": 8,
      "num_key_value_heads": 8, "head_dim": 16, "intermediate_size": 24, "moe_intermediate_size": 8,
      "num_local_experts": 8, "num_experts_per_tok": 2, "max_position_embeddings": 4096, "kv_lora_rank": 6,
      "q_lora_rank": 5, "qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": 4, "n_group": 1, "topk_group": 1,
      "first_k_dense_replace": 1, "rope_theta": 5000.0})");
  config["model_type"] = family;
  if (family == "deepseek_v2") config["num_experts"] = 8;
  if (family == "deepseek_v4") config = With(config, R"("num_key_value_heads": 1, "compress_ratios": [0, 4, 128, 4])");
  if (family == "glm4_moe_lite") config.erase("head_dim");
  if (family == "gpt_oss") config["rope_scaling"] = {{"rope_type", "default"}};
  return config;
}

Status Compare(const Json& served, const Json& pushed) {
  return CheckSameComputation({served.dump(), served.dump()}, pushed.dump());
}

ModelConfig Read(const Json& json) {
  ConfigFindings findings;
  ConfigReader reader(json, findings);
  ModelConfig config = ReadModelConfig(reader);
  MOIETY_CHECK(findings.status.ok(), findings.status.message());
  return config;
}

struct Change {
  std::string family;  // Empty for every family.
  std::string key;
  std::string value;
};

const std::vector<std::string>& Families() {
  static const std::vector<std::string> families = {
      "deepseek_v2", "deepseek_v3",   "deepseek_v32", "deepseek_v4", "glm_moe_dsa", "gpt_oss",
      "granitemoe",  "llama",         "mixtral",      "olmoe",       "qwen3",       "qwen3_moe",
      "glm4_moe",    "glm4_moe_lite", "kimi_k2",      "minimax_m2",  "mistral",     "qwen2"};
  return families;
}

TEST(ConfigComparison, EveryChangeOfTheComputationIsNamedAmongHarmlessOnes) {
  const std::vector<Change> changes = {{"", "rope_theta", "6000"},
                                       {"", "rms_norm_eps", "0.001"},
                                       {"", "vocab_size", "51"},
                                       {"", "tie_word_embeddings", "true"},
                                       {"", "num_hidden_layers", "3"},
                                       {"mixtral", "num_experts_per_tok", "3"},
                                       {"mixtral", "sliding_window", "64"},
                                       {"olmoe", "clip_qkv", "8"},
                                       {"qwen3_moe", "norm_topk_prob", "true"},
                                       {"qwen3_moe", "mlp_only_layers", "[2]"},
                                       {"mistral", "sliding_window", "64"},
                                       {"glm4_moe", "partial_rotary_factor", "0.25"},
                                       {"glm4_moe", "use_qk_norm", "true"},
                                       {"glm4_moe_lite", "routed_scaling_factor", "2.5"},
                                       {"minimax_m2", "rotary_dim", "8"},
                                       {"granitemoe", "logits_scaling", "6"},
                                       {"gpt_oss", "sliding_window", "64"},
                                       {"deepseek_v3", "routed_scaling_factor", "1.5"},
                                       {"deepseek_v3", "rope_interleave", "false"},
                                       {"deepseek_v32", "index_topk_freq", "2"},
                                       {"glm_moe_dsa", "latent_norm_eps", "1e-5"},
                                       {"glm_moe_dsa", "index_topk", "512"},
                                       {"deepseek_v4", "compress_rope_theta", "40000"},
                                       {"deepseek_v4", "hc_sinkhorn_iters", "5"},
                                       {"deepseek_v4", "swiglu_limit", "7"}};
  const std::vector<std::string> harmless = {R"("dtype": "bfloat16")",
                                             R"("eos_token_id": [3, 4])",
                                             R"("use_cache": false)",
                                             R"("max_position_embeddings": 128)",
                                             R"("num_nextn_predict_layers": 0)",
                                             R"("quantization_config": {"load_in_4bit": true})"};
  std::mt19937 random(3);
  for (const std::string& family : Families()) {
    for (const Change& change : changes) {
      if (!change.family.empty() && change.family != family) continue;
      SCOPED_TRACE(family + " " + change.key);
      Json pushed = Config(family);
      for (const std::string& fields : harmless) pushed = random() % 2 == 0 ? With(pushed, fields) : pushed;
      EXPECT_EQ(Compare(Config(family), pushed), OkStatus());
      pushed[change.key] = Json::parse(change.value);
      const Status status = Compare(Config(family), pushed);
      EXPECT_THAT(status.ToString(), AllOf(HasSubstr("computes otherwise"), HasSubstr(change.key + " is "),
                                           Not(HasSubstr("max_position")), Not(HasSubstr("dtype"))));
    }
  }
}

TEST(ConfigComparison, SpellingsAndWrittenOutDefaultsMakeNoDifference) {
  const Json released = With(Config("qwen3_moe"), R"("rope_scaling": {"type": "yarn", "factor": 4})");
  Json saved = With(Config("qwen3_moe"), R"("num_experts": 8, "rms_norm_eps": 1e-6, "mlp_only_layers": [],
      "sliding_window": null, "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 5000,
      "original_max_position_embeddings": 4096})");
  saved.erase("rope_theta");
  saved.erase("num_local_experts");
  EXPECT_EQ(Compare(released, saved), OkStatus());

  saved["num_experts"] = 4;
  saved["rope_parameters"]["factor"] = 2;
  EXPECT_THAT(
      Compare(released, saved).ToString(),
      AllOf(HasSubstr("rope_parameters.factor is 2.0 in the pushed config and 4.0 in the engine's"),
            HasSubstr("num_experts is 4 in the pushed config and 8 in the engine's"), Not(HasSubstr("rope_theta"))));
}

TEST(ConfigComparison, OverridesCountAsTheEnginesConfig) {
  const Json stored = With(Config("deepseek_v3"), R"("model_type": "kimi_k2")");
  const Json aliased = With(stored, R"("model_type": "deepseek_v3", "latent_norm_eps": 1e-5)");
  EXPECT_EQ(CheckSameComputation({stored.dump(), aliased.dump()}, stored.dump()), OkStatus());
  EXPECT_THAT(CheckSameComputation({stored.dump(), aliased.dump()}, With(stored, R"("latent_norm_eps": 1e-6)").dump())
                  .ToString(),
              HasSubstr("latent_norm_eps is 1e-06"));
  const Json stretched = With(aliased, R"("rope_theta": 9000)");
  EXPECT_THAT(CheckSameComputation({stored.dump(), stretched.dump()}, stored.dump()).ToString(),
              HasSubstr("rope_theta"));
}

TEST(ConfigComparison, KimiEqualsTheDeepseekV3ThatTransformersRunsItAs) {
  Json wrapper = {{"model_type", "kimi_k25"}, {"tie_word_embeddings", false}, {"text_config", Config("kimi_k2")}};
  EXPECT_EQ(Compare(Config("kimi_k2"), Config("deepseek_v3")), OkStatus());
  EXPECT_EQ(Compare(wrapper, Config("deepseek_v3")), OkStatus());
  EXPECT_THAT(Compare(wrapper, With(Config("deepseek_v3"), R"("rope_theta": 7)")).ToString(),
              HasSubstr("rope_theta is 7"));

  Json overridden = wrapper;
  overridden["text_config"]["latent_norm_eps"] = 1e-5;
  EXPECT_EQ(CheckSameComputation({wrapper.dump(), overridden.dump()}, wrapper.dump()), OkStatus());
  EXPECT_THAT(Compare(wrapper, overridden).ToString(), HasSubstr("text_config.latent_norm_eps is 1e-05"));
}

TEST(ConfigComparison, AnotherFamilyAndBadInputAreRefused) {
  const std::string served = Config("llama").dump();
  EXPECT_THAT(Compare(Config("llama"), Config("qwen3")).ToString(), HasSubstr(R"(model_type is "qwen3")"));
  for (const char* text : {"", "[]", "{}", R"({"model_type": 5})", R"({"model_type": "llama"})"}) {
    EXPECT_THAT(CheckSameComputation({served, served}, text).ToString(), HasSubstr("the pushed config")) << text;
  }
}

TEST(Layers, MayEachBeOfAnotherKindAndShareEqualBuffers) {
  ModelConfig config = Read(Config("llama"));
  config.layers[1].attention = Read(Config("deepseek_v32")).layers[0].attention;
  config.layers[2].attention = Read(Config("deepseek_v4")).layers[3].attention;
  ParameterTable table({});
  const Formats formats;
  Builder builder(config, DType::kF32, formats, table);
  const Decoder decoder(builder);

  ASSERT_EQ(builder.status(), OkStatus());
  std::vector<std::string> names;
  for (const Parameter& parameter : table.parameters()) names.push_back(parameter.name);
  EXPECT_THAT(names, ::testing::IsSupersetOf(
                         {"model.layers.0.self_attn.k_proj.weight", "model.layers.1.self_attn.kv_b_proj.weight",
                          "model.layers.2.self_attn.compressor.ape", "model.layers.3.self_attn.k_proj.weight"}));
  EXPECT_EQ(decoder.buffers().ropes.size(), 3U);        // The first and the last layer share one.
  EXPECT_EQ(decoder.buffers().row_buffers.size(), 2U);  // The two indexers select different numbers of entries.
}

}  // namespace
}  // namespace moiety
