// Random logits, and what sampling them should give, computed in double precision.
#pragma once

#include <vector>

#include "tests/kernels/fixture.h"

namespace moiety::testing {

// With `ties`, logits come in multiples of `step`. Some are always -inf.
Tensor RandomLogits(Rig& rig, int rows, int vocabulary, bool ties, Layout layout, double step = 1);

Row LogSoftmax(Row logits);
Row Divided(Row logits, double divisor);
// Log-probabilities after the three cuts. `slack` widens those that rounding can move.
Row Truncate(Row logits, const SamplingParams& params, double slack);
// The first `count` tokens, best first, with ties going to the lower id.
std::vector<int32_t> Best(const Row& values, int count);

// One sequence's rows of SampleArgs::seen, biases and counts.
struct TokenHistory {
  std::vector<bool> seen;
  std::vector<TokenBias> biases;
  Row counts;
};

struct Draw {
  int token = 0;
  Row logprobs;  // Of every token, under the row's mode.
  Row ranking;   // What orders the alternatives.
};

Draw ReferenceDraw(const Row& logits, const SampleRow& row, const TokenHistory& history, double slack);

}  // namespace moiety::testing
