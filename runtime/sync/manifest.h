// What a sender declares about a push before it sends any bytes.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/safetensors.h"

namespace moiety {

inline constexpr int64_t kMaxPushedTensors = 1 << 20;
inline constexpr int64_t kMaxPushedBytes = int64_t{1} << 46;

// In place of an offset: no rank of the host needs the tensor.
inline constexpr int64_t kNotNeeded = -1;

// What a push replaces, and how.
struct PushTarget {
  bool base = false;      // The base weights, or else the adapter named below.
  bool partial = false;   // Base weights that are left out keep their values.
  bool in_place = false;  // Base weights are overwritten batch by batch, instead of being staged first.
  bool unshared = false;  // No sender writes to shared memory.
  std::string adapter;
  std::string config;           // The text of adapter_config.json.
  std::string same_tensors_as;  // The id of an earlier push, whose list of tensors this one repeats.
};

struct TensorSpec {
  std::string name;
  DType dtype = DType::kF32;
  Shape shape;
  bool delta = false;
  int64_t changed = 0;    // For a delta: the number of elements sent.
  uint64_t checksum = 0;  // For a delta: the checksum of the whole tensor once it is applied.

  // These need a spec that CheckSpec has passed.
  int64_t elements() const;
  int64_t index_bytes() const { return elements() > (int64_t{1} << 32) ? 8 : 4; }
  int64_t sent_bytes() const { return delta ? changed * (index_bytes() + SizeOf(dtype)) : elements() * SizeOf(dtype); }
};

// Refuses a name, shape or size that no model could have.
Status CheckSpec(const TensorSpec& spec);

// Element (r, c) of a matrix has the index first + r * row_step + c * col_step in its tensor.
struct Indexing {
  int64_t first = 0;
  int64_t row_step = 0;
  int64_t col_step = 1;

  int64_t Of(int64_t row, int64_t col) const { return first + row * row_step + col * col_step; }
  // The indexing of the submatrix that starts at this element.
  Indexing From(int64_t row, int64_t col) const { return {Of(row, col), row_step, col_step}; }
};

// A tensor whose bytes have all arrived, in memory that the caller keeps alive.
struct Arrival {
  const TensorSpec* spec = nullptr;
  const std::byte* data = nullptr;  // Null if this host did not need it.
};

}  // namespace moiety
