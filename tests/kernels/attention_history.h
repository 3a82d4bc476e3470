// Sequences of steps that fill an attention layer's cache in different ways.
#pragma once

#include <vector>

#include "tests/kernels/fixture.h"

namespace moiety::testing {

// The next `rows` positions of a sequence.
struct Chunk {
  int sequence = 0;
  int rows = 0;
};

// A new sequence that starts from the first pages of another.
struct Fork {
  int sequence = 0;
  int parent = 0;
  int pages = 0;
};

struct Step {
  std::vector<Fork> forks;
  std::vector<int> decode;  // Sequences; -1 pads.
  std::vector<Chunk> prefill;
};

using History = std::vector<Step>;

// Chunks that start and end inside pages, beside decode rows and padding.
History ShortHistory();
// Two steps that prefill `length` positions of one sequence, among short ones.
History LongHistory(int length);
// A batch of 70 short sequences.
History WideHistory();
// More decode rows than one launch takes on a GPU, a few of them far longer than the rest.
History CrowdedHistory();
// As when drafts are verified: decode rows at consecutive positions, some across the end of a page.
History DraftHistory();
// Samples of three prompts, the third of which starts like the first, in a random order among other rows. They share
// prefixes of many lengths, and then go on for a few tokens or for many pages.
History SharedHistory(Rig& rig, int pages);

// The length of each sequence after the last step.
std::vector<int> LengthsOf(const History& history);

}  // namespace moiety::testing
