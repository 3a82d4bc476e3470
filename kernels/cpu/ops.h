// Declares the CPU's operations, by the file that defines them. kernels/backend.h says what each computes.
#pragma once

#include <array>

#include "kernels/backend.h"
#include "kernels/cpu/projector.h"
#include "kernels/cpu/work.h"

namespace moiety::cpu {

// The threads and scratch memory that all operations share.
struct Context {
  explicit Context(const BackendOptions& backend_options)
      : options(backend_options), threads(options.threads), projector(threads) {}

  BackendOptions options;
  Threads threads;
  Projector projector;
  std::array<Scratch, 2> scratch;  // An operation may use these as it likes.
};

// Linear and Experts take a larger call this many rows at a time, which bounds their scratch memory.
inline constexpr int64_t kMostRowsAtOnce = 1024;

// dense.cc
void Embed(Context& context, const EmbedArgs& args);
void Norm(Context& context, const NormArgs& args);
void Linear(Context& context, const LinearArgs& args);

// attention.cc
void Attention(Context& context, const AttentionBatch& batch, const AttentionArgs& args);
void LatentAttention(Context& context, const AttentionBatch& batch, const LatentAttentionArgs& args);

// attend_sparse.cc
void AppendIndexKeys(Context& context, const AttentionBatch& batch, const IndexKeysArgs& args);
void Select(Context& context, const AttentionBatch& batch, const SelectArgs& args);
void GatheredAttention(Context& context, const AttentionBatch& batch, const GatheredAttentionArgs& args);

// streams.cc
void MixStreams(Context& context, const MixStreamsArgs& args);

// compress.cc
void RotateHeads(Context& context, const AttentionBatch& batch, const RotateHeadsArgs& args);
void Compress(Context& context, const AttentionBatch& batch, const CompressArgs& args);

// recurrent.cc
void Recurrence(Context& context, const AttentionBatch& batch, const RecurrenceArgs& args);

// route.cc
void Route(Context& context, const RouteArgs& args);

// exchange.cc
void Dispatch(const Threads& threads, const DispatchArgs& args);
void Combine(const Threads& threads, const CombineArgs& args);

// experts.cc
void Experts(Context& context, const ExpertsArgs& args);

// sampling.cc
void Sample(const Threads& threads, const SampleArgs& args);
void Score(const Threads& threads, const ScoreArgs& args);
void SampleShard(const Threads& threads, const SampleArgs& args, const ShardArgs& shard);
void ScoreShard(const Threads& threads, const ScoreArgs& args, const ShardArgs& shard);

}  // namespace moiety::cpu
