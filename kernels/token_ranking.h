// How both back ends order tokens by their logits, and find the least logit that top-k or top-p keeps without sorting.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "kernels/sampling_args.h"

namespace moiety {

// A token and its value. Merging keeps the higher value, with ties going to the lower token.
struct RankedToken {
  float value = -INFINITY;
  int32_t token = INT32_MAX;  // No token: every real one beats it.

  MOIETY_HOST_DEVICE bool exists() const { return token != INT32_MAX; }
  MOIETY_HOST_DEVICE bool Beats(const RankedToken& other) const {
    return value > other.value || (value == other.value && token < other.token);
  }
  MOIETY_HOST_DEVICE void Merge(const RankedToken& other) {
    if (other.Beats(*this)) *this = other;
  }
};

// Maps a float to an unsigned number that sorts in the same order.
MOIETY_HOST_DEVICE inline uint32_t OrderedBits(float value) {
  value += 0.0F;  // -0 becomes +0.
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof(bits));
  return (bits >> 31) != 0 ? ~bits : bits | 0x80000000U;
}

MOIETY_HOST_DEVICE inline float FromOrderedBits(uint32_t bits) {
  bits = (bits >> 31) != 0 ? bits & 0x7fffffffU : ~bits;
  float value = 0;
  memcpy(&value, &bits, sizeof(bits));
  return value;
}

// Keeps the best `count` tokens (top-k) or, if `count` is 0, `share` of the probability (top-p).
struct TokenCut {
  int32_t count = 0;
  float share = 0;
};

// A radix selection of the "floor", the least logit that a row's cuts keep.
//
// Each token has a key of five bytes, and the best token has the lowest key. Each of a cut's five passes builds a
// histogram of one byte, over the tokens that match the bytes found so far. A token adds 1 to its bin for top-k, and
// its probability in fixed point for top-p. The first byte is the token's distance from the best logit, which spreads
// the first pass's additions over many bins. The other four are the logit's own bits. A second cut goes on counting
// passes where the first stopped.
struct FloorSearch {
  static constexpr int kBins = 256;
  static constexpr int kPasses = 5;
  static constexpr float kBestWeight = 0x1p40F;  // What the best token adds for top-p.

  uint64_t prefix = 0;  // The bytes found so far.
  uint64_t rest = 0;    // How much of the cut's target falls among the tokens that match them.
  float floor = -FLT_MAX;

  // The bin of `logit` in the histogram of `pass`, or -1. `max` is the row's best logit.
  MOIETY_HOST_DEVICE int BinOf(int pass, float max, float logit) const {
    const auto distance = static_cast<uint32_t>(fminf((max - logit) * 8, kBins - 1));
    const uint64_t key = (static_cast<uint64_t>(distance) << 32 | ~OrderedBits(logit)) >> (32 - pass % kPasses * 8);
    return logit < floor || key >> 8 != prefix ? -1 : static_cast<int>(key % kBins);
  }

  // What the running sum over the histogram of `pass` has to reach, given that all its bins add up to `all`.
  MOIETY_HOST_DEVICE uint64_t Target(const TokenCut& cut, int pass, uint64_t all) const {
    uint64_t wanted = rest;
    if (pass % kPasses == 0) {
      wanted = cut.count > 0 ? cut.count
                             : static_cast<uint64_t>(ceil(static_cast<double>(cut.share) * static_cast<double>(all)));
    }
    return wanted < 1 ? 1 : wanted > all ? all : wanted;
  }

  // Ends `pass`: the running sum reached its target `within` into `bin`.
  MOIETY_HOST_DEVICE void Narrow(int pass, int bin, uint64_t within) {
    prefix = prefix << 8 | bin;
    rest = within;
    if (pass % kPasses == kPasses - 1) *this = {.floor = FromOrderedBits(~static_cast<uint32_t>(prefix))};
  }
};

// Which tokens a row's params keep it from drawing.
class Truncation {
 public:
  MOIETY_HOST_DEVICE Truncation(const SamplingParams& params, int64_t vocabulary)
      : top_k_(params.temperature != 0 && params.top_k < vocabulary ? params.top_k : 0),
        top_p_(params.temperature != 0 ? params.top_p : 1),
        min_p_(params.temperature != 0 ? params.min_p : 0),
        temperature_(params.temperature) {}

  MOIETY_HOST_DEVICE bool any() const { return passes() > 0 || min_p_ > 0; }
  // How many passes of a FloorSearch it takes.
  MOIETY_HOST_DEVICE int passes() const { return ((top_k_ > 0 ? 1 : 0) + (top_p_ < 1 ? 1 : 0)) * FloorSearch::kPasses; }
  MOIETY_HOST_DEVICE TokenCut CutOf(int pass) const {
    return top_k_ > 0 && pass < FloorSearch::kPasses ? TokenCut{top_k_, 0} : TokenCut{0, top_p_};
  }
  // The least logit that is kept, once `search` has made all its passes.
  MOIETY_HOST_DEVICE float Floor(const FloorSearch& search, float max) const {
    return min_p_ > 0 ? fmaxf(search.floor, max + temperature_ * logf(min_p_)) : search.floor;
  }

 private:
  int32_t top_k_;
  float top_p_;
  float min_p_;
  float temperature_;
};

}  // namespace moiety
