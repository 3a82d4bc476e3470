// One MoE layer's worth of targets, and random adapters for it.
#pragma once

#include <deque>
#include <random>
#include <string>
#include <vector>

#include "lora/layout.h"
#include "lora/match.h"

namespace moiety::toy {

inline constexpr int kHidden = 12;
inline constexpr int kWidth = 8;
inline constexpr int kExperts = 6;
inline constexpr int kVocabulary = 13;
inline constexpr const char* kExpertsPath = "model.layers.0.mlp.experts";

inline std::deque<LoraTarget> Targets(const Topology& topology, int shared_experts = 0) {
  const auto rows = [&](const std::string& module, int64_t out, int64_t in) {
    return MatrixShard{{module}, out, in, topology.ShareUnevenly(out), {0, in}};
  };
  const auto cols = [&](const std::string& module, int64_t out, int64_t in) {
    return MatrixShard{{module}, out, in, {0, out}, topology.ShareUnevenly(in)};
  };
  const auto experts = [&](ShardAxis cut, std::vector<MatrixShard> parts, const std::string& fused) {
    for (MatrixShard& part : parts) {
      if (shared_experts > 0) part.shared_modules = {"model.layers.0.mlp.shared_experts." + part.modules[0]};
      part.modules = {kExpertsPath + (".{e}." + part.modules[0])};
      if (topology.expert_parallel)
        part = {part.modules, part.out, part.in, {0, part.out}, {0, part.in}, part.shared_modules};
    }
    return LoraTarget{.base = {.axis = topology.expert_parallel ? ShardAxis::kNone : cut,
                               .parts = std::move(parts),
                               .moe_layer = 0,
                               .experts = kExperts,
                               .shared_experts = shared_experts,
                               .fused_parameters = {kExpertsPath + ("." + fused)}}};
  };
  const std::string attention = "model.layers.0.self_attn.";
  const MatrixShard router = {{"model.layers.0.mlp.gate"}, kExperts, kHidden, {0, kExperts}, {0, kHidden}};
  return {
      {.base = {ShardAxis::kOutputs, {rows(attention + "q_proj", 16, kHidden), rows(attention + "k_proj", 4, kHidden)}},
       .stage = LoraStages::kAttention},
      {.base = {ShardAxis::kInputs, {cols(attention + "o_proj", kHidden, 16)}}, .stage = LoraStages::kAttention},
      {.base = {.parts = {router}}, .replaceable = true},
      experts(ShardAxis::kOutputs, {rows("gate_proj", kWidth, kHidden), rows("up_proj", kWidth, kHidden)},
              "gate_up_proj"),
      experts(ShardAxis::kInputs, {cols("down_proj", kHidden, kWidth)}, "down_proj"),
      {.base = {ShardAxis::kOutputs, {rows("lm_head", kVocabulary, kHidden)}}, .replaceable = true}};
}

// Builds an adapter's tensors from small whole numbers, which every type holds and sums exactly.
class Tensors {
 public:
  explicit Tensors(uint32_t seed = 0, DType dtype = DType::kF32) : random_(seed), dtype_(dtype) {}

  Tensors& Add(const std::string& name, const Shape& shape) {
    HostTensor tensor = {name, dtype_, shape};
    std::vector<float> values(tensor.elements());
    for (float& value : values) value = static_cast<float>(random_() % 9) - 4;
    auto bytes = std::make_shared<std::vector<std::byte>>(tensor.bytes());
    Convert(values.data(), DType::kF32, bytes->data(), dtype_, tensor.elements());
    tensor.data = bytes->data();
    set_.tensors.push_back(std::move(tensor));
    set_.owners.push_back(std::move(bytes));
    return *this;
  }
  Tensors& Factors(const std::string& module, const Shape& a, const Shape& b) {
    return Add(module + ".lora_A.weight", a).Add(module + ".lora_B.weight", b);
  }
  Tensors& Dense(const std::string& module, int64_t out, int64_t in, int64_t rank, bool bias = false) {
    if (bias) Add(module + ".lora_B.bias", {out});
    return Factors(module, {rank, in}, {out, rank});
  }
  Tensors& Fused(int64_t gate_up_rank, int64_t down_rank) {
    const std::string path = kExpertsPath;
    Factors(path + ".base_layer", {kExperts * gate_up_rank, kHidden}, {2 * kWidth, kExperts * gate_up_rank});
    return Factors(path, {kExperts * down_rank, kWidth}, {kHidden, kExperts * down_rank});
  }
  Tensors& SharedOuter(int64_t rank) {
    const std::string path = kExpertsPath;
    for (const char* leaf : {".w1", ".w3"}) Factors(path + leaf, {1, rank, kHidden}, {kExperts, kWidth, rank});
    return Factors(path + ".w2", {kExperts, rank, kWidth}, {1, kHidden, rank});
  }
  Tensors& SharedMlp(int64_t slices, int64_t rank, bool bias) {
    const std::string path = "model.layers.0.mlp.shared_experts.";
    Dense(path + "up_proj", slices * kWidth, kHidden, rank, bias);
    return Dense(path + "down_proj", kHidden, slices * kWidth, rank, bias);
  }

  // `fields` are the config's, beside a rank and an alpha that give a scale of 2.
  std::shared_ptr<Adapter> Match(const ModelTargets& model, int rank, const std::string& fields = "") const {
    const std::string config = absl::StrCat(R"({"r": )", rank, R"(, "lora_alpha": )", 2 * rank, fields, "}");
    StatusOr<std::shared_ptr<Adapter>> adapter = MatchAdapter(config, set_, model);
    MOIETY_CHECK(adapter.ok(), adapter.status().message());
    return *std::move(adapter);
  }

 private:
  std::mt19937 random_;
  DType dtype_;
  TensorSet set_;
};

}  // namespace moiety::toy
