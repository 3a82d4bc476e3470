// The steps of drawing a token from a row of logits, which a cluster of blocks takes together (see cluster_row.cuh):
// 1. SurveyRow applies the biases and penalties, and finds the best logit.
// 2. CountBins and NarrowSearch make one pass of the search for the "floor", the least logit that is kept.
// 3. DrawToken takes the kept token whose scaled logit plus Gumbel noise is largest, which is a sample from their
//    softmax.
#pragma once

#include "kernels/cuda/common/cluster_row.cuh"
#include "kernels/noise.h"

namespace moiety::cuda::MOIETY_TIER {

// What the first pass learns about a row.
struct Survey {
  RankedToken best;           // After the penalty.
  float raw_max = -INFINITY;  // The largest logit before the penalty, or +inf if the row holds a NaN.

  __device__ void Merge(const Survey& other) {
    best.Merge(other.best);
    raw_max = fmaxf(raw_max, other.raw_max);
  }
};

// The distribution over the logits at or above `floor`. Of() gives a logit's unnormalised log-probability: 0 for the
// best.
struct Distribution {
  float max;
  float inverse_temperature;
  float floor = -FLT_MAX;

  bool operator==(const Distribution&) const = default;
  __device__ float Of(float logit) const { return __fmul_rn(logit - max, inverse_temperature); }
};

// `seen` is null if there is no penalty.
__device__ __forceinline__ float AfterRepetitionPenalty(float logit, int token, const uint32_t* seen, float penalty) {
  if (seen != nullptr && (seen[token / 32] >> (token % 32) & 1) != 0 && logit > -INFINITY) {
    logit = fminf(fmaxf(logit > 0 ? logit / penalty : logit * penalty, -FLT_MAX), FLT_MAX);
  }
  return logit;
}

// Returns this thread's part of the survey.
__device__ __forceinline__ Survey LoadRow(ClusterRow& row) {
  Survey survey;
  row.Load([&](int token, float logit) {
    survey.raw_max = fmaxf(survey.raw_max, isnan(logit) ? INFINITY : logit);
    if (logit > survey.best.value) survey.best = {logit, token};
  });
  return survey;
}

// LoadRow for a row with biases or penalties. Every thread goes through all the biases, and applies those of its
// own tokens. `counts` is null if there is no such penalty.
static __device__ __noinline__ Survey LoadAdjustedRow(ClusterRow row, const SampleRow* request, const uint32_t* seen,
                                                      const TokenBias* biases, const int32_t* counts) {
  const SamplingParams params = request->params;
  Survey survey = {.raw_max = LoadRow(row).raw_max};
  const int bias_count = params.BiasesAt(request->position);
  for (int i = 0; i < bias_count; ++i) {
    const TokenBias entry = biases[i];
    if (row.Owns(entry.token)) row.Set(entry.token, Shifted(row.value(entry.token), entry.bias));
  }
  row.Update([&](int token, float logit) {
    logit = AfterRepetitionPenalty(logit, token, seen, params.repetition_penalty);
    if (counts != nullptr) {
      logit = AfterCountPenalties(logit, counts[token], params.presence_penalty, params.frequency_penalty);
    }
    if (logit > survey.best.value) survey.best = {logit, token};
    return logit;
  });
  return survey;
}

// Whether the row's values differ from its logits.
__device__ __forceinline__ bool IsEdited(const SampleRow& request) {
  return request.params.needs_seen_tokens() || request.params.needs_counts() ||
         request.params.BiasesAt(request.position) > 0;
}

// Loads the row's values, and returns the whole cluster's survey. Biases and penalties are in a function that is
// not inlined, so that other rows only test for them.
__device__ __forceinline__ Survey SurveyRow(ClusterRow& row, const SampleArgs& args, const SampleRow& request) {
  const SamplingParams& params = request.params;
  const uint32_t* seen = params.needs_seen_tokens() ? WordRow<uint32_t>(args.seen, request.sequence) : nullptr;
  const int32_t* counts = params.needs_counts() ? args.counts[request.table_row()] : nullptr;
  return row.Reduce(IsEdited(request) ? LoadAdjustedRow(row, args.rows + row.row(), seen,
                                                        WordRow<TokenBias>(args.biases, request.table_row()), counts)
                                      : LoadRow(row));
}

// Adds to a histogram's bin. The weights are integers, so the sum does not depend on the order of the atomics. Shared
// memory has no native 64-bit atomic add, so this adds the two halves and carries by hand.
__device__ __forceinline__ void AddToBin(uint64_t* bin, uint64_t weight) {
  auto* halves = reinterpret_cast<uint32_t*>(bin);
  const auto low = static_cast<uint32_t>(weight);
  const uint32_t high = static_cast<uint32_t>(weight >> 32) + (atomicAdd(halves, low) + low < low ? 1 : 0);
  if (high != 0) atomicAdd(halves + 1, high);
}

// Fills this block's `totals` with the cluster's histogram for `pass` of `search`. Other blocks may still be reading
// this one's shared memory when it returns, so the cluster must synchronise again before it exits.
__device__ __forceinline__ void CountBins(const ClusterRow& row, const Distribution& kept, const TokenCut& cut,
                                          int pass, const FloorSearch& search, uint64_t* totals) {
  __shared__ uint64_t histograms[2][FloorSearch::kBins];  // Passes take them in turn.
  uint64_t* histogram = histograms[pass % 2];
  if (threadIdx.x < FloorSearch::kBins) histogram[threadIdx.x] = 0;
  __syncthreads();
  row.ForEach([&](int /*token*/, float logit) {
    const int bin = search.BinOf(pass, kept.max, logit);
    if (bin < 0) return;
    AddToBin(histogram + bin, cut.count > 0 ? 1 : __float2ull_rn(__expf(kept.Of(logit)) * FloorSearch::kBestWeight));
  });
  const auto bin_of_block = [&](int rank) -> uint64_t& {
    if constexpr (kHopper) {
      return *InBlock(histogram + threadIdx.x, rank);
    } else {
      return row.cluster().mail<RowMail>().histograms[pass % 2][rank][threadIdx.x];
    }
  };
  if constexpr (!kHopper) {
    __syncthreads();
    if (threadIdx.x < FloorSearch::kBins) bin_of_block(row.rank()) = histogram[threadIdx.x];
  }
  row.cluster().Sync();
  if (threadIdx.x < FloorSearch::kBins) {
    uint64_t total = 0;
#pragma unroll
    for (int rank = 0; rank < kRowBlocks; ++rank) total += bin_of_block(rank);
    totals[threadIdx.x] = total;
  }
  __syncthreads();
}

// Ends `pass` of `search` at the first bin where the running sum of `totals` reaches the target. Whole warps call.
__device__ __forceinline__ void NarrowSearch(const uint64_t* totals, const TokenCut& cut, int pass,
                                             FloorSearch& search) {
  constexpr int kPerLane = FloorSearch::kBins / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  uint64_t own = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) own += totals[lane * kPerLane + i];
  uint64_t through = own;
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    const uint64_t before = __shfl_up_sync(kAllLanes, through, step);
    if (lane >= step) through += before;
  }
  const uint64_t target = search.Target(cut, pass, __shfl_sync(kAllLanes, through, kWarpSize - 1));
  const int holder = __ffs(__ballot_sync(kAllLanes, through >= target)) - 1;
  uint64_t rest = target - __shfl_sync(kAllLanes, through - own, holder);
  int bin = holder * kPerLane;
  for (; totals[bin] < rest; ++bin) rest -= totals[bin];
  search.Narrow(pass, bin, rest);
}

// An upper bound on the token's GumbelNoise, for a third of the work. It is tight where the noise is large.
__device__ __forceinline__ float NoiseBound(uint64_t key, int token) {
  const auto fraction = static_cast<uint32_t>(RandomBits(key, token) >> 41);
  float logarithm;  // __log2f would also test for a denormal number.
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(logarithm) : "f"(__uint_as_float(0x3f800000U | fraction) - 1.0F));
  return 1e-3F - 0.69314718F * logarithm;
}

// Returns this thread's share of the kept probability, and its best token by noisy logit (exact if that token can be
// the block's best).
//
// A thread ranks its tokens by NoiseBound, and computes the exact noise only for the first. The best such exact value
// in the block is the "bar". Only a thread whose second-best bound reaches the bar has to go through its tokens again.
__device__ __forceinline__ Tally Draw(const ClusterRow& row, const Distribution& kept, uint64_t key) {
  __shared__ uint32_t bar_bits;
  if (threadIdx.x == 0) bar_bits = OrderedBits(-FLT_MAX);
  __syncthreads();

  Tally tally;
  RankedToken likeliest;
  float runner_up = -INFINITY;
  row.ForEach([&](int token, float logit) {
    const float value = logit >= kept.floor ? kept.Of(logit) : -INFINITY;
    tally.sum += __expf(value);
    const float bound = fmaxf(value + NoiseBound(key, token), -INFINITY);  // Never NaN.
    runner_up = fmaxf(runner_up, fminf(bound, likeliest.value));
    if (bound > likeliest.value) likeliest = {bound, token};
  });
  const auto consider = [&](int token) {
    tally.best.Merge({kept.Of(row.value(token)) + GumbelNoise(key, token), token});
  };
  if (likeliest.value > -INFINITY) consider(likeliest.token);

  const float best_of_warp = WarpMax(tally.best.value);
  if (threadIdx.x % kWarpSize == 0) atomicMax(&bar_bits, OrderedBits(best_of_warp));
  __syncthreads();
  const float bar = FromOrderedBits(bar_bits);
  if (runner_up >= bar) {
    row.ForEach([&](int token, float logit) {
      if (logit >= kept.floor && kept.Of(logit) + NoiseBound(key, token) >= bar) consider(token);
    });
  }
  return tally;
}

struct DrawnToken {
  int32_t token;
  Distribution reported;  // What log-probabilities are asked for under, which may not be what was drawn from.
  float sum;              // Of its unnormalised probabilities.
  bool reports_logits;    // It is over the logits, and they differ from the row's values.

  // The token's logit in `reported`. Only the thread that owns the token may ask.
  __device__ float LogitIn(const ClusterRow& row) const { return reports_logits ? row.logit(token) : row.value(token); }
};

// All threads of the cluster call, and all get the result. `request` must have its complete seed.
__device__ __forceinline__ DrawnToken DrawToken(ClusterRow& row, const SampleRow& request, const Survey& survey,
                                                const Distribution& kept) {
  const SamplingParams& params = request.params;
  Tally tally = {survey.best};
  if (params.temperature != 0) tally = Draw(row, kept, NoiseKey(params.seed, request.position));
  Distribution reported = kept;
  const bool reports_logits = !params.reports_processed() && IsEdited(request);
  if (!params.reports_processed()) {
    reported = {fmaxf(survey.raw_max, -FLT_MAX), params.reported_scale()};
  }
  // At temperature 1 and with nothing cut or edited, Draw has made this same sum.
  if (params.temperature == 0 || reports_logits || reported != kept) {
    tally.sum = 0;
    row.ForEach(
        [&](int token, float logit) { tally.sum += __expf(reported.Of(reports_logits ? row.logit(token) : logit)); });
  }
  tally = row.Reduce(tally);
  return {tally.best.token, reported, tally.sum, reports_logits};
}

}  // namespace moiety::cuda::MOIETY_TIER
