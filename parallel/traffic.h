// Counts the collectives that a rank takes part in and the bytes that it sends, for `moiety generate --report`.
#pragma once

#include <cstdint>
#include <memory>

#include "parallel/communicator.h"

namespace moiety {

struct Traffic {
  int64_t collectives = 0;
  int64_t sent_bytes = 0;  // To other ranks only. A sum or gather counts as the least that any algorithm could send.
  int64_t sent_bytes_between_hosts = 0;  // The part of those that is for ranks on other hosts.
};

// Wraps `inner` so that every call adds to `traffic`, which must outlive the result. The calls in a CUDA graph are
// counted when it is captured, not each time that it is replayed. Each run of `ranks_per_host` members is one host.
std::unique_ptr<Communicator> CountTraffic(std::unique_ptr<Communicator> inner, int ranks_per_host, Traffic& traffic);

}  // namespace moiety
