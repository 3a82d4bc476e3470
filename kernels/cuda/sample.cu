// Backend::Sample on a GPU: draws one token from each row of logits [rows, vocabulary], without sorting it.
//
// A cluster of blocks takes one row (see cluster_row.cuh), and works in three steps:
// 1. LoadRow applies the repetition penalty and finds the best logit.
// 2. Truncate turns top-k, top-p and min-p into a "floor", the least logit that is kept. For the first two it uses
//    radix selection.
// 3. Draw takes the kept token whose scaled logit plus Gumbel noise is largest, which is a sample from their softmax.
//
// Biases, count penalties and alternatives are in functions that are not inlined, so that other rows only test for
// them.
#include "kernels/cuda/cluster_row.cuh"
#include "kernels/cuda/ops.h"
#include "kernels/noise.h"

namespace moiety::cuda {
namespace {

constexpr int kBins = 256;

// What the first pass learns about a row.
struct Survey {
  Candidate best;             // After the penalty.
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
__device__ __forceinline__ Survey LoadRow(ClusterRow& row, const uint32_t* seen, float penalty) {
  Survey survey;
  row.Load();
  row.Update([&](int token, float logit) {
    survey.raw_max = fmaxf(survey.raw_max, isnan(logit) ? INFINITY : logit);
    logit = AfterRepetitionPenalty(logit, token, seen, penalty);
    if (logit > survey.best.value) survey.best = {logit, token};
    return logit;
  });
  return survey;
}

// LoadRow for a row with biases or count penalties. Every thread goes through all the biases, and applies those of its
// own tokens. `counts` is null if there is no such penalty.
__device__ __noinline__ Survey LoadAdjustedRow(ClusterRow row, const SampleRow* request, const uint32_t* seen,
                                               const TokenBias* biases, const int32_t* counts) {
  const SamplingParams params = request->params;
  Survey survey;
  row.Load();
  row.ForEach(
      [&](int /*token*/, float logit) { survey.raw_max = fmaxf(survey.raw_max, isnan(logit) ? INFINITY : logit); });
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

// Adds to a histogram's bin. The weights are integers, so the sum does not depend on the order of the atomics. Shared
// memory has no native 64-bit atomic add, so this adds the two halves and carries by hand.
__device__ __forceinline__ void AddToBin(uint64_t* bin, uint64_t weight) {
  auto* halves = reinterpret_cast<uint32_t*>(bin);
  const auto low = static_cast<uint32_t>(weight);
  const uint32_t high = static_cast<uint32_t>(weight >> 32) + (atomicAdd(halves, low) + low < low ? 1 : 0);
  if (high != 0) atomicAdd(halves + 1, high);
}

// Returns the first bin at which the running sum of `totals` reaches target_of(the sum of all bins). `rest` becomes the
// part of the target that falls within that bin.
template <typename Target>
__device__ __forceinline__ int FindBin(const uint64_t* totals, const Target& target_of, uint64_t& rest) {
  constexpr int kPerLane = kBins / kWarpSize;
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
  const uint64_t target = target_of(__shfl_sync(kAllLanes, through, kWarpSize - 1));
  const int holder = __ffs(__ballot_sync(kAllLanes, through >= target)) - 1;
  rest = target - __shfl_sync(kAllLanes, through - own, holder);
  int bin = holder * kPerLane;
  for (; totals[bin] < rest; ++bin) rest -= totals[bin];
  return bin;
}

// Returns the highest floor that keeps `count` tokens or, if `count` is 0, that keeps `share` of the probability.
//
// Each token has a key of five bytes, and the best token has the lowest key. Each of five passes builds a histogram of
// one byte, over the tokens that match the bytes found so far. A token adds 1 to its bin for top-k, and its probability
// in fixed point for top-p. The first byte is the token's distance from the best logit, which spreads the first pass's
// atomics over many bins. The other four are the logit's own bits.
//
// `passes` is how many passes earlier calls made over this row, which decides the histogram buffer to start with.
__device__ __noinline__ float FindFloor(ClusterRow row, Distribution kept, int count, float share, int passes) {
  __shared__ uint64_t histograms[2][kBins];  // Two take turns, as other blocks may still be reading the previous one.
  __shared__ uint64_t totals[kBins];
  uint64_t prefix = 0;
  uint64_t rest = 0;
  for (int shift = 32; shift >= 0; shift -= 8) {
    uint64_t* histogram = histograms[passes++ % 2];
    if (threadIdx.x < kBins) histogram[threadIdx.x] = 0;
    __syncthreads();
    row.ForEach([&](int /*token*/, float logit) {
      const auto distance = static_cast<uint32_t>(fminf((kept.max - logit) * 8, kBins - 1));
      const uint64_t key = (static_cast<uint64_t>(distance) << 32 | ~OrderedBits(logit)) >> shift;
      if (logit < kept.floor || key >> 8 != prefix) return;
      AddToBin(histogram + key % kBins, count > 0 ? 1 : __float2ull_rn(__expf(kept.Of(logit)) * 0x1p40F));
    });
    SyncCluster();
    if (threadIdx.x < kBins) {
      uint64_t total = 0;
#pragma unroll
      for (int rank = 0; rank < kRowBlocks; ++rank) total += *InBlock(histogram + threadIdx.x, rank);
      totals[threadIdx.x] = total;
    }
    __syncthreads();
    const auto target_of = [&, rest](uint64_t all) -> uint64_t {
      if (shift < 32) return rest;
      const uint64_t wanted = count > 0 ? count : __double2ull_ru(static_cast<double>(share) * all);
      return wanted < 1 ? 1 : wanted > all ? all : wanted;
    };
    prefix = prefix << 8 | FindBin(totals, target_of, rest);
  }
  return FromOrderedBits(~static_cast<uint32_t>(prefix));
}

__device__ __forceinline__ void Truncate(const ClusterRow& row, const SamplingParams& params, int vocabulary,
                                         Distribution& kept) {
  constexpr int kPassesOfSearch = 5;
  const bool top_k = params.top_k > 0 && params.top_k < vocabulary;
  if (top_k) kept.floor = FindFloor(row, kept, params.top_k, 0, 0);
  if (params.top_p < 1) kept.floor = FindFloor(row, kept, 0, params.top_p, top_k ? kPassesOfSearch : 0);
  if (params.min_p > 0) kept.floor = fmaxf(kept.floor, kept.max + params.temperature * logf(params.min_p));
}

// An upper bound on the token's GumbelNoise, for a third of the work. It is tight where the noise is large.
__device__ __forceinline__ float NoiseBound(uint64_t key, int token) {
  const auto fraction = static_cast<uint32_t>(RandomBits(key, token) >> 41);
  return 1e-3F - __logf(__uint_as_float(0x3f800000U | fraction) - 1.0F);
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
  Candidate likeliest;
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

// Writes the `count` best tokens of the row's values, or with `reload` of its logits, and their log-probabilities under
// `reported`, whose probabilities add up to `sum`. All threads of the cluster call.
__device__ __noinline__ void WriteAlternatives(ClusterRow row, bool reload, Distribution reported, float sum, int count,
                                               int32_t* tokens, float* logprobs) {
  if (reload) row.Load();
  ReportBest(row, BestAfter(row), count, [&](int place, const Candidate& best) {
    tokens[place] = best.token;
    logprobs[place] = best.value >= reported.floor ? reported.Of(best.value) - logf(sum) : -INFINITY;
  });
}

// Row `index` of a matrix of 32-bit elements.
template <typename T>
__device__ __forceinline__ T* WordRow(const View& matrix, int index) {
  return reinterpret_cast<T*>(static_cast<int32_t*>(matrix.data) + index * matrix.stride);
}

__global__ void __launch_bounds__(kRowThreads, 2) SampleKernel(SampleArgs args, RowStorage storage) {
  LaunchDependents();
  ClusterRow row(args.logits, storage);
  WaitForInputs();
  SampleRow request = args.rows[row.row()];
  if (request.sequence < 0) return;
  // Every block reads the last token before the survey's barrier, and `finish` overwrites it only after. The same holds
  // for `seen` and `counts`.
  request = WithCompleteSeed(request, args.last_tokens);
  const SamplingParams& params = request.params;
  uint32_t* seen = params.repetition_penalty == 1 || args.seen.data == nullptr
                       ? nullptr
                       : static_cast<uint32_t*>(args.seen.data) + request.sequence * args.seen.stride;
  int32_t* counts = params.needs_counts() ? WordRow<int32_t>(args.counts, request.table_row()) : nullptr;
  const bool adjusted = counts != nullptr || params.BiasesAt(request.position) > 0;
  const bool edited = adjusted || seen != nullptr;  // The row's values differ from its logits.
  const auto finish = [&](int token, float logprob) {
    args.tokens[row.row()] = args.last_tokens[request.sequence] = token;
    args.logprobs[row.row()] = logprob;
    if (seen != nullptr && token != kNoToken) seen[token / 32] |= 1U << (token % 32);
    if (counts != nullptr && token != kNoToken && !request.is_draft()) ++counts[token];
  };

  const Survey survey =
      row.Reduce(adjusted ? LoadAdjustedRow(row, args.rows + row.row(), seen,
                                            WordRow<TokenBias>(args.biases, request.table_row()), counts)
                          : LoadRow(row, seen, params.repetition_penalty));
  if (!isfinite(survey.raw_max) || survey.best.value == -INFINITY) {
    if (row.leads()) finish(kNoToken, NAN);
    return;
  }

  const bool greedy = params.temperature == 0;
  const LogprobsMode mode = greedy ? LogprobsMode::kRaw : params.logprobs_mode;
  Distribution kept = {survey.best.value, fminf(1.0F / params.temperature, FLT_MAX)};
  Tally tally = {survey.best};
  if (!greedy) {
    Truncate(row, params, static_cast<int>(args.logits.cols), kept);
    tally = Draw(row, kept, NoiseKey(params.seed, request.position));
  }
  // The log-probability may be asked for under another distribution than the one that was sampled.
  Distribution reported = kept;
  if (mode != LogprobsMode::kProcessed) {
    reported = {survey.raw_max, mode == LogprobsMode::kRaw ? 1.0F : kept.inverse_temperature};
    tally.sum = 0;
    row.ForEach([&](int token, float logit) { tally.sum += __expf(reported.Of(edited ? row.logit(token) : logit)); });
  }
  tally = row.Reduce(tally);

  // The thread that owns the drawn token writes the result, since only it has the token's logit after the penalty.
  const bool own_logit = edited && mode != LogprobsMode::kProcessed;
  if (const int token = tally.best.token; row.Owns(token)) {
    finish(token, reported.Of(own_logit ? row.logit(token) : row.value(token)) - logf(tally.sum));
  }
  if (params.alternatives > 0 && !request.is_draft()) {
    __syncwarp();
    WriteAlternatives(row, own_logit, reported, tally.sum, params.alternatives,
                      WordRow<int32_t>(args.top_tokens, row.row()), WordRow<float>(args.top_logprobs, row.row()));
  }
}

}  // namespace

void Sample(Context& context, const SampleArgs& args) {
  Scratch scratch(context);
  const RowStorage storage(args.logits, scratch);
  Launch(context, "sample", SampleKernel, storage.Shape(args.logits.rows), args, storage);
}

}  // namespace moiety::cuda
