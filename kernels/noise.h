// Random numbers for sampling and for dummy weights. Each is a hash of a key and an index, with no generator state, so
// every rank and every back end computes the same ones in any order.
#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define MOIETY_HOST_DEVICE __host__ __device__
#else
#define MOIETY_HOST_DEVICE
#endif

namespace moiety {

// The finaliser of SplitMix64.
MOIETY_HOST_DEVICE inline uint64_t MixBits(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebULL;
  return bits ^ (bits >> 31);
}

// The 64 random bits at `index` in the stream that `key` names.
MOIETY_HOST_DEVICE inline uint64_t RandomBits(uint64_t key, uint64_t index) {
  return MixBits(key + (index + 1) * 0x9e3779b97f4a7c15ULL);
}

// A sample's seed takes in each of its tokens, prompt and generated alike. Samples with different tokens therefore get
// independent noise even from one request seed, while the noise does not depend on where the prompt ends: a sample that
// is cut short and sent again as a prompt goes on as it would have.
MOIETY_HOST_DEVICE inline uint64_t SeedAfter(uint64_t seed, int32_t position, int32_t token) {
  return seed + RandomBits(0, static_cast<uint64_t>(position) << 32 | static_cast<uint32_t>(token));
}

// The key of the noise for the token at `position`, from a seed that has taken in all tokens before it.
MOIETY_HOST_DEVICE inline uint64_t NoiseKey(uint64_t seed, int32_t position) {
  return RandomBits(MixBits(seed), static_cast<uint64_t>(position));
}

// Standard Gumbel noise for one token. The largest values come from uniform numbers near 0, where a float keeps the
// precision of all 64 bits. With a 24-bit uniform number, every token, however unlikely, would win once in 2^24 draws.
MOIETY_HOST_DEVICE inline float GumbelNoise(uint64_t key, int32_t token) {
  const float uniform =
      fminf(static_cast<float>(RandomBits(key, static_cast<uint64_t>(token)) | 1) * 0x1p-64F, 0x1.fffffep-1F);
  return -logf(-log1pf(-uniform));
}

// Uniform in [-1, 1), except that one value in 4,096 is tiny. Trained weights have almost as many such outliers, which
// take extra room and time in 12-bit storage.
MOIETY_HOST_DEVICE inline float UniformNoise(uint64_t key, uint64_t index) {
  const uint64_t bits = RandomBits(key, index);
  return (static_cast<float>(bits >> 40) * 0x1p-23F - 1.0F) * (bits % 4096 == 0 ? 0x1p-18F : 1.0F);
}

}  // namespace moiety
