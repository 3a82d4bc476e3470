// A push of base weights reserves the room for 12-bit weights that pack badly before it changes a live byte.
#include "runtime/sync/base_stage.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>

#include "core/files.h"
#include "kernels/cpu/device.h"
#include "runtime/models/describe.h"

namespace moiety {
namespace {

using ::testing::Each;

constexpr int kVocabulary = 16;
constexpr int kHidden = 8;
constexpr int64_t kMatrixBytes = int64_t{sizeof(float)} * kVocabulary * kHidden;
constexpr const char* kMatrices[] = {"model.embed_tokens.weight", "lm_head.weight"};

// The CPU as a nearly full GPU, on which every planned copy needs as much room as it has bytes.
class CrampedDevice final : public Device {
 public:
  int64_t room = 0;

  StatusOr<int64_t> MakeRoom(std::span<const PlannedCopy> copies, int64_t promised) override {
    for (const PlannedCopy& copy : copies) promised += copy.from.bytes();
    if (promised > room) return absl::ResourceExhaustedError("the GPU is full");
    return promised;
  }

  bool is_gpu() const override { return false; }
  std::string name() const override { return cpu_->name(); }
  void* stream() const override { return nullptr; }
  MemoryInfo Memory() const override { return cpu_->Memory(); }
  StatusOr<Buffer> Allocate(int64_t bytes, MemoryTag tag) override { return cpu_->Allocate(bytes, tag); }
  StatusOr<Buffer> AllocateHost(int64_t bytes) override { return cpu_->AllocateHost(bytes); }
  StatusOr<ForeignMemory> OpenForeign(const std::string& handle) override { return cpu_->OpenForeign(handle); }
  Status Sleep(MemoryTag tag, bool keep) override { return cpu_->Sleep(tag, keep); }
  Status Wake(MemoryTag tag) override { return cpu_->Wake(tag); }
  void Copy(View from, View to) override { cpu_->Copy(from, to); }
  void Zero(View view) override { cpu_->Zero(view); }
  Status Transfer(View from, View to) override { return cpu_->Transfer(from, to); }
  std::unique_ptr<Event> NewEvent() override { return cpu_->NewEvent(); }
  Status Synchronize() override { return cpu_->Synchronize(); }
  StatusOr<std::unique_ptr<Graph>> Capture(const std::function<void()>& work) override { return cpu_->Capture(work); }

 private:
  std::unique_ptr<Device> cpu_ = cpu::MakeDevice(1);
};

// The parameter is the staging memory on the device. With none, the copies are staged on the host.
class BaseStageTest : public ::testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override {
    const EngineOptions options{.model = absl::StrCat(::testing::TempDir(), "moiety-stage-", getpid())};
    std::filesystem::create_directories(options.model);
    const std::string config = absl::StrCat(
        R"({"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8,
        "max_position_embeddings": 64, "tie_word_embeddings": false, "hidden_size": )",
        kHidden, R"(, "vocab_size": )", kVocabulary, "}");
    ASSERT_EQ(WriteFileAtomically(options.model + "/config.json", config), OkStatus());
    StatusOr<ModelDescription> model = DescribeModel(options, /*rank=*/0, /*ranks=*/1, /*on_gpu=*/false);
    std::filesystem::remove_all(options.model);
    ASSERT_EQ(model.status(), OkStatus());
    table_ = std::move(model->table);
    ASSERT_EQ(table_->Allocate(device_), OkStatus());
  }

  // Pushes ones, with a batch for each matrix.
  Status Push() {
    BaseStage stage(*table_, device_, BaseWrite::kStaged, /*device_bytes=*/GetParam());
    const std::vector<float> ones(kMatrixBytes / sizeof(float), 1);
    for (const char* name : kMatrices) {
      const TensorSpec spec{name, DType::kF32, {kVocabulary, kHidden}};
      RETURN_IF_ERROR(stage.Declare({&spec, 1}).status());
      stage.EndBatch();
      RETURN_IF_ERROR(stage.Stage({{&spec, std::as_bytes(std::span(ones)).data()}}, {}).status());
    }
    return stage.Apply();
  }

  std::vector<float> LiveValues() const {
    std::vector<float> values;
    for (const char* name : kMatrices) {
      const Piece piece = table_->Resolve(name, DType::kF32, {kVocabulary, kHidden}).value().pieces.at(0);
      const View live = table_->Regions(piece.parameter, piece.expert).at(0).live;
      values.insert(values.end(), live.as<float>(), live.as<float>() + live.elements());
    }
    return values;
  }

  CrampedDevice device_;
  std::unique_ptr<ParameterTable> table_;
};

TEST_P(BaseStageTest, APushWhoseBatchesDoNotFitTogetherChangesNothing) {
  device_.room = 2 * kMatrixBytes - 1;
  EXPECT_EQ(Push(), absl::ResourceExhaustedError("the GPU is full"));
  EXPECT_THAT(LiveValues(), Each(0));
}

TEST_P(BaseStageTest, EachBatchAsksForItsRoomOnce) {
  device_.room = 2 * kMatrixBytes;
  EXPECT_EQ(Push(), OkStatus());
  EXPECT_THAT(LiveValues(), Each(1));
}

INSTANTIATE_TEST_SUITE_P(OnTheHostAndOnTheDevice, BaseStageTest, ::testing::Values(0, 1 << 20));

}  // namespace
}  // namespace moiety
