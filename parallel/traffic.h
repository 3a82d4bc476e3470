// Counts what a rank hands to its communicators.
#pragma once

#include <cstdint>
#include <memory>

#include "parallel/communicator.h"

namespace moiety {

struct Traffic {
  int64_t collectives = 0;
  int64_t sent_bytes = 0;  // To other ranks. For sums and gathers, the least that any algorithm sends.
};

// `traffic` must outlive the result. A graph's calls count when it is captured, not when it is replayed.
std::unique_ptr<Communicator> CountTraffic(std::unique_ptr<Communicator> inner, Traffic& traffic);

}  // namespace moiety
