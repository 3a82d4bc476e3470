// Seeded properties of packed weights, over random sizes and layouts.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <absl/strings/str_replace.h>

#include <cstring>
#include <filesystem>
#include <map>
#include <random>

#include "core/files.h"
#include "core/quantise.h"
#include "kernels/noise.h"
#include "runtime/models/describe.h"
#include "runtime/weights/loader.h"

namespace moiety {
namespace {

using ::testing::AnyOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

// One matrix of a checkpoint, as floats and packed as a whole.
struct WholeMatrix {
  WholeMatrix(const Parameter& parameter, uint64_t key) {
    const WeightFormat format = parameter.format();
    const int64_t rows = parameter.total_rows();
    const int64_t in = parameter.total_inputs();
    const int block = format == WeightFormat::kFp8 ? kFp8Group : 1;
    floats.resize(rows * in);
    for (int64_t i = 0; i < rows * in; ++i) {
      const auto gain = static_cast<int>(RandomBits(key, i / in / block * in + i % in / kMxfp4Group) % 8);
      floats[i] = std::ldexp(UniformNoise(key + 1, i), gain);
    }
    codes.resize(rows * in);
    scales.resize(rows * ScaleCols(format, in));
    packed = {.values = View::Dense(codes.data(), CodeType(format), rows, CodeCols(format, in)),
              .scales = View::Dense(scales.data(), ScaleType(format), CeilDiv(rows, block), ScaleCols(format, in)),
              .scale_rows = block};
    Quantise(View::Dense(floats.data(), DType::kF32, rows, in), packed);
    const int64_t row_bytes = CeilDiv(in, GroupSize(format)) * SizeOf(ScaleType(format));
    for (int64_t row = 0; row < packed.scales.rows; ++row)
      std::copy_n(packed.scales.Rows(row, 1).as<std::byte>(), row_bytes, std::back_inserter(unpadded_scales));
  }

  std::vector<float> floats;
  std::vector<std::byte> codes;
  std::vector<float> scales;
  std::vector<std::byte> unpadded_scales;
  Weight packed;
};

constexpr const char* kQuantisations[] = {
    R"("quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]})",
    R"("quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}, "expert_dtype": "fp4")",
    R"("quantization_config": {"quant_method": "compressed-tensors", "config_groups": {
        "dense": {"weights": {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [128, 128]}},
        "experts": {"weights": {"type": "int", "num_bits": 4, "group_size": 32}}}})"};

class PackedTest : public ::testing::Test {
 protected:
  void SetUp() override { std::filesystem::create_directories(options_.model); }
  void TearDown() override { std::filesystem::remove_all(options_.model); }

  int Pick(std::vector<int> choices) { return choices[random_() % choices.size()]; }

  // Every rank's table. Layouts that cut a block badly are refused, and drawn again.
  std::vector<ModelDescription> DrawRanks() {
    const std::string config = absl::StrCat(
        R"({"model_type": "deepseek_v3", "num_hidden_layers": 2, "first_k_dense_replace": 1, "vocab_size": 64,
        "n_routed_experts": 3,
        "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "max_position_embeddings": 64, "qk_rope_head_dim": 2,
        "num_attention_heads": 24, "kv_lora_rank": 24, )",
        kQuantisations[random_() % std::size(kQuantisations)], R"(, "hidden_size": )", Pick({32, 128, 160}),
        R"(, "q_lora_rank": )", Pick({7, 128, 136}), R"(, "qk_nope_head_dim": )", Pick({3, 14}), R"(, "v_head_dim": )",
        Pick({4, 16, 32}), R"(, "intermediate_size": )", 1 + random_() % 900, R"(, "moe_intermediate_size": )",
        Pick({64, 96, 128, 256, 288}), R"(, "n_shared_experts": )", Pick({1, 2}), "}");
    MOIETY_CHECK(WriteFileAtomically(options_.model + "/config.json", config).ok());
    options_.tensor_parallel_size = Pick({1, 2, 3, 4, 6, 8});
    options_.data_parallel_size = Pick({1, 2});
    options_.enable_expert_parallel = Pick({0, 1}) != 0;
    options_.num_redundant_experts = options_.enable_expert_parallel ? Pick({0, 5}) : 0;
    options_.mix_placement = Pick({0, 1}) != 0;
    const int ranks = options_.tensor_parallel_size * options_.data_parallel_size;
    std::vector<ModelDescription> models;
    for (int rank = 0; rank < ranks; ++rank) {
      StatusOr<ModelDescription> model = DescribeModel(options_, rank, ranks, /*on_gpu=*/false);
      if (!model.ok()) {
        EXPECT_THAT(model.status().ToString(), AnyOf(HasSubstr("inside a block"), HasSubstr("is too small for")));
        return DrawRanks();
      }
      models.push_back(*std::move(model));
    }
    return models;
  }

  void Load(const ParameterTable& table, const std::vector<HostTensor>& tensors) {
    const std::vector<Cut> cuts = PlanCuts(table, tensors, /*whole=*/false).value();
    for (const Cut& cut : cuts) {
      const View live = cut.region.live;
      for (int64_t row = 0, rows = 0; row < live.rows; row += rows) {
        rows = std::min<int64_t>(live.rows - row, 1 + random_() % 200);
        ASSERT_EQ(ReadCut(cut, row, live.Rows(row, rows)), OkStatus());
      }
    }
  }

  std::mt19937 random_{11};
  EngineOptions options_{.model = absl::StrCat(::testing::TempDir(), "moiety-packed-", getpid())};
  std::unique_ptr<Backend> backend_ = MakeCpuBackend({});
};

void ExpectRegionsHold(const ParameterTable& table, int index, int expert, const Weight& whole) {
  const Weight& weight = table.parameters()[index].storage->weight;
  std::vector<float> expected(whole.in());
  std::vector<float> held(weight.in());
  for (const Region& region : table.Regions(index, expert)) {
    const int64_t first = (region.live.as<char>() - weight.values.as<char>()) / weight.values.Rows(0, 1).bytes();
    const int64_t left = region.cols.begin * weight.in() / weight.values.cols;
    for (int64_t row = 0; row < region.rows.size; ++row) {
      DequantiseRow(whole, region.rows.begin + row, expected.data());
      DequantiseRow(weight, first + row, held.data());
      ASSERT_TRUE(std::equal(held.begin(), held.end(), expected.begin() + left)) << "row " << row;
    }
  }
}

TEST_F(PackedTest, ARankHoldsItsShareWhetherItComesPackedOrAsFloats) {
  for (int round = 0; round < 30; ++round) {
    const std::vector<ModelDescription> models = DrawRanks();
    ParameterTable& table = *models[random_() % models.size()].table;
    ASSERT_EQ(table.Allocate(backend_->device()), OkStatus());
    for (int index = 0; index < std::ssize(table.parameters()); ++index) {
      const Parameter& codes = table.parameters()[index];
      if (codes.role != Role::kCodes) continue;
      const Parameter& scales = table.parameters()[codes.partner];
      const int expert = static_cast<int>(random_() % std::max(codes.experts, 1));
      SCOPED_TRACE(absl::StrCat(codes.NameOf(expert), " in round ", round));
      const WholeMatrix first(codes, random_());
      Load(table, {{codes.NameOf(expert), codes.dtype(), codes.shape, first.codes.data()},
                   {scales.NameOf(expert), scales.dtype(), scales.shape, first.unpadded_scales.data()}});
      ExpectRegionsHold(table, index, expert, first.packed);
      const WholeMatrix second(codes, random_());
      const auto* floats = reinterpret_cast<const std::byte*>(second.floats.data());
      const std::string name = absl::StrReplaceAll(codes.NameOf(expert), {{"_packed", ""}});
      Load(table, {{name, DType::kF32, {codes.total_rows(), second.packed.in()}, floats}});
      ExpectRegionsHold(table, index, expert, second.packed);
    }
  }
}

TEST_F(PackedTest, PrimaryRegionsCoverCodesAndScalesOnce) {
  for (int round = 0; round < 60; ++round) {
    std::map<std::string, std::vector<int>> covered;
    for (const ModelDescription& model : DrawRanks()) {
      for (int index = 0; index < std::ssize(model.table->parameters()); ++index) {
        const Parameter& parameter = model.table->parameters()[index];
        std::vector<int>& counts = covered[parameter.name];
        counts.resize(parameter.total_rows() * parameter.total_cols());
        for (const Region& region : model.table->Regions(index, 0)) {
          ASSERT_GT(region.live.elements(), 0) << parameter.name << " in round " << round;
          for (int64_t row = region.rows.begin; region.primary && row < region.rows.end(); ++row) {
            for (int64_t col = region.cols.begin; col < region.cols.end(); ++col)
              ++counts.at(row * parameter.total_cols() + col);
          }
        }
      }
    }
    for (const auto& [name, counts] : covered)
      ASSERT_EQ(std::ranges::count(counts, 1), std::ssize(counts)) << name << " in round " << round;
  }
}

TEST_F(PackedTest, AnIndexTableTakesOnlyIndicesInRange) {
  ParameterTable table({});
  const Storage& storage = table.AddStorage(DType::kI32, 1, 2);
  table.Add({.name = "table",
             .shape = {1, 2},
             .rows = {0, 1},
             .cols = {0, 2},
             .storage = &storage,
             .role = Role::kIndices,
             .limit = 5});
  ASSERT_EQ(table.Allocate(backend_->device()), OkStatus());
  const auto load = [&](int64_t index) {
    const int64_t row[] = {0, index};
    const TensorSet tensors{{{"table", DType::kI64, {1, 2}, reinterpret_cast<const std::byte*>(row)}}};
    return LoadCheckpoint(table, tensors, backend_->device(), 1).ToString();
  };
  EXPECT_THAT(std::vector({load(-1), load(5), load(int64_t{1} << 32)}), Each(HasSubstr("not from 0 to 4")));
  EXPECT_EQ(load(4), "OK");
  EXPECT_EQ(storage.weight.values.as<int32_t>()[1], 4);
  EXPECT_THAT(table.Resolve("table", DType::kF32, {1, 2}).status().ToString(), HasSubstr("I64 or I32"));
}

TEST(RenamesTest, RulesReplaceWholeSegmentsInOrder) {
  const Renames renames = {{"model", ""}, {"self_attn", "attn"}, {"attn.norm", "attn.kv_norm"}};
  EXPECT_EQ(ReleasedName("module.model.layers.1.self_attn.norm.base_layer.weight", renames),
            "layers.1.attn.kv_norm.weight");
  EXPECT_EQ(Renamed("my_model.hc_attn.norm", renames), "my_model.hc_attn.norm");
  EXPECT_THAT(SpellingsOf("attn.wq", renames),
              ElementsAre("attn.wq", "self_attn.wq", "model.attn.wq", "model.self_attn.wq"));
}

}  // namespace
}  // namespace moiety
