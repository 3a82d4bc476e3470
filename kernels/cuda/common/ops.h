// Declares the CUDA operations other than the matrix products (gemm/) and attention (attention/). kernels/backend.h
// says what each computes.
#pragma once

#include "kernels/cuda/context.h"
#include "kernels/dense_args.h"
#include "kernels/draft_args.h"
#include "kernels/expert_args.h"
#include "kernels/sampling_args.h"

namespace moiety {
struct AttentionBatch;
struct CombineArgs;
struct CompressArgs;
struct DispatchArgs;
struct MixStreamsArgs;
struct RotateHeadsArgs;
struct ShardArgs;
}  // namespace moiety

namespace moiety::cuda::MOIETY_TIER {

void Embed(Context& context, const EmbedArgs& args);
void Norm(Context& context, const NormArgs& args);
void MixStreams(Context& context, const MixStreamsArgs& args);
void RotateHeads(Context& context, const AttentionBatch& batch, const RotateHeadsArgs& args);
void Compress(Context& context, const AttentionBatch& batch, const CompressArgs& args);
void Sample(Context& context, const SampleArgs& args);
void Score(Context& context, const ScoreArgs& args);
void SampleShard(Context& context, const SampleArgs& args, const ShardArgs& shard);
void ScoreShard(Context& context, const ScoreArgs& args, const ShardArgs& shard);
void Draft(Context& context, const DraftArgs& args);

void SiluMul(Context& context, View gate_up, const Activation& activation, View out);
void Add(Context& context, View x, View out);
void Gate(Context& context, View logits, View values);
void Scale(Context& context, float factor, View values);
void SumSlices(Context& context, View from, View out);
void FillRandom(Context& context, const Fill& fill, View out);

void Dispatch(Context& context, const DispatchArgs& args);
void Combine(Context& context, const CombineArgs& args);
void GatherRows(Context& context, View from, const int32_t* rows, View out);
void ScatterInts(Context& context, View updates, int32_t* to);
void ResolveTokens(Context& context, View tokens, const int32_t* sequences, const int32_t* last_tokens);

}  // namespace moiety::cuda::MOIETY_TIER
