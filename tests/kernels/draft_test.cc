#include <cstring>

#include "kernels/draft_args.h"
#include "tests/kernels/fixture.h"

namespace moiety::testing {
namespace {

class DraftTest : public KernelTest {};

// Each sequence has a random number of right drafts, and a limit that may cut them short.
TEST_P(DraftTest, ASequenceGoesOnWhileItsDraftsAreRight) {
  constexpr int kCount = 70;
  constexpr int kDrafts = 3;
  constexpr uint64_t kSeed = 0x123456789abcdef;
  constexpr int kRows = kDrafts + 1;
  const std::vector<int32_t> slots = Shuffled(kCount);
  std::vector<DraftSequence> sequences;
  std::vector<int32_t> before(kCount * (kDrafts + 2));
  std::vector<int32_t> right;
  std::vector<int32_t> counts;
  for (int i = 0; i < kCount; ++i) {
    int32_t* state = &before[slots[i] * (kDrafts + 2)];
    state[0] = 1 + Below(500);
    for (int row = 0; row < kRows; ++row) state[1 + row] = 100 * i + row;
    const int room = Below(2 * kRows);
    sequences.push_back({i % 9 == 8 ? -1 : slots[i], i * kRows, kRows, state[0] + room, i * kRows});
    right.push_back(Below(kRows));
    counts.push_back(i % 9 == 8 ? 0 : std::min(right[i] + 1, room));
  }
  const auto drawn = [&](int i, int round) { return round < right[i] ? 100 * i + round + 1 : 100 * i + 50; };

  const auto ints = [this](int count, int32_t value) { return Ints(std::vector<int32_t>(count, value)); };
  const Tensor described = Structs(sequences);
  const Tensor samples = Structs(std::vector<SampleRow>(kCount * kRows));
  const Tensor draft_samples = Structs(std::vector<SampleRow>(kCount));
  Tensor state = Ints(before);
  Tensor seeds = Structs(std::vector<uint64_t>(kCount, kSeed));
  Tensor got_counts = ints(kCount * kRows, 0);
  std::vector<int32_t> tokens(kCount * kRows);
  for (int row = 0; row < kCount * kRows; ++row) tokens[row] = drawn(row / kRows, row % kRows);
  const Tensor sampled = Ints(tokens);
  const Tensor last_rows = ints(kCount, 9);
  std::vector<Tensor> step;  // Tokens, positions, sequences and next tokens.
  std::vector<Tensor> deeper;
  for (const int32_t value : {0, 0, -1, 0}) step.push_back(ints(kCount * kRows, value));
  for (const int32_t value : {9, 9, 9}) deeper.push_back(ints(kCount, value));
  DraftArgs args = {.count = kCount,
                    .sequences = described.view().as<DraftSequence>(),
                    .step = {step[0].ints(), step[1].ints(), step[2].ints()},
                    .samples = samples.view().as<SampleRow>(),
                    .sampled = sampled.ints(),
                    .counts = got_counts.ints(),
                    .drafts = kDrafts,
                    .state = state.ints(),
                    .seeds = seeds.view().as<uint64_t>(),
                    .next_tokens = step[3].ints(),
                    .last_rows = last_rows.ints(),
                    .draft_samples = draft_samples.view().as<SampleRow>(),
                    .deeper = {deeper[0].ints(), deeper[1].ints(), deeper[2].ints()}};
  backend().Draft(args);
  args.phase = DraftPhase::kAccept;
  for (args.round = 0; args.round < kRows; ++args.round) backend().Draft(args);
  args.phase = DraftPhase::kAdvance;
  backend().Draft(args);
  const Tensor proposed = ints(kCount, 7);
  args.phase = DraftPhase::kPropose;
  for (args.round = 0; args.round < kDrafts; ++args.round) {
    device().Copy(proposed.view(), deeper[0].view());
    backend().Draft(args);
  }

  std::vector<int32_t> after = before;
  std::vector<int32_t> positions(kCount * kRows);
  std::vector<int32_t> next_tokens(kCount * kRows);
  std::vector<uint64_t> seeds_after(kCount, kSeed);
  std::vector<int32_t> deepest(kCount, -1);
  std::vector<int32_t> counts_by_row(kCount * kRows);
  for (int i = 0; i < kCount; ++i) {
    counts_by_row[i * kRows] = counts[i];
    int32_t* mine = &after[slots[i] * (kDrafts + 2)];
    for (int row = 0; row < counts[i]; ++row) {
      positions[i * kRows + row] = mine[0]++;
      next_tokens[i * kRows + row] = mine[1] = drawn(i, row);
      seeds_after[slots[i]] = SeedAfter(seeds_after[slots[i]], mine[0], mine[1]);
    }
    if (counts[i] == 0) continue;
    std::fill_n(mine + 2, kDrafts, 7);
    if (mine[0] + kDrafts - 1 < sequences[i].limit) deepest[i] = slots[i];
  }
  ExpectInts("counts", got_counts, counts_by_row);
  ExpectInts("state", state, after);
  std::vector<int32_t> seed_words(2 * kCount);
  std::memcpy(seed_words.data(), seeds_after.data(), kCount * sizeof(uint64_t));
  ExpectInts("seeds", seeds, seed_words);
  ExpectInts("positions", step[1], positions);
  ExpectInts("next tokens", step[3], next_tokens);
  ExpectInts("sequences of the head's next pass", deeper[2], deepest);
}

MOIETY_ON_EACH_BACKEND(DraftTest);

}  // namespace
}  // namespace moiety::testing
