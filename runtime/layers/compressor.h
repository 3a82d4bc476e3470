// The compressor of compressed attention: it pools each block of a sequence's tokens into one cached entry.
#pragma once

#include <string>

#include "kernels/sparse_args.h"
#include "runtime/layers/linear.h"

namespace moiety {

// It keeps no running sum. Instead it caches the projections of recent tokens by position, and pools a block when its
// last token arrives. So a block may span two prefill chunks, the end of a cached prefix or a rejected draft.
class Compressor {
 public:
  // An entry has `width` values.
  Compressor(Builder& builder, const std::string& module, const CompressedConfig& attention, int64_t width);

  // Caches an entry for each block that the step's tokens complete, and returns the cache of all entries.
  PagedEntries Forward(const Step& step, Scratch scratch, View x) const;
  int64_t scratch_per_row() const { return project_.weight().out(); }

 private:
  int ratio_;
  float eps_;
  int rope_;
  Linear project_;
  const Storage* position_bias_;
  const Storage* norm_;
  int recent_cache_;
  int pooled_cache_;
};

}  // namespace moiety
