// Splits a stack, which is a pair of tensors with the factors of all of a layer's routed experts, into a pair for each.
#pragma once

#include <optional>
#include <vector>

#include "lora/adapter.h"

namespace moiety {

// The number of experts, and the shape of the matrix that is adapted in each.
struct StackShape {
  int64_t experts = 0;
  int64_t out = 0;
  int64_t in = 0;
};

// For E experts and LoRA rank r, either A [E, r, in] and B [E, out, r], where a leading 1 means that all experts share
// the factor; or PEFT's flat form, A [E * r, in] and B [out, r * E].
struct Stack {
  const HostTensor& a;
  const HostTensor& b;

  bool flat() const { return a.shape.size() == 2; }
  // The LoRA rank, if the tensors fit `shape`. With `reversed`, flat tensors have `in` and `out` swapped, as older PEFT
  // saved them.
  std::optional<int64_t> Rank(const StackShape& shape, bool reversed) const;
  // The tensors must fit. Scales are left unset.
  std::vector<Pair> Split(const StackShape& shape, bool reversed, bool grouped_by_expert) const;
};

}  // namespace moiety
