// Weight matrices as kernels read them.
#pragma once

#include "core/view.h"

namespace moiety {

// `count` matrices [out, in], dense and one after the other, in the checkpoint's own order; y = W x.
// The format is `values.dtype`: BF16, or on the CPU also F32.
struct Weight {
  View values;  // [count * out, in]
  int64_t count = 1;

  explicit operator bool() const { return static_cast<bool>(values); }
  int64_t out() const { return values.rows / count; }
  int64_t in() const { return values.cols; }
};

}  // namespace moiety
