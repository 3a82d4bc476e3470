// Pools each block of a sequence's tokens into one cached entry.
#pragma once

#include <string>

#include "kernels/sparse_args.h"
#include "runtime/layers/linear.h"

namespace moiety {

// Its only state is each recent token's projection, cached by position. So a block may straddle chunks, a cached prefix
// or a rejected draft.
class Compressor {
 public:
  // Blocks of this many tokens overlap, and are many enough that an indexer chooses among their entries.
  static constexpr int kFineRatio = 4;

  Compressor(Builder& builder, const std::string& module, int ratio, int64_t width);

  // Returns the cache of entries, with those that the step's rows complete.
  PagedEntries Forward(const Step& step, Scratch scratch, View x) const;
  int64_t scratch_per_row() const { return project_.weight().out(); }

 private:
  int ratio_;
  float eps_;
  Linear project_;
  const Storage* position_bias_;
  const Storage* norm_;
  int recent_;
  int pooled_;
};

}  // namespace moiety
