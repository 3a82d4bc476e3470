// The default for suffix drafts, which the worker and `moiety inspect` must agree on.
#pragma once

#include "runtime/options/options.h"

namespace moiety {

inline constexpr int kMostDraftTokens = 15;
inline constexpr int kUsualSuffixTokens = 3;

// The most suffix drafts for a sequence in a step. The CPU is bound by arithmetic, so there they are off unless asked
// for.
inline int SuffixTokens(const EngineOptions& options, bool on_gpu) {
  return options.num_speculative_tokens > 0 ? 0 : options.suffix_tokens.value_or(on_gpu ? kUsualSuffixTokens : 0);
}

}  // namespace moiety
