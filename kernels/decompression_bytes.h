// The scratch memory for decompressing latent attention's keys and values, which memory estimates must count too.
#pragma once

#include <cstdint>

namespace moiety {

// A long prefill takes as much as its queries would on the compressed cache, and at least this.
inline constexpr int64_t kLeastDecompressionBytes = int64_t{192} << 20;

}  // namespace moiety
