#include "runtime/engine/suffix_table.h"

#include <algorithm>
#include <bit>

#include "kernels/noise.h"

namespace moiety {
namespace {

constexpr int64_t kEntriesPerToken = 4 * SuffixTable::kLengths.size();
constexpr int64_t kFewestEntries = 1 << 16;
constexpr int64_t kMostEntries = 1 << 23;  // 64 MiB.
constexpr uint32_t kVoteLimit = 31;

// A hash for each of kLengths. Positions before the first count as a token of their own.
std::array<uint64_t, SuffixTable::kLengths.size()> HashSuffixes(uint64_t text, std::span<const int32_t> tokens) {
  std::array<uint64_t, SuffixTable::kLengths.size()> hashes{};
  uint64_t sum = text;
  int back = 1;
  for (size_t i = 0; i < hashes.size(); ++i) {
    for (; back <= SuffixTable::kLengths[i]; ++back) {
      sum = sum * 0x9e3779b97f4a7c15ULL + (back <= std::ssize(tokens) ? tokens[tokens.size() - back] + 1 : 0);
    }
    hashes[i] = MixBits(sum);
  }
  return hashes;
}

}  // namespace

SuffixTable::SuffixTable(int64_t tokens, int vocab_size)
    : entries_(std::bit_ceil<uint64_t>(std::clamp(tokens * kEntriesPerToken, kFewestEntries, kMostEntries))),
      vocab_size_(vocab_size) {}

void SuffixTable::Add(uint64_t text, std::span<const int32_t> tokens, size_t first) {
  for (size_t position = first; position < tokens.size(); ++position) {
    const auto token = static_cast<uint32_t>(tokens[position]);
    for (const uint64_t hash : HashSuffixes(text, tokens.first(position))) {
      Entry& entry = entries_[PlaceOf(hash)];
      if (!entry.Holds(hash)) {
        entry = {.check = static_cast<uint32_t>(hash >> 32), .token = token, .votes = 1};
      } else if (entry.token == token) {
        if (entry.votes < kVoteLimit) ++entry.votes;
      } else {
        entry.disputed = 1;
        if (entry.votes > 1) {
          --entry.votes;
        } else {
          entry.token = token;
        }
      }
    }
  }
}

SuffixTable::Match SuffixTable::Find(uint64_t text, std::span<const int32_t> tokens) const {
  const auto hashes = HashSuffixes(text, tokens);
  Match match = {static_cast<int32_t>(hashes.back() % vocab_size_)};
  for (int i = 0; i < std::ssize(hashes); ++i) {
    const Entry entry = entries_[PlaceOf(hashes[i])];
    if (!entry.Holds(hashes[i])) continue;
    const int votes = std::min<int>(entry.votes, kMostVotes);
    match = {static_cast<int32_t>(entry.token), 1 + (i * kMostVotes + votes - 1) * 2 + entry.disputed};
  }
  return match;
}

}  // namespace moiety
