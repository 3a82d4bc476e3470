// The scheduler's record of a request and its samples.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "runtime/engine/adapter_lease.h"
#include "runtime/engine/page_pool.h"
#include "runtime/engine/request.h"

namespace moiety {

struct Job;
struct Sequence;

// A sequence's pages in one pool, by their place in the sequence.
struct HeldPages {
  std::vector<int32_t> ids;
  int first = 0;      // Those before it have left the window, and are no longer held.
  int announced = 0;  // Those before it are in the ranks' page tables.

  int end() const { return static_cast<int>(ids.size()); }
};

// One sample scores the prompt. Those that start on the same weights wait for that, and then share its pages.
struct PromptScores {
  const Sequence* scorer = nullptr;  // Null once they are complete.
  std::vector<float> logprobs;
  std::vector<int32_t> top_tokens;
  std::vector<float> top_logprobs;
};

// One sample. It waits, runs, may be sent back to wait, and finishes.
struct Sequence {
  Job* job = nullptr;
  SamplingParams sampling;
  std::vector<int32_t> tokens;  // The prompt, then what has come back from the device.
  int end = 0;                  // The most tokens it may reach.
  int pending = 0;  // Steps in flight that sample for it. Each yields a token, and with drafts perhaps more.
  bool started = false;
  bool finished = false;

  // While it runs.
  int slot = -1;
  int planned = 0;               // Positions that are cached, or sure to be computed by a launched step.
  std::vector<HeldPages> pages;  // By pool.
  bool drafted = false;          // The device has drafts for it.
  std::shared_ptr<SlotLease> adapter_slot;
  int run = 0;  // Counts the times it has lost its pages, so that a step in flight can tell.

  // Its positions before `published` are in the prefix cache, and others wait for those before `promised`.
  bool publishes = false;
  int published = 0;
  int promised = 0;
  int shared = 0;  // The cut at which it left an earlier sequence, as others may.
  PageKey root;
  std::vector<PageKey> keys;  // Of its first pages, under `root`.

  std::shared_ptr<PromptScores> scores;  // Until its first token.
  int restarts = 0;                      // Of its prefill, by commits that keep caches.
  int first_run = 0;                     // What earlier runs computed does not count.
  int routed = 0;                        // Positions whose routes have gone into an output.
  Output output;                         // Not yet delivered.

  bool running() const { return slot >= 0; }
  int known() const { return static_cast<int>(tokens.size()); }
  bool scoring() const { return scores && scores->scorer == this; }
  // A token on its way counts.
  bool has_token() const;
};

// The ticket, and the position under it. Jobs are served in this order.
using JobKey = std::pair<uint64_t, int>;

struct Job {
  JobKey key;
  Request request;
  std::shared_ptr<OutputSink> sink;
  std::shared_ptr<AdapterLease> adapter;

  int group = -1;
  std::vector<Sequence> samples;  // Made when it gets a group.
  int unfinished = 0;
  bool started = false;
  int steps_without_slot = 0;
  std::shared_ptr<PromptScores> scores;  // On the current weights.

  int prompt_length() const { return static_cast<int>(request.prompt_token_ids.size()); }
};

inline bool Sequence::has_token() const { return known() + pending > job->prompt_length(); }

}  // namespace moiety
