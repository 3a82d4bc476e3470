// Counts the collectives that a rank takes part in and the bytes that it sends, for `moiety generate --report`.
#pragma once

#include <cstdint>
#include <memory>

#include "parallel/communicator.h"

namespace moiety {

struct Traffic {
  int64_t collectives = 0;
  int64_t sent_bytes = 0;  // To other ranks only. A sum or gather counts as the least that any algorithm could send.
};

// Wraps `inner` so that every call adds to `traffic`, which must outlive the result. The calls in a CUDA graph are
// counted when it is captured, not each time that it is replayed.
std::unique_ptr<Communicator> CountTraffic(std::unique_ptr<Communicator> inner, Traffic& traffic);

}  // namespace moiety
