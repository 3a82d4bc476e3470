// Sampling without a sort: top-k and top-p become a floor under the logits, found by radix selection.
#include "kernels/cuda/cluster_row.cuh"
#include "kernels/cuda/ops.h"
#include "kernels/noise.h"

namespace moiety::cuda {
namespace {

constexpr int kBins = 256;

struct Survey {
  Candidate best;             // After the penalty.
  float raw_max = -INFINITY;  // +inf if the row holds a NaN.

  __device__ void Merge(const Survey& other) {
    best.Merge(other.best);
    raw_max = fmaxf(raw_max, other.raw_max);
  }
};

// The logits at or above `floor`, moved so that the best is 0 and divided by the temperature.
struct Distribution {
  float max;
  float inverse_temperature;
  float floor = -FLT_MAX;

  __device__ float Of(float logit) const { return __fmul_rn(logit - max, inverse_temperature); }
};

// `seen` is null if there is no penalty.
__device__ __forceinline__ Survey LoadRow(ClusterRow& row, const uint32_t* seen, float penalty) {
  Survey survey;
  row.Load();
  row.Update([&](int token, float logit) {
    survey.raw_max = fmaxf(survey.raw_max, isnan(logit) ? INFINITY : logit);
    if (seen != nullptr && (seen[token / 32] >> (token % 32) & 1) != 0 && logit > -INFINITY) {
      logit = fminf(fmaxf(logit > 0 ? logit / penalty : logit * penalty, -FLT_MAX), FLT_MAX);
    }
    if (logit > survey.best.value) survey.best = {logit, token};
    return logit;
  });
  return row.Reduce(survey);
}

// Integer sums do not depend on their order. Shared memory has no 64-bit atomic add, so the carry is added by hand.
__device__ __forceinline__ void AddToBin(uint64_t* bin, uint64_t weight) {
  auto* halves = reinterpret_cast<uint32_t*>(bin);
  const auto low = static_cast<uint32_t>(weight);
  const uint32_t high = static_cast<uint32_t>(weight >> 32) + (atomicAdd(halves, low) + low < low ? 1 : 0);
  if (high != 0) atomicAdd(halves + 1, high);
}

// The first bin at which the running sum of `totals` reaches target(sum of all), and how much of it that takes.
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

// The highest floor that keeps `count` tokens or, if that is 0, `share` of the probability. A token's key is five
// bytes, the lowest key the best: its distance from the best logit, which spreads the first pass's atomics over many
// bins, and then the logit's own bits. `passes` counts the row's passes so far.
__device__ __noinline__ float FindFloor(ClusterRow row, Distribution kept, int count, float share, int passes) {
  __shared__ uint64_t histograms[2][kBins];  // Other blocks may still be reading the last pass's.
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

// No less than GumbelNoise, close to it where that is large, and a third of the work.
__device__ __forceinline__ float NoiseBound(uint64_t key, int token) {
  const auto fraction = static_cast<uint32_t>(RandomBits(key, token) >> 41);
  return 1e-3F - __logf(__uint_as_float(0x3f800000U | fraction) - 1.0F);
}

// This thread's best noisy logit, if it can be the block's best, and its part of the kept probability.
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

__global__ void __launch_bounds__(kRowThreads, 2) SampleKernel(SampleArgs args, RowStorage storage) {
  LaunchDependents();
  ClusterRow row(args.logits, storage);
  WaitForInputs();
  const SampleRow request = args.rows[row.row()];
  if (request.sequence < 0) return;
  const SamplingParams& params = request.params;
  uint32_t* seen = params.repetition_penalty == 1 || args.seen.data == nullptr
                       ? nullptr
                       : static_cast<uint32_t*>(args.seen.data) + request.sequence * args.seen.stride;
  const auto finish = [&](int token, float logprob) {
    args.tokens[row.row()] = args.last_tokens[request.sequence] = token;
    args.logprobs[row.row()] = logprob;
    if (seen != nullptr && token != kNoToken) seen[token / 32] |= 1U << (token % 32);
  };

  const Survey survey = LoadRow(row, seen, params.repetition_penalty);
  if (!isfinite(survey.raw_max)) {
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
  Distribution reported = kept;
  if (mode != LogprobsMode::kProcessed) {
    reported = {survey.raw_max, mode == LogprobsMode::kRaw ? 1.0F : kept.inverse_temperature};
    tally.sum = 0;
    row.ForEach(
        [&](int token, float logit) { tally.sum += __expf(reported.Of(seen != nullptr ? row.logit(token) : logit)); });
  }
  tally = row.Reduce(tally);

  // The thread that owns the token has its value after the penalty.
  if (const int token = tally.best.token; row.Owns(token)) {
    const bool own_logit = seen != nullptr && mode != LogprobsMode::kProcessed;
    finish(token, reported.Of(own_logit ? row.logit(token) : row.value(token)) - logf(tally.sum));
  }
}

}  // namespace

void Sample(Context& context, const SampleArgs& args) {
  Scratch scratch(context);
  const RowStorage storage(args.logits, scratch);
  Launch(context, "sample", SampleKernel, storage.Shape(args.logits.rows), args, storage);
}

}  // namespace moiety::cuda
