#include "tests/runtime/rank/tiny_job.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <random>

#include "core/files.h"
#include "core/json.h"
#include "tests/ranks/thread_world.h"

namespace moiety {
namespace {

constexpr int kVocabulary = 37;
constexpr int kPagesPerSequence = 4;
constexpr int kMostSequences = 8;

struct Shard {
  std::string name;
  std::string bytes;
};

constexpr StepCommand<NoRequest, std::vector<Shard>> kReadShards{"test: read shards"};

Json ConfigOf(TinyModel model) {
  Json config = {{"hidden_size", 16},          {"num_hidden_layers", 2},
                 {"num_attention_heads", 4},   {"intermediate_size", 8},
                 {"moe_intermediate_size", 4}, {"num_experts_per_tok", kTinyTopK},
                 {"vocab_size", kVocabulary},  {"max_position_embeddings", kPagesPerSequence * kPageSize}};
  if (model == TinyModel::kDeepSeekV3) {
    config.update(Json::parse(R"({"model_type": "deepseek_v3", "num_hidden_layers": 3, "first_k_dense_replace": 1,
        "num_key_value_heads": 4, "n_routed_experts": 10, "n_shared_experts": 2, "n_group": 1, "topk_group": 1,
        "kv_lora_rank": 6, "q_lora_rank": 5, "qk_nope_head_dim": 3, "qk_rope_head_dim": 2, "v_head_dim": 3,
        "num_nextn_predict_layers": 1})"));
    return config;
  }
  config.update({{"model_type", "qwen3_moe"}, {"num_key_value_heads", 2}, {"head_dim", 4}, {"num_experts", 12}});
  if (model == TinyModel::kQwen3MoeFp8) {
    config["quantization_config"] = {{"quant_method", "fp8"}, {"weight_block_size", {128, 128}}};
  }
  return config;
}

// A folder with a config.json for each model, which lasts as long as the process.
class ModelFolders {
 public:
  ModelFolders() = default;
  ModelFolders(const ModelFolders&) = delete;
  ModelFolders& operator=(const ModelFolders&) = delete;
  ~ModelFolders() {
    std::error_code ignored;
    std::filesystem::remove_all(root_, ignored);
  }

  std::string Write(TinyModel model) const {
    std::string folder = absl::StrCat(root_, "/", static_cast<int>(model));
    std::filesystem::create_directories(folder);
    EXPECT_EQ(WriteFileAtomically(folder + "/config.json", ConfigOf(model).dump()), OkStatus());
    return folder;
  }

 private:
  std::string root_ = absl::StrCat(testing::TempDir(), "moiety-tiny-models-", getpid());
};

std::vector<Shard> ReadShards(Worker& worker) {
  std::vector<Shard> shards;
  ForEachShard(worker, [&](const std::string& name, View live) {
    shards.push_back({name});
    for (int64_t row = 0; row < live.rows; ++row) {
      shards.back().bytes.append(live.Rows(row, 1).as<char>(), live.Rows(row, 1).bytes());
    }
  });
  return shards;
}

StepPlan PlanStep(int groups, const std::vector<std::vector<int32_t>>& prompts, int step) {
  StepPlan plan{std::vector<GroupPlan>(groups)};
  for (int i = 0; i < std::ssize(prompts); ++i) {
    GroupPlan& group = plan.groups[i % groups];
    const int index = i / groups;
    const int length = static_cast<int>(prompts[i].size());
    SequenceStep sequence{index, /*position=*/step == 0 ? 0 : length + step - 1, /*rows=*/step == 0 ? length : 1};
    sequence.sample = true;
    sequence.limit = kPagesPerSequence * kPageSize;
    sequence.sampling = {.temperature = 0, .logprobs_mode = LogprobsMode::kRaw};
    group.sequences.push_back(sequence);
    if (step > 0) {
      group.tokens.push_back(kLastSampled);
      continue;
    }
    group.tokens.insert(group.tokens.end(), prompts[i].begin(), prompts[i].end());
    for (int page = 0; page < kPagesPerSequence; ++page) {
      group.pages.push_back({/*pool=*/0, index, page, /*page=*/page * kMostSequences + index});
    }
  }
  return plan;
}

}  // namespace

EngineOptions TinyOptions(TinyModel model, int tp_size, int dp_size) {
  static const ModelFolders folders;
  EngineOptions options;
  options.model = folders.Write(model);
  options.dummy_weights = true;
  options.device = DeviceChoice::kCpu;
  options.dtype = DTypeChoice::kFloat32;
  options.threads = 1;
  options.tensor_parallel_size = tp_size;
  options.data_parallel_size = dp_size;
  options.max_num_seqs = kMostSequences;
  options.max_num_batched_tokens = 128;
  options.num_gpu_blocks_override = kMostSequences * kPagesPerSequence;
  options.enable_prefix_caching = false;
  return options;
}

void RunTinyJob(const EngineOptions& options, const std::function<void(Worker& worker, Leader& leader)>& lead,
                const AddHandlers& add_handlers) {
  RunOnThreads(options.tensor_parallel_size * options.data_parallel_size, [&](World& world) {
    StatusOr<Rank> rank = Rank::Load(options, world);
    ASSERT_EQ(rank.status(), OkStatus());  // All ranks have the same status, so none is left waiting.
    Worker& worker = *rank->worker;
    worker.commands().Add(kReadShards, [&worker](NoRequest) { return ReadShards(worker); });
    if (add_handlers) add_handlers(worker);
    ASSERT_EQ(worker.Start(), OkStatus());
    if (world.rank() > 0) return worker.Follow();
    const StatusOr<std::unique_ptr<Leader>> leader = Leader::Start(*rank, /*max_queued_requests=*/100);
    ASSERT_EQ(leader.status(), OkStatus());
    lead(worker, **leader);
  });
}

std::vector<std::vector<int32_t>> TinyPrompts(int count) {
  std::mt19937 random(1);
  std::vector<std::vector<int32_t>> prompts(count);
  for (int i = 0; i < count; ++i) {
    prompts[i].resize(kPageSize - 1 - 3 * (i % 5));
    for (int32_t& token : prompts[i]) token = static_cast<int32_t>(random() % kVocabulary);
  }
  return prompts;
}

std::vector<Continuation> Continue(Executor& executor, int groups, const std::vector<std::vector<int32_t>>& prompts,
                                   int steps, const std::function<void()>& between_steps) {
  std::vector<Continuation> continuations(prompts.size());
  executor.Launch(PlanStep(groups, prompts, 0));
  for (int next = 1; next <= steps; ++next) {
    if (between_steps) between_steps();
    if (next < steps) executor.Launch(PlanStep(groups, prompts, next));
    const StepResult result = executor.Collect();
    for (size_t i = 0; i < prompts.size(); ++i) {
      const GroupResult& group = result.groups.at(i % groups);
      continuations[i].tokens.push_back(group.tokens.at(i / groups));
      continuations[i].logprobs.push_back(group.logprobs.at(i / groups));
    }
  }
  return continuations;
}

LogicalWeights ReadLogicalWeights(Executor& executor) {
  LogicalWeights weights;
  const std::vector<std::vector<Shard>> ranks = executor.Call(kReadShards).value();
  for (const std::vector<Shard>& shards : ranks) {
    for (const Shard& shard : shards) {
      const std::string& first_copy = weights.emplace(shard.name, shard.bytes).first->second;
      EXPECT_TRUE(first_copy == shard.bytes) << "the copies of " << shard.name << " differ";
    }
  }
  return weights;
}

void ForEachShard(Worker& worker, const std::function<void(const std::string& name, View live)>& visit) {
  const ParameterTable& table = worker.parameters();
  for (int index = 0; index < std::ssize(table.parameters()); ++index) {
    const Parameter& parameter = table.parameters()[index];
    for (int expert = 0; expert < std::max(parameter.experts, 1); ++expert) {
      for (const Region& region : table.Regions(index, expert)) {
        visit(absl::StrCat(parameter.NameOf(expert), " at ", region.rows.begin, ",", region.cols.begin), region.live);
      }
    }
  }
}

}  // namespace moiety
