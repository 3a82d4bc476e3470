// The operations that a model is written in.
#pragma once

#include <cstdint>
#include <memory>

#include "core/weight.h"
#include "kernels/attention_args.h"
#include "kernels/compress_args.h"
#include "kernels/dense_args.h"
#include "kernels/device.h"
#include "kernels/expert_args.h"
#include "kernels/lora_args.h"
#include "kernels/sampling_args.h"
#include "kernels/sparse_args.h"
#include "kernels/stream_args.h"

namespace moiety {

struct DraftArgs;  // kernels/draft_args.h

// Calls queue work on the device and never wait for it. Unless an argument says otherwise, a view has the activation
// type, vectors (norm weights, biases) have the weights' float type, any view may be strided, and any size works,
// zero rows included. Sums are kept in F32, and equal inputs give equal bits. Scratch memory grows in place to fit the
// largest call so far, so the largest step should run before the rest of memory is handed out.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual Device& device() = 0;
  // F32 on the CPU, BF16 on a GPU.
  virtual DType activation_dtype() const = 0;

  virtual void Embed(const EmbedArgs& args) = 0;
  virtual void Norm(const NormArgs& args) = 0;
  virtual void MixStreams(const MixStreamsArgs& args) = 0;
  virtual void Linear(const LinearArgs& args) = 0;
  // out [rows, n] = activation(gate, up), from gate_up [rows, 2n].
  virtual void SiluMul(View gate_up, const Activation& activation, View out) = 0;
  virtual void Attention(const AttentionBatch& batch, const AttentionArgs& args) = 0;
  virtual void LatentAttention(const AttentionBatch& batch, const LatentAttentionArgs& args) = 0;
  virtual void AppendIndexKeys(const AttentionBatch& batch, const IndexKeysArgs& args) = 0;
  virtual void Select(const AttentionBatch& batch, const SelectArgs& args) = 0;
  // Select, then LatentAttention over that selection. A GPU prepares the queries while it selects.
  virtual void SelectAndAttend(const AttentionBatch& batch, const SelectArgs& select,
                               const LatentAttentionArgs& args) = 0;
  virtual void GatheredAttention(const AttentionBatch& batch, const GatheredAttentionArgs& args) = 0;
  virtual void RotateHeads(const AttentionBatch& batch, const RotateHeadsArgs& args) = 0;
  virtual void Compress(const AttentionBatch& batch, const CompressArgs& args) = 0;
  virtual void Route(const RouteArgs& args) = 0;
  virtual void Experts(const ExpertsArgs& args) = 0;
  virtual void Sample(const SampleArgs& args) = 0;
  virtual void Score(const ScoreArgs& args) = 0;
  virtual void Draft(const DraftArgs& args) = 0;

  virtual void Pack(const PackArgs& args) = 0;
  // out[r] = from[rows[r]], or zeros where rows[r] < 0. Any type of 2 or 4 bytes.
  virtual void GatherRows(View from, const int32_t* rows, View out) = 0;
  // out[r] = the sum, in order, of from[rows[r, j]] where rows[r, j] >= 0. `rows` is dense I32 [out.rows, n].
  virtual void SumRows(View from, View rows, View out) = 0;
  // out = the sum, in order, of the from.rows / out.rows slices of `from`. Both are dense, and both F32 or neither.
  virtual void SumSlices(View from, View out) = 0;
  // out += x
  virtual void Add(View x, View out) = 0;
  // values *= factor, in F32.
  virtual void Scale(float factor, View values) = 0;
  // to[updates[i, 0]] = updates[i, 1], for dense I32 `updates` [n, 2] with distinct indices.
  virtual void ScatterInts(View updates, int32_t* to) = 0;
  // Where tokens[r] < 0 and sequences[r] >= 0: tokens[r] = last_tokens[sequences[r]]. `tokens` is I32 [rows, 1].
  virtual void ResolveTokens(View tokens, const int32_t* sequences, const int32_t* last_tokens) = 0;
  using Fill = moiety::Fill;
  virtual void FillRandom(const Fill& fill, View out) = 0;
};

struct BackendOptions {
  int threads = 1;  // CPU.
  int gpu = 0;      // CUDA ordinal.
  // A row's bits depend on nothing but that row's own inputs: not on the other rows, on their number, on the slot
  // that holds an expert or adapter, nor on how its sequence was cut into steps.
  bool deterministic = false;
  bool fp8_activations = false;  // See kLeastRowsToQuantise.

  bool QuantisesActivations(int64_t rows) const {
    return fp8_activations && (deterministic || rows >= kLeastRowsToQuantise);
  }
};

std::unique_ptr<Backend> MakeCpuBackend(const BackendOptions& options);

// The number of GPUs, at least one; or why none can be used (no CUDA in this build, no driver, no device).
StatusOr<int> CountGpus();
StatusOr<std::unique_ptr<Backend>> MakeCudaBackend(const BackendOptions& options);

}  // namespace moiety
