// Factors that hold every routed expert of a layer in one tensor.
#pragma once

#include <optional>
#include <vector>

#include "lora/adapter.h"

namespace moiety {

// One expert's matrix, and how many there are.
struct StackShape {
  int64_t experts = 0;
  int64_t out = 0;
  int64_t in = 0;
};

// A [E, r, in] and B [E, out, r], where a leading 1 means shared; or PEFT's A [E * r, in] and B [out, r * E].
struct Stack {
  const HostTensor& a;
  const HostTensor& b;

  bool flat() const { return a.shape.size() == 2; }
  // The rank, if the tensors fit. `reversed` is old PEFT's orientation of flat tensors, with `in` and `out` swapped.
  std::optional<int64_t> Rank(const StackShape& shape, bool reversed) const;
  // The tensors must fit. Scales are left unset.
  std::vector<Pair> Split(const StackShape& shape, bool reversed, bool grouped_by_expert) const;
};

}  // namespace moiety
