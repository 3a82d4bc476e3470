// The CPU's Backend. It has the small element-wise operations itself, and passes the others on to ops.h.
//
// It is always deterministic: the order of a sum never depends on the batch or on the number of threads.
#include <algorithm>
#include <cmath>

#include "core/quantise.h"
#include "kernels/cpu/device.h"
#include "kernels/cpu/ops.h"
#include "kernels/cpu/simd.h"
#include "kernels/draft_args.h"
#include "kernels/noise.h"

namespace moiety {
namespace cpu {
namespace {

class CpuBackend : public Backend {
 public:
  explicit CpuBackend(const BackendOptions& options) : device_(MakeDevice(options.threads)), context_(options) {}

  Device& device() override { return *device_; }
  DType activation_dtype() const override { return DType::kF32; }

  void Embed(const EmbedArgs& args) override { cpu::Embed(context_, args); }
  void Norm(const NormArgs& args) override { cpu::Norm(context_, args); }
  void Linear(const LinearArgs& args) override { cpu::Linear(context_, args); }
  // Each row reads its own pages here, which keeps its bits independent of the others.
  void FindSharedPrefixes(const AttentionBatch& /*batch*/) override {}
  void Attention(const AttentionBatch& batch, const AttentionArgs& args) override {
    cpu::Attention(context_, batch, args);
  }
  void LatentAttention(const AttentionBatch& batch, const LatentAttentionArgs& args) override {
    cpu::LatentAttention(context_, batch, args);
  }
  void AppendIndexKeys(const AttentionBatch& batch, const IndexKeysArgs& args) override {
    cpu::AppendIndexKeys(context_, batch, args);
  }
  void Select(const AttentionBatch& batch, const SelectArgs& args) override { cpu::Select(context_, batch, args); }
  void SelectAndAttend(const AttentionBatch& batch, const SelectArgs& select,
                       const LatentAttentionArgs& args) override {
    Select(batch, select);
    LatentAttention(batch, args);
  }
  void GatheredAttention(const AttentionBatch& batch, const GatheredAttentionArgs& args) override {
    cpu::GatheredAttention(context_, batch, args);
  }
  void MixStreams(const MixStreamsArgs& args) override { cpu::MixStreams(context_, args); }
  void RotateHeads(const AttentionBatch& batch, const RotateHeadsArgs& args) override {
    cpu::RotateHeads(context_, batch, args);
  }
  void Compress(const AttentionBatch& batch, const CompressArgs& args) override {
    cpu::Compress(context_, batch, args);
  }
  void Recurrence(const AttentionBatch& batch, const RecurrenceArgs& args) override {
    cpu::Recurrence(context_, batch, args);
  }
  void Route(const RouteArgs& args) override { cpu::Route(context_, args); }
  void Experts(const ExpertsArgs& args) override { cpu::Experts(context_, args); }
  void Sample(const SampleArgs& args) override { cpu::Sample(context_.threads, args); }
  void Score(const ScoreArgs& args) override { cpu::Score(context_.threads, args); }
  void SampleShard(const SampleArgs& args, const ShardArgs& shard) override {
    cpu::SampleShard(context_.threads, args, shard);
  }
  void ScoreShard(const ScoreArgs& args, const ShardArgs& shard) override {
    cpu::ScoreShard(context_.threads, args, shard);
  }
  void Dispatch(const DispatchArgs& args) override { cpu::Dispatch(context_.threads, args); }
  void Combine(const CombineArgs& args) override { cpu::Combine(context_.threads, args); }

  void SiluMul(View gate_up, const Activation& activation, View out) override {
    context_.threads.ForRows(out, [&](int64_t r) {
      Activate(activation, RowOf(gate_up, r), RowOf(gate_up, r) + gate_up.cols - out.cols, out.cols, RowOf(out, r));
    });
  }

  void GatherRows(View from, const int32_t* rows, View out) override {
    context_.threads.ForRows(out, [&](int64_t r) {
      if (rows[r] < 0) return FillZeros(out.Rows(r, 1));
      device_->Copy(from.Rows(rows[r], 1), out.Rows(r, 1));
    });
  }

  void SumSlices(View from, View out) override {
    context_.threads.ForRows(out, [&](int64_t r) {
      device_->Copy(from.Rows(r, 1), out.Rows(r, 1));
      for (int64_t row = r + out.rows; row < from.rows; row += out.rows)
        AddScaled(RowOf(from, row), 1, out.cols, RowOf(out, r));
    });
  }

  void Add(View x, View out) override {
    context_.threads.ForRows(out, [&](int64_t r) { AddScaled(RowOf(x, r), 1, out.cols, RowOf(out, r)); });
  }

  void Gate(View logits, View values) override {
    context_.threads.ForRows(values,
                             [&](int64_t r) { ScaleRow(Sigmoid(*RowOf(logits, r)), values.cols, RowOf(values, r)); });
  }

  void Scale(float factor, View values) override {
    context_.threads.ForRows(values, [&](int64_t r) { ScaleRow(factor, values.cols, RowOf(values, r)); });
  }

  void ScatterInts(View updates, int32_t* to) override {
    for (int64_t i = 0; i < updates.rows; ++i) to[RowOf<int32_t>(updates, i)[0]] = RowOf<int32_t>(updates, i)[1];
  }

  void Draft(const DraftArgs& args) override {
    for (int i = 0; i < args.count; ++i) DraftOne(args, i);
  }

  void ResolveTokens(View tokens, const int32_t* sequences, const int32_t* last_tokens) override {
    for (int64_t r = 0; r < tokens.rows; ++r) {
      int32_t& token = *RowOf<int32_t>(tokens, r);
      if (token < 0 && sequences[r] >= 0) token = last_tokens[sequences[r]];
    }
  }

  void FillRandom(const Fill& fill, View out) override {
    context_.threads.ForRows(out, [&](int64_t r) {
      for (int64_t c = 0; c < out.cols; ++c) {
        const float value = fill.mean + fill.spread * UniformNoise(fill.key, fill.first + r * fill.row_step + c);
        if (out.dtype == DType::kBF16) {
          RowOf<uint16_t>(out, r)[c] = FloatToBf16(value);
        } else if (out.dtype == DType::kF32) {
          RowOf(out, r)[c] = value;
        } else if (out.dtype == DType::kI32) {
          RowOf<int32_t>(out, r)[c] = static_cast<int32_t>(std::floor(value));
        } else {
          RowOf<uint8_t>(out, r)[c] = out.dtype == DType::kF8E4M3 ? FloatToE4m3(value) : static_cast<uint8_t>(value);
        }
      }
    });
  }

 private:
  std::unique_ptr<Device> device_;
  Context context_;
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Backend> MakeCpuBackend(const BackendOptions& options) {
  return std::make_unique<cpu::CpuBackend>(options);
}

}  // namespace moiety
