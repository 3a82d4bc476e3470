#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <numeric>

#include "lora/config.h"
#include "lora/pack.h"
#include "lora/slot_plan.h"
#include "tests/lora/toy_model.h"

namespace moiety {
namespace {

using ::testing::HasSubstr;
using Values = std::vector<float>;

constexpr int kShared = 2;
constexpr const char* kQuery = "model.layers.0.self_attn.q_proj";

std::string DownOf(int expert) { return absl::StrCat(toy::kExpertsPath, ".", expert, ".down_proj"); }
std::string Message(const Status& status) { return std::string(status.message()); }

float At(const Matrix& matrix, int64_t row, int64_t col) {
  const int64_t index = matrix.offset + row * matrix.row_stride + col * matrix.col_stride;
  float value = 0;
  Convert(matrix.tensor->data + index * SizeOf(matrix.tensor->dtype), matrix.tensor->dtype, &value, DType::kF32, 1);
  return value;
}

Values Apply(const Pair& pair, int64_t out, const Values& x) {
  Values y(out);
  for (int64_t row = 0; pair && row < out; ++row) {
    for (int i = 0; i < pair.rank(); ++i) {
      for (int64_t col = 0; col < pair.a.cols; ++col) y[row] += At(pair.b, row, i) * At(pair.a, i, col) * x[col];
    }
    y[row] = pair.scale * (y[row] + (pair.bias ? At(pair.bias, 0, row) : 0));
  }
  return y;
}

// A tensor-parallel group that has packed one target, and applies it as kernels/lora_args.h says.
class Group {
 public:
  Group(int ranks, bool sharded, int target, const Adapter& adapter) {
    std::vector<int32_t> experts(toy::kExperts + kShared);
    std::iota(experts.begin(), experts.end(), 0);
    for (int rank = 0; rank < ranks; ++rank) {
      const Sharding sharding = {{rank, ranks}, sharded, DType::kF32, static_cast<int>(experts.size())};
      const LoraTarget& mine = targets_.emplace_back(toy::Targets(sharding.topology, kShared)[target]);
      reduces_ = sharding.Reduces(mine);
      const int64_t bytes = TargetLayout(mine, adapter.targets[target], sharding).bytes();
      Values& memory = memory_.emplace_back(bytes / sizeof(float) + 1, NAN);
      std::vector<Block> blocks;
      const TargetLayout layout(mine, adapter.targets[target], sharding, reinterpret_cast<uintptr_t>(memory.data()));
      records_.push_back(layout.LayOut(experts, blocks));
      for (const Batch& batch : MakeBatches(blocks, 700)) Pack(batch, reinterpret_cast<std::byte*>(batch.address()));
      EXPECT_TRUE(std::isnan(memory.back()));
    }
  }

  Values Apply(int expert, size_t index, const Values& x) const {
    const size_t at = expert * targets_[0].base.parts.size() + index;
    std::vector<Values> shrunk(targets_.size(), Values(records_[0][at].rank));
    for (size_t rank = 0; rank < targets_.size(); ++rank) {
      const LoraFactors& record = records_[rank][at];
      const Range cols = targets_[rank].base.parts[index].cols;
      for (int i = 0; i < record.a_rows; ++i) {
        const float* a = static_cast<const float*>(record.a) + i * cols.size;
        const float dot = std::inner_product(a, a + cols.size, x.begin() + cols.begin, 0.0F);
        shrunk[reduces_ ? 0 : rank][record.a_begin + i] += record.scale * dot;
      }
    }
    Values y(targets_[0].base.parts[index].out);
    for (size_t rank = 0; rank < (targets_[0].base.axis == ShardAxis::kNone ? 1 : targets_.size()); ++rank) {
      const LoraFactors& record = records_[rank][at];
      for (int j = 0; j < record.b_rows; ++j) {
        const float* b = static_cast<const float*>(record.b) + j * record.rank;
        y[targets_[rank].base.parts[index].rows.begin + record.b_begin + j] += std::inner_product(
            b, b + record.rank, shrunk[reduces_ ? 0 : rank].begin(), record.bias != nullptr ? record.bias[j] : 0.0F);
      }
    }
    return y;
  }

 private:
  bool reduces_ = false;
  std::deque<LoraTarget> targets_;
  std::deque<Values> memory_;
  std::vector<std::vector<LoraFactors>> records_;
};

void ExpectSharedMlp(const Group& group, const LoraTarget& target, size_t index, const Pair& pair, const Values& x) {
  const bool down = target.base.parts.size() == 1;
  Values found(down ? toy::kHidden : 0);
  for (int slice = 0; slice < kShared; ++slice) {
    const Values y = group.Apply(toy::kExperts + slice, index, {x.begin() + (down ? slice * toy::kWidth : 0), x.end()});
    if (down) std::ranges::transform(found, y, found.begin(), std::plus());
    if (!down) found.insert(found.end(), y.begin(), y.end());
  }
  EXPECT_EQ(found, Apply(pair, std::ssize(found), x));
}

TEST(Layout, EveryCutAddsUpToTheWholeAdapter) {
  const std::deque<LoraTarget> whole = toy::Targets({}, kShared);
  const ModelTargets model(whole, false);
  for (uint32_t seed = 0; seed < 120; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const int rank = 1 + static_cast<int>(random() % 19);
    const bool bias = random() % 2 == 0;
    toy::Tensors tensors(seed, random() % 2 == 0 ? DType::kF32 : DType::kBF16);
    tensors.Dense("model.layers.0.self_attn.k_proj", 4, toy::kHidden, rank, bias)
        .Dense("model.layers.0.self_attn.o_proj", toy::kHidden, 16, rank, bias)
        .Dense("model.layers.0.mlp.gate", toy::kExperts, toy::kHidden, rank, bias)
        .Dense("lm_head", toy::kVocabulary, toy::kHidden, rank, bias)
        .SharedMlp(kShared, rank, bias);
    if (seed % 3 == 0) tensors.Fused(rank, rank);
    if (seed % 3 == 1) tensors.SharedOuter(rank);
    std::string fields = bias ? R"(, "lora_bias": true)" : "";
    if (seed % 3 == 2) {
      tensors.Dense(DownOf(4), toy::kHidden, toy::kWidth, rank, bias);
      fields += R"(, "target_modules": ["k_proj", "o_proj", "gate", "lm_head", "shared_experts.up_proj",
                                        "shared_experts.down_proj", "4.down_proj"])";
    }
    const auto adapter = tensors.Match(model, rank, fields);
    Values x(16);
    for (float& value : x) value = static_cast<float>(random() % 5) - 2;

    for (int target = 0; target < model.size(); ++target) {
      const Group group(1 + static_cast<int>(random() % 5), random() % 2 == 0, target, *adapter);
      for (size_t i = 0; i < model[target].base.parts.size(); ++i) {
        const PartFactors& factors = adapter->targets[target].parts[i];
        for (int expert = 0; expert < std::max(model[target].base.experts, 1); ++expert) {
          const Pair pair = factors.pairs.empty() ? Pair{} : factors.pairs[expert];
          ASSERT_EQ(group.Apply(expert, i, x), Apply(pair, model[target].base.parts[i].out, x)) << "target " << target;
        }
        if (model[target].base.routed()) ExpectSharedMlp(group, model[target], i, factors.shared, x);
      }
    }
  }
}

TEST(Layout, LargeMatricesAreSplitAndPackedWhole) {
  constexpr int64_t kRows = 70001;
  const std::deque<LoraTarget> targets = {
      {.base = {ShardAxis::kEmbedding, {{{"embed"}, 4, kRows, {0, 4}, {0, kRows}}}}}};
  const auto adapter = toy::Tensors().Dense("embed", 4, kRows, 3).Match(ModelTargets(targets, false), 3);
  const Sharding sharding;
  std::vector<uint16_t> memory(TargetLayout(targets[0], adapter->targets[0], sharding).bytes() / 2, 1);
  std::vector<Block> blocks;
  TargetLayout(targets[0], adapter->targets[0], sharding, reinterpret_cast<uintptr_t>(memory.data()))
      .LayOut({}, blocks);
  for (const Batch& batch : MakeBatches(blocks, kBlockBytes)) {
    ASSERT_LE(batch.bytes(), kBlockBytes);
    Pack(batch, reinterpret_cast<std::byte*>(batch.address()));
  }
  const Matrix a = adapter->targets[0].parts[0].pairs[0].a;
  for (int64_t i = 0; i < kRows * 8; ++i) ASSERT_EQ(Bf16ToFloat(memory[i]), i % 8 < 3 ? At(a, i % 8, i / 8) : 0) << i;
}

TEST(Finite, TheSharesTogetherFindEveryValue) {
  Values values(3'000'000);
  Adapter adapter;
  adapter.source.tensors = {{"x", DType::kF32, {std::ssize(values)}, reinterpret_cast<std::byte*>(values.data())}};
  for (const size_t at : {size_t{0}, size_t{1} << 20, values.size() - 1}) {
    values[at] = NAN;
    int found = 0;
    for (int share = 0; share < 4; ++share) found += CheckFinite(adapter, share, 4, 2).ok() ? 0 : 1;
    EXPECT_EQ(found, 1);
    values[at] = 0;
  }
}

TEST(Config, TheFirstPatternInTheTextWins) {
  for (const int padding : {0, 100}) {
    std::string others;
    for (int i = 0; i < padding; ++i) absl::StrAppend(&others, R"("unused.)", i, R"(": 1, )");
    const StatusOr<AdapterConfig> config = ParseAdapterConfig(
        absl::StrCat(R"({"r": 8, "lora_alpha": 8, "alpha_pattern": {"k_proj": 32}, "rank_pattern": {)", others,
                     R"("v_proj": 2, "1\\..*": 4, "0.k_proj": 16, "k_proj": 1}})"));
    ASSERT_TRUE(config.ok()) << config.status();
    EXPECT_EQ(config->ScalingOf("layers.1.v_proj").rank, 2);
    EXPECT_EQ(config->ScalingOf("layers.1.k_proj").scale, 8);
    EXPECT_EQ(config->ScalingOf("layers.0.k_proj").scale, 2);
    EXPECT_EQ(config->ScalingOf("layers.10.k_proj").rank, 1);
    EXPECT_EQ(config->ScalingOf("layers.2.qk_proj").rank, 8);
  }
}

TEST(Config, VersionsGiveTheOrientation) {
  const auto reversed = [](const std::string& version, bool transposed = false) {
    const std::string config = R"({"r": 1, "lora_alpha": 1, "peft_version": ")" + version + "\"}";
    return ParseAdapterConfig(config)->Reverses(transposed);
  };
  EXPECT_EQ(reversed("0.18.0rc0"), true);
  EXPECT_EQ(reversed("0.19.0"), true);
  EXPECT_EQ(reversed("0.19.1"), false);
  EXPECT_EQ(reversed("0.20.1.dev0@abc"), false);
  EXPECT_EQ(reversed("unknown"), std::nullopt);
  EXPECT_EQ(reversed("0.18.1", true), false);
  EXPECT_EQ(reversed("0.19.0", true), true);
  EXPECT_EQ(reversed("0.19.1", true), false);
}

TEST(Match, AFusedPairIsCutIntoGateAndUpWithItsBias) {
  constexpr int kGateUp = 3;
  constexpr int kExpert = 4;
  for (const bool interleaved : {false, true}) {
    std::deque<LoraTarget> targets = toy::Targets({}, kShared);
    targets[kGateUp].base.interleaved = interleaved;
    const std::string module = absl::StrCat(toy::kExpertsPath, ".", kExpert, ".gate_up_proj");
    const auto adapter =
        toy::Tensors()
            .Dense(module, 2 * toy::kWidth, toy::kHidden, 3, true)
            .Match(ModelTargets(targets, false), 3, R"(, "lora_bias": true, "target_modules": ["4.gate_up_proj"])");
    const std::vector<HostTensor>& tensors = adapter->source.tensors;  // The bias, A and B.
    Values x(toy::kHidden);
    std::iota(x.begin(), x.end(), -5);
    const Values whole =
        Apply({Matrix::Of(tensors[1]), Matrix::Of(tensors[2]), Matrix::Of(tensors[0]), 2}, 2 * toy::kWidth, x);
    for (const bool sharded : {false, true}) {
      const Group group(3, sharded, kGateUp, *adapter);
      for (int part = 0; part < 2; ++part) {
        Values expected(toy::kWidth);
        for (int i = 0; i < toy::kWidth; ++i) expected[i] = whole[interleaved ? 2 * i + part : part * toy::kWidth + i];
        EXPECT_EQ(group.Apply(kExpert, part, x), expected) << interleaved << sharded << part;
      }
    }
  }
}

TEST(Match, OddNamesAndShapesAreRefusedOrUsedButNeverCrash) {
  const std::deque<LoraTarget> targets = toy::Targets({}, kShared);
  const ModelTargets model(targets, false);
  const std::vector<std::string> modules = {"",
                                            ".",
                                            "lm_head",
                                            kQuery,
                                            toy::kExpertsPath,
                                            DownOf(-1),
                                            DownOf(5),
                                            toy::kExpertsPath + std::string(".{e}.w1"),
                                            toy::kExpertsPath + std::string(".w1")};
  const std::vector<int64_t> sizes = {0, 1, toy::kExperts, toy::kWidth, toy::kHidden};
  std::mt19937 random(1);
  for (int round = 0; round < 3000; ++round) {
    const std::string& module = modules[random() % modules.size()];
    TensorSet set;
    for (const char* leaf : {".lora_A.weight", ".lora_B.weight", ".lora_B.bias", ".weight"}) {
      Shape shape(random() % 4);
      for (int64_t& size : shape) size = sizes[random() % sizes.size()];
      if (random() % 8 < (set.tensors.size() < 2 ? 7U : 1U)) set.tensors.push_back({module + leaf, DType::kF32, shape});
    }
    const size_t count = set.tensors.size();
    std::vector<TensorUse> uses;
    const Status status = MatchAdapter(R"({"r": 1, "lora_alpha": 1})", std::move(set), model, &uses).status();
    EXPECT_TRUE(status.ok() ? uses.size() == count : absl::IsInvalidArgument(status)) << status;
  }
}

class Slots : public ::testing::Test {
 protected:
  StatusOr<SlotPlan> Plan(const SlotFlags& flags, const std::vector<const Adapter*>& named = {},
                          int64_t spare = 1 << 30) {
    return PlanSlots(flags, named, model_, sharding_,
                     [spare](int64_t bytes, bool comfortably) { return bytes <= (comfortably ? spare / 2 : spare); });
  }
  std::string Refusal(const SlotPlan& plan, const Adapter& adapter) {
    return Message(CheckRoom(plan, adapter, model_, sharding_));
  }
  std::shared_ptr<Adapter> Query(int rank) {
    return toy::Tensors().Dense(kQuery, 16, toy::kHidden, rank).Match(model_, rank);
  }

  Sharding sharding_ = {{1, 4}, true, DType::kBF16, toy::kExperts};
  std::deque<LoraTarget> targets_ = toy::Targets(sharding_.topology);
  ModelTargets model_ = {targets_, false};
};

TEST_F(Slots, NothingIsBoundUnlessAnAdapterCanCome) {
  for (const SlotFlags& flags : {SlotFlags{.max_lora_rank = 8}, SlotFlags{.max_loras = 0, .serving = true}}) {
    const SlotPlan plan = *Plan(flags);
    EXPECT_EQ(plan.bytes(), 0);
    EXPECT_TRUE(std::ranges::none_of(plan.rooms, &TargetRoom::bound));
    EXPECT_THAT(Refusal(plan, *Query(1)), HasSubstr("--max-loras"));
  }
}

TEST_F(Slots, AServerTakesEveryRankUpToItsLimitOnEveryWeight) {
  const SlotPlan plan = *Plan({.serving = true});
  EXPECT_EQ(plan.slots, 2);
  for (int rank = 1; rank <= 32; ++rank) {
    toy::Tensors tensors;
    for (const LoraTarget& target : targets_) {
      for (const MatrixShard& part : target.base.parts) {
        if (!target.base.routed()) tensors.Dense(part.modules[0], part.out, part.in, rank, true);
      }
    }
    tensors.Fused(2 * rank, rank);
    const std::string fields = absl::StrCat(R"(, "lora_bias": true, "rank_pattern": {"gate_up_proj": )", 2 * rank, "}");
    EXPECT_EQ(Refusal(plan, *tensors.Match(model_, rank, fields)), "") << rank;
  }
  EXPECT_THAT(Refusal(plan, *Query(33)), HasSubstr("--max-lora-rank 33"));
}

TEST_F(Slots, OnlyWhatTheFlagsLeaveOpenShrinksToFit) {
  const int64_t full = Plan({.serving = true})->bytes();
  EXPECT_THAT(Plan({.serving = true}, {}, 2 * full - 1)->summary, HasSubstr("rank 16, on every linear weight, which"));
  EXPECT_EQ(Plan({.max_lora_rank = 32, .serving = true}, {}, 2 * full - 1)->slots, 1);
  EXPECT_EQ(Plan({.serving = true}, {}, 10)->slots, 0);
  EXPECT_TRUE(absl::IsResourceExhausted(Plan({.max_loras = 3, .serving = true}, {}, 10).status()));
}

TEST_F(Slots, NamedAdaptersSetTheSize) {
  const auto query = Query(3);
  const auto outer = toy::Tensors().SharedOuter(8).Match(model_, 8);
  const SlotPlan plan = *Plan({}, {query.get(), outer.get()});
  EXPECT_EQ(plan.slots, 2);
  EXPECT_EQ(plan.slot_bytes, PackedBytes(*outer, model_, sharding_));
  EXPECT_EQ(StagesOf(*query, model_), LoraStages::kAttention);
  EXPECT_EQ(StagesOf(*outer, model_), LoraStages::kAll);
  EXPECT_FALSE(plan.rooms.back().bound());
  EXPECT_THAT(Refusal(plan, *Query(4)), HasSubstr("--max-lora-rank 4"));
  EXPECT_THAT(Refusal(plan, *toy::Tensors().Fused(8, 8).Match(model_, 8)), HasSubstr("higher --max-lora-rank"));
}

TEST_F(Slots, AWholeHeadHasRoomWhenItIsAskedFor) {
  const auto head = toy::Tensors()
                        .Add("lm_head.weight", {toy::kVocabulary, toy::kHidden})
                        .Match(model_, 1, R"(, "modules_to_save": ["lm_head"])");
  EXPECT_THAT(Refusal(*Plan({.target_modules = {"qkv_proj"}, .serving = true}), *head), HasSubstr("lm_head.weight in"));
  EXPECT_EQ(Refusal(*Plan({.max_lora_rank = 1, .target_modules = {"q_proj,lm_head.weight"}, .serving = true}), *head),
            "");
}

}  // namespace
}  // namespace moiety
