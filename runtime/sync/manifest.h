// What a sender declares about a push before it sends any bytes.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "core/safetensors.h"

namespace moiety {

inline constexpr int64_t kMaxPushedTensors = 1 << 20;
inline constexpr int64_t kMaxPushedBytes = int64_t{1} << 46;

// In place of an offset: no rank of the host needs the tensor.
inline constexpr int64_t kNotNeeded = -1;

struct PushTarget {
  bool base = false;
  bool partial = false;
  bool in_place = false;
  bool unshared = false;  // No sender writes to shared memory.
  std::string adapter;
  std::string config;           // The text of adapter_config.json.
  std::string same_tensors_as;  // The id of an earlier push.

  static auto Fields(auto& self) {
    return std::tie(self.base, self.partial, self.in_place, self.unshared, self.adapter, self.config,
                    self.same_tensors_as);
  }
};

struct TensorSpec {
  std::string name;
  DType dtype = DType::kF32;
  Shape shape;
  bool delta = false;
  int64_t changed = 0;    // Of a delta: the elements sent,
  uint64_t checksum = 0;  // and the checksum of the whole tensor afterwards.

  // These need a spec that CheckSpec has passed.
  int64_t elements() const;
  int64_t index_bytes() const { return elements() > (int64_t{1} << 32) ? 8 : 4; }
  int64_t sent_bytes() const { return delta ? changed * (index_bytes() + SizeOf(dtype)) : elements() * SizeOf(dtype); }

  static auto Fields(auto& self) {
    return std::tie(self.name, self.dtype, self.shape, self.delta, self.changed, self.checksum);
  }
};

// Refuses what is out of bounds whatever the model.
Status CheckSpec(const TensorSpec& spec);

// Element (r, c) of a matrix has the index first + r * row_step + c * col_step in its tensor.
struct Indexing {
  int64_t first = 0;
  int64_t row_step = 0;
  int64_t col_step = 1;

  int64_t Of(int64_t row, int64_t col) const { return first + row * row_step + col * col_step; }
  // Of the matrix that starts at this element.
  Indexing From(int64_t row, int64_t col) const { return {Of(row, col), row_step, col_step}; }
};

// A tensor whose bytes have all come, in memory that the caller keeps alive.
struct Arrival {
  const TensorSpec* spec = nullptr;
  const std::byte* data = nullptr;  // Null if this host did not need it.
};

}  // namespace moiety
