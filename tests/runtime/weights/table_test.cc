// Seeded properties of the parameter table, over random models and layouts.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <map>
#include <random>

#include "core/files.h"
#include "runtime/models/describe.h"

namespace moiety {
namespace {

using ::testing::Each;
using ::testing::HasSubstr;

class TableTest : public ::testing::Test {
 protected:
  void SetUp() override { std::filesystem::create_directories(options_.model); }
  void TearDown() override { std::filesystem::remove_all(options_.model); }

  int Pick(std::vector<int> choices) { return choices[random_() % choices.size()]; }

  // Returns the number of ranks.
  int DrawModelAndLayout() {
    const char* const families[] = {"deepseek_v3", "granitemoe", "llama", "mixtral", "olmoe", "qwen3", "qwen3_moe"};
    const std::string family = families[random_() % std::size(families)];
    const bool latent = family == "deepseek_v3";
    WriteConfig(family, absl::StrCat(R"("num_key_value_heads": )", latent ? 4 : Pick({1, 2, 4}), R"(, "vocab_size": )",
                                     Pick({16, 37, 50}), R"(, "num_local_experts": )", Pick({3, 4, 7}),
                                     R"(, "n_shared_experts": )", Pick({1, 2, 3}), R"(, "tie_word_embeddings": )",
                                     Pick({0, 1}) != 0 ? "true" : "false", R"(, "attention_bias": )",
                                     family != "mixtral" && Pick({0, 1}) != 0 ? "true" : "false"));
    options_.tensor_parallel_size = Pick({1, 2, 4});
    options_.data_parallel_size = Pick({1, 2, 3});
    options_.enable_expert_parallel = family != "llama" && family != "qwen3" && Pick({0, 1}) != 0;
    options_.num_redundant_experts = options_.enable_expert_parallel ? Pick({0, 1, 9}) : 0;
    options_.mix_placement = latent && Pick({0, 1}) != 0;
    return options_.tensor_parallel_size * options_.data_parallel_size;
  }

  void WriteConfig(const std::string& family, const std::string& more) {
    const std::string config =
        absl::StrCat(R"({"model_type": ")", family, R"(", "hidden_size": 10, "num_hidden_layers": 2,
        "num_attention_heads": 4, "head_dim": 2, "intermediate_size": 8, "moe_intermediate_size": 4,
        "num_experts_per_tok": 2, "max_position_embeddings": 64, "kv_lora_rank": 6, "q_lora_rank": 5,
        "qk_nope_head_dim": 3, "qk_rope_head_dim": 2, "v_head_dim": 3, "n_group": 1, "topk_group": 1,
        "first_k_dense_replace": 1, )",
                     more, "}");
    ASSERT_TRUE(WriteFileAtomically(options_.model + "/config.json", config).ok());
  }

  ModelDescription Describe(int rank, int ranks) {
    StatusOr<ModelDescription> model = DescribeModel(options_, rank, ranks, /*on_gpu=*/false);
    MOIETY_CHECK(model.ok(), model.status().ToString());
    return *std::move(model);
  }

  std::mt19937 random_{7};
  EngineOptions options_{.model = absl::StrCat(::testing::TempDir(), "moiety-table-", getpid())};
};

TEST_F(TableTest, PrimaryRegionsCoverEveryMatrixOnce) {
  for (int round = 0; round < 200; ++round) {
    const int ranks = DrawModelAndLayout();
    std::map<std::string, std::vector<int>> covered;
    for (int rank = 0; rank < ranks; ++rank) {
      const ModelDescription model = Describe(rank, ranks);
      for (int index = 0; index < std::ssize(model.table->parameters()); ++index) {
        const Parameter& parameter = model.table->parameters()[index];
        for (int expert = 0; expert < std::max(parameter.experts, 1); ++expert) {
          std::vector<int>& counts = covered[parameter.NameOf(expert)];
          counts.resize(parameter.total_rows() * parameter.total_cols());
          for (const Region& region : model.table->Regions(index, expert)) {
            for (int64_t i = 0; i < region.rows.size * region.cols.size; ++i) {
              const int64_t row = region.rows.begin + i / region.cols.size;
              counts.at(row * parameter.total_cols() + region.cols.begin + i % region.cols.size) +=
                  region.primary ? 1 : 0;
            }
          }
        }
      }
    }
    for (const auto& [name, counts] : covered) ASSERT_THAT(counts, Each(1)) << name << " in round " << round;
  }
}

TEST_F(TableTest, RegionsFillARanksStorageExactly) {
  for (int round = 0; round < 200; ++round) {
    const int ranks = DrawModelAndLayout();
    const ModelDescription model = Describe(static_cast<int>(random_() % ranks), ranks);
    std::map<const Storage*, int64_t> filled;
    for (int index = 0; index < std::ssize(model.table->parameters()); ++index) {
      const Parameter& parameter = model.table->parameters()[index];
      for (int expert = 0; expert < std::max(parameter.experts, 1); ++expert) {
        for (const Region& region : model.table->Regions(index, expert))
          filled[parameter.storage] += region.live.elements();
      }
    }
    for (const Storage& storage : model.table->storages())
      ASSERT_EQ(filled[&storage], storage.weight.values.elements()) << "round " << round;
  }
}

TEST_F(TableTest, AnExpertIsTheSameUnderEverySpelling) {
  WriteConfig("mixtral", R"("num_key_value_heads": 2, "vocab_size": 16, "num_local_experts": 3)");
  const ModelDescription model = Describe(0, 1);
  const auto resolve = [&](const std::string& name, const Shape& shape) {
    return model.table->Resolve(name, DType::kBF16, shape);
  };
  const Resolution fused = resolve("model.layers.1.mlp.experts.gate_up_proj", {3, 16, 10}).value();
  const Resolution up =
      resolve("module.model.layers.1._fsdp_wrapped_module.block_sparse_moe.experts.2.w3.base_layer.weight", {8, 10})
          .value();
  EXPECT_EQ(fused.pieces.at(5).parameter, up.pieces.at(0).parameter);
  EXPECT_EQ(fused.pieces.at(5).expert, 2);
  EXPECT_EQ(fused.pieces.at(5).offset, 5 * 8 * 10);

  Coverage coverage(*model.table);
  ASSERT_TRUE(coverage.Add("fused", fused).ok());
  EXPECT_THAT(coverage.Add("up", up).ToString(), HasSubstr("experts.2.w3.weight was given already"));
  EXPECT_THAT(resolve("model.layers.1.mlp.experts.3.w3.weight", {8, 10}).status().ToString(),
              HasSubstr("has 3 experts"));
  EXPECT_THAT(resolve("model.layers.1.mlp.experts.{e}.w3.weight", {8, 10}).status().ToString(),
              HasSubstr("unknown tensor"));
}

}  // namespace
}  // namespace moiety
