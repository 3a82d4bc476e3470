// Counter-based random numbers that every back end computes alike.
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

// Draw `index` of the stream `key`.
MOIETY_HOST_DEVICE inline uint64_t RandomBits(uint64_t key, uint64_t index) {
  return MixBits(key + (index + 1) * 0x9e3779b97f4a7c15ULL);
}

MOIETY_HOST_DEVICE inline uint64_t NoiseKey(uint64_t seed, int32_t position) {
  return RandomBits(MixBits(seed), static_cast<uint64_t>(position));
}

// The winning draws are the small exponentials, so those keep all 64 bits: with 24, each of a large vocabulary's
// hopeless tokens would win once in 2^24 draws.
MOIETY_HOST_DEVICE inline float GumbelNoise(uint64_t key, int32_t token) {
  const float uniform =
      fminf(static_cast<float>(RandomBits(key, static_cast<uint64_t>(token)) | 1) * 0x1p-64F, 0x1.fffffep-1F);
  return -logf(-log1pf(-uniform));
}

// Uniform in [-1, 1).
MOIETY_HOST_DEVICE inline float UniformNoise(uint64_t key, uint64_t index) {
  return static_cast<float>(RandomBits(key, index) >> 40) * 0x1p-23F - 1.0F;
}

}  // namespace moiety
