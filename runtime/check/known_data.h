// Data that any rank can compute from a key, so that the receiver knows what should have arrived.
#pragma once

#include <cstdint>
#include <string>

#include "kernels/device.h"

namespace moiety {

// A short run of bytes that repeats for ever. Its length has a prime factor, so a piece that lands in the wrong place
// shows.
class KnownData {
 public:
  static KnownData Bytes(uint64_t key);
  // The sum of `count` runs of -1, 0 and 1, with the keys from `first_key` on. Up to 256 add exactly in BF16.
  static KnownData Terms(DType dtype, uint64_t first_key, int count);

  // `bytes` of it, from `offset`.
  std::string Slice(int64_t offset, int64_t bytes) const;
  // These two take dense device memory, which no queued work may be using.
  Status Write(View to, Device& device) const;
  // `source` completes the error's "wrong data from ...".
  Status Expect(View got, Device& device, const std::string& source) const;

 private:
  std::string period_;
};

}  // namespace moiety
