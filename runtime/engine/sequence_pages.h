// The KV cache's own record of one sequence. It is stored in the Sequence, but only KvCache can read or change it.
#pragma once

#include <cstdint>
#include <vector>

#include "runtime/engine/page_pool.h"

namespace moiety {

class SequencePages {
 private:
  friend class KvCache;

  // The sequence's page table in one pool: entry i is the page that holds its i-th page of tokens.
  struct Table {
    std::vector<int32_t> pages;
    int first_held = 0;     // Entries before this one have left the sliding window, and their pages were released.
    int sent_to_ranks = 0;  // The ranks' copies of the table have the entries before this one.

    int size() const { return static_cast<int>(pages.size()); }
  };

  std::vector<Table> tables_;  // One for each pool while the sequence runs, and otherwise empty.

  // Whether its pages go into the prefix cache. A commit ends that, since later pages would mix two versions.
  bool publishes_ = false;
  int published_ = 0;  // The token positions before this one are in the prefix cache.
  int promised_ = 0;   // It will publish the positions before this one, so others with its prefix wait for them.
  // The prefix boundary at which its prompt diverges from a cached one. The sliding window before that position is
  // evicted last, since other prompts may diverge there too.
  int divergence_ = 0;

  PageKey root_key_;           // Stands for the weights that the keys below were made for.
  std::vector<PageKey> keys_;  // The prefix-cache keys of its first pages, computed as they are needed.
};

}  // namespace moiety
