// Turns one token's logits [experts] into its top-k experts, their weights and their expert slots. RouterRule, in
// kernels/expert_args.h, has the steps. One warp does it all, so the latency of its instructions sets the time.
#pragma once

#include "kernels/cuda/common/cache_hints.cuh"
#include "kernels/cuda/common/gemm/route.h"
#include "kernels/cuda/common/gemm/skinny.cuh"
#include "kernels/replica_choice.h"

namespace moiety::cuda::MOIETY_TIER {

// Choice values are compared as unsigned keys that sort as the floats do. These three keys lie below that of every
// number: for an expert that is already taken, one in a closed expert group, and one whose value is NaN.
inline constexpr uint32_t kTakenKey = 0;
inline constexpr uint32_t kClosedKey = 1;
inline constexpr uint32_t kNanKey = 2;

__device__ inline uint32_t KeyOf(float value) {
  const int32_t bits = __float_as_int(value + 0.0F);
  return isnan(value) ? kNanKey : bits ^ (bits >> 31 | 0x80000000U);
}

__device__ inline float ValueOf(uint32_t key) { return __uint_as_float((key >> 31) != 0 ? key & 0x7fffffffU : ~key); }

// The shared memory in which one warp routes one token.
struct RouteWorkspace {
  __host__ __device__ static int Words(const RouteArgs& args) {
    return static_cast<int>(args.logits.cols) + 2 * args.rule.groups + args.rule.top_k;
  }
  __device__ RouteWorkspace(const RouteArgs& args, uint32_t* words)
      : experts(static_cast<int>(args.logits.cols)),
        scores(reinterpret_cast<float*>(words)),
        group_keys(words + experts),
        closed(group_keys + args.rule.groups),
        picks(closed + args.rule.groups) {}

  int experts;
  float* scores;  // [experts]: first the logits, then the scores.
  uint32_t* group_keys;
  uint32_t* closed;  // [groups]: nonzero if no expert of that expert group may be chosen.
  uint32_t* picks;   // [top_k]: the chosen experts, best first.
};

__device__ inline float Choice(const RouteArgs& args, int expert, float score) {
  return args.bias.data != nullptr ? score + static_cast<const float*>(args.bias.data)[expert] : score;
}

__device__ inline float LogitBias(const RouteArgs& args, int expert) {
  return args.logit_bias.data != nullptr ? ToFloat(static_cast<const Bf16*>(args.logit_bias.data)[expert]) : 0.0F;
}

// A logit's score, if that depends on no other logit. For a softmax it is the logit.
__device__ __forceinline__ float ScoreAlone(RouterScore score, float logit) {
  if (score == RouterScore::kSoftmax) return logit;
  if (score == RouterScore::kSigmoid) return 1.0F / (1.0F + expf(-logit));
  return sqrtf(fmaxf(logit, 0.0F) + log1pf(expf(-fabsf(logit))));
}

// To hide latency, each lane holds the values of kHeld experts in registers. Returns the expert of its register i.
__device__ __forceinline__ int HeldExpert(int i) { return Lane() + i * kWarpSize; }

// Calls visit.operator()<kHeld>() with the least kHeld that holds all experts.
template <int kMostExperts, int kHeld = 4, typename Visit>
__device__ __forceinline__ void WithHeldCount(int experts, Visit visit) {
  if constexpr (kHeld * kWarpSize < kMostExperts) {
    if (experts > kHeld * kWarpSize) return WithHeldCount<kMostExperts, 2 * kHeld>(experts, visit);
  }
  visit.template operator()<kHeld>();
}

template <int kHeld>
__device__ __forceinline__ void Softmax(const RouteWorkspace& w) {
  float values[kHeld];
  float most = -INFINITY;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    values[i] = HeldExpert(i) < w.experts ? w.scores[HeldExpert(i)] : -INFINITY;
    most = fmaxf(most, values[i]);
  }
  most = ValueOf(__reduce_max_sync(kAllLanes, KeyOf(most)));
  float sum = 0;
#pragma unroll
  for (float& value : values) sum += value = expf(value - most);
  const float scale = 1.0F / WarpSum(sum);
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (HeldExpert(i) < w.experts) w.scores[HeldExpert(i)] = values[i] * scale;
  }
  __syncwarp();
}

// Rates each expert group, and marks all but the rule.top_groups best as closed. Returns a bit for each of
// this lane's held experts, which is set if its expert group is closed.
__device__ inline uint32_t CloseGroups(const RouteArgs& args, const RouteWorkspace& w) {
  const int size = w.experts / args.rule.groups;
#pragma unroll 1
  for (int group = Lane(); group < args.rule.groups; group += kWarpSize) {
    float best = -INFINITY;
    float second = -INFINITY;
#pragma unroll 8
    for (int e = group * size; e < (group + 1) * size; ++e) {
      const float choice = Choice(args, e, w.scores[e]);
      second = fmaxf(second, fminf(best, choice));
      best = fmaxf(best, choice);
    }
    w.group_keys[group] = KeyOf(size > 1 && args.rule.group_score == GroupScore::kBestTwo ? best + second : best);
  }
  __syncwarp();
#pragma unroll 1
  for (int group = Lane(); group < args.rule.groups; group += kWarpSize) {
    int better = 0;
#pragma unroll 4
    for (int other = 0; other < args.rule.groups; ++other) {
      better +=
          w.group_keys[other] > w.group_keys[group] || (w.group_keys[other] == w.group_keys[group] && other < group);
    }
    w.closed[group] = better >= args.rule.top_groups;
  }
  __syncwarp();
  uint32_t closed = 0;
#pragma unroll 4
  for (int i = 0; HeldExpert(i) < w.experts; ++i) closed |= w.closed[static_cast<unsigned>(HeldExpert(i)) / size] << i;
  return closed;
}

// Fills w.picks in top_k rounds, each of which takes the warp's best remaining key. Returns whether any is NaN.
template <int kHeld>
__device__ __forceinline__ bool PickBest(const RouteArgs& args, const RouteWorkspace& w, uint32_t closed) {
  const auto* bias = static_cast<const float*>(args.bias.data);
  uint32_t keys[kHeld];
  bool has_nan = false;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int e = HeldExpert(i);
    const bool exists = e < w.experts;
    const uint32_t key = KeyOf((exists ? w.scores[e] : 0.0F) + (exists && bias != nullptr ? bias[e] : 0.0F));
    keys[i] = !exists ? kTakenKey : (closed >> i & 1) != 0 ? kClosedKey : key;
    has_nan |= key == kNanKey;
  }
#pragma unroll 1
  for (int j = 0; j < args.rule.top_k; ++j) {
    uint32_t key = kTakenKey;
#pragma unroll
    for (const uint32_t candidate : keys) key = max(key, candidate);
    const uint32_t best = __reduce_max_sync(kAllLanes, key);
    uint32_t expert = 0;
#pragma unroll
    for (int i = kHeld - 1; i >= 0; --i) expert = keys[i] == key ? HeldExpert(i) : expert;
    const uint32_t pick = __reduce_min_sync(kAllLanes, key == best ? expert : UINT32_MAX);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) keys[i] = pick == HeldExpert(i) ? kTakenKey : keys[i];
    w.picks[j] = pick;
  }
  __syncwarp();
  return __any_sync(kAllLanes, has_nan);
}

// Asks L2 for what Select reads about one expert.
__device__ __forceinline__ void PrefetchForChoice(const RouteArgs& args, int expert) {
  if (args.bias.data != nullptr) PrefetchLine(static_cast<const float*>(args.bias.data) + expert);
  if (args.replicas.data != nullptr)
    PrefetchLine(static_cast<const int32_t*>(args.replicas.data) + expert * args.replicas.stride);
}

// What a row needs from global memory besides its logits. It lies in shared memory, and is fetched early.
struct RowFacts {
  // Starts the copies. One thread calls this, and must call WaitForCopies before the fields are read.
  __device__ void Fetch(const RouteArgs& args, int index) {
    row = index;
    const auto fetch = [&](void* to, const int32_t* from, int at) {
      CopyAsyncFew<4>(SharedAddress(to), from != nullptr ? from + at : args.routes.slots.data, from != nullptr ? 4 : 0);
    };
    fetch(&sequence, args.sequences, index);
    fetch(&rotation, args.replicas.data != nullptr ? args.rotation : nullptr, 0);
    CommitCopies();
  }

  int row;
  int sequence;
  uint32_t rotation;
};

__device__ inline int ReplicaOf(const RouteArgs& args, const RowFacts& facts, int expert) {
  const int32_t* replicas = static_cast<const int32_t*>(args.replicas.data) + expert * args.replicas.stride;
  return ChooseReplica(replicas, expert >= args.logits.cols, args.senders, facts.row, facts.rotation);
}

// Hash routing: fills w.picks from the token's row of args.token_experts.
__device__ inline void PickNamed(const RouteArgs& args, const RowFacts& facts, const RouteWorkspace& w) {
  const int64_t token = facts.sequence < 0 ? 0 : args.tokens[facts.row];
  const int32_t* named = static_cast<const int32_t*>(args.token_experts.data) + token * args.token_experts.stride;
#pragma unroll 1
  for (int j = Lane(); j < args.rule.top_k; j += kWarpSize) w.picks[j] = named[j];
  __syncwarp();
}

// Routes one token, from the ScoreAlone of its logits in w.scores, and writes all its outputs. The whole warp must
// call.
template <int kMostExperts>
__device__ __forceinline__ void Select(const RouteArgs& args, const RowFacts& facts, const RouteWorkspace& w) {
  const RouterRule& rule = args.rule;
  // A softmax keeps the logits' order. So if the top-k weights are normalised, it is taken over the picks alone.
  const bool softmax = rule.score == RouterScore::kSoftmax;
  const bool named = args.token_experts.data != nullptr;
  const bool softmax_of_picks = softmax && rule.normalize && rule.groups == 1 && !named && args.bias.data == nullptr;
  uint32_t closed = 0;
  if (!softmax_of_picks) {
    if (softmax) WithHeldCount<kMostExperts>(w.experts, [&]<int kHeld>() { Softmax<kHeld>(w); });
    if (named) PickNamed(args, facts, w);
    if (!named && rule.groups > 1) closed = CloseGroups(args, w);
  }
  bool has_nan = false;
  if (!named) WithHeldCount<kMostExperts>(w.experts, [&]<int kHeld>() { has_nan = PickBest<kHeld>(args, w, closed); });
  const float best = has_nan ? NAN : w.scores[w.picks[0]];
  const auto score_of = [&](int expert) { return softmax_of_picks ? expf(w.scores[expert] - best) : w.scores[expert]; };
  float sum = 0;
#pragma unroll 1
  for (int j = Lane(); j < rule.top_k; j += kWarpSize) sum += score_of(w.picks[j]);
  const float factor = rule.normalize ? __fdividef(rule.scale, WarpSum(sum) + 1e-20F) : rule.scale;
  const bool padding = facts.sequence < 0;
  const int routes = rule.top_k + args.appended;
  const int64_t row = facts.row;
#pragma unroll 1
  for (int j = Lane(); j < routes; j += kWarpSize) {
    const bool picked = j < rule.top_k;
    const int pick = static_cast<int>(w.picks[picked ? j : 0]);
    const int expert = padding ? -1 : picked ? pick : w.experts + j - rule.top_k;
    const float weight = padding ? 0.0F : picked ? factor * score_of(pick) : 1.0F;
    const int slot = args.replicas.data != nullptr && !padding ? ReplicaOf(args, facts, expert) : expert;
    static_cast<int32_t*>(args.routes.slots.data)[row * routes + j] = slot;
    if (picked || args.gate_logits.data == nullptr)
      static_cast<float*>(args.routes.weights.data)[row * routes + j] = weight;
    if (picked) static_cast<int32_t*>(args.chosen.data)[row * args.chosen.stride + j] = expert;
    if (args.loads != nullptr && !padding) atomicAdd(args.loads + expert, 1);
  }
}

// Writes the weights of a token's appended routes, if they have a gate. With args.gate_weight, which must then be
// aligned, it computes the gate's logit itself, from the token's `row`. The whole warp must call.
__device__ inline void GateAppended(const RouteArgs& args, const RowFacts& facts, const Bf16* row) {
  if (args.gate_logits.data == nullptr) return;
  float logit = 0;
  if (const auto* gate = static_cast<const uint4*>(args.gate_weight.values.data); gate != nullptr) {
    const auto* x = reinterpret_cast<const uint4*>(row);
#pragma unroll 4
    for (int i = Lane(); i < static_cast<int>(args.x.cols) / 8; i += kWarpSize) {
      float inputs[8];
      float weights[8];
      Unpack8(x[i], inputs);
      Unpack8(gate[i], weights);
#pragma unroll
      for (int j = 0; j < 8; ++j) logit = fmaf(inputs[j], weights[j], logit);
    }
    logit = WarpSum(logit);
  } else {
    logit = static_cast<const float*>(args.gate_logits.data)[facts.row];
  }
  float* weights =
      static_cast<float*>(args.routes.weights.data) + facts.row * args.routes.weights.cols + args.rule.top_k;
#pragma unroll 1
  for (int j = Lane(); j < args.appended; j += kWarpSize) weights[j] = facts.sequence < 0 ? 0.0F : Sigmoid(logit);
}

}  // namespace moiety::cuda::MOIETY_TIER
