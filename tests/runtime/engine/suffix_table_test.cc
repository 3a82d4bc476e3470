#include "runtime/engine/suffix_table.h"

#include <gtest/gtest.h>

#include <set>

#include "kernels/noise.h"
#include "tests/runtime/engine/dice.h"

namespace moiety {
namespace {

using Tokens = std::vector<int32_t>;

TEST(SuffixTableTest, TheLongestSuffixDecidesAndThenTheMajority) {
  SuffixTable table(0, 100);
  const uint64_t text = MixBits(1);
  for (const Tokens& tokens : {Tokens{1, 2, 3, 4, 50}, {9, 9, 3, 4, 60}, {8, 8, 3, 4, 60}, {7, 7, 3, 4, 60}}) {
    table.Add(text, tokens, 1);
  }
  const SuffixTable::Match longest = table.Find(text, Tokens{0, 1, 2, 3, 4});
  const SuffixTable::Match majority = table.Find(text, Tokens{0, 0, 3, 4});
  EXPECT_EQ(longest.token, 50);
  EXPECT_EQ(majority.token, 60);
  EXPECT_EQ(std::set({0, longest.kind, majority.kind}).size(), 3);
  EXPECT_EQ(table.Find(text, Tokens{5}).kind, 0);
  EXPECT_EQ(table.Find(MixBits(2), Tokens{1, 2, 3, 4}).kind, 0);
}

TEST(SuffixTableTest, AFullTableKnowsTheLatestTextAndGivesOnlyValidTokens) {
  constexpr int kVocabulary = 150'000;
  SuffixTable table(0, kVocabulary);
  Dice dice(0);
  Tokens tokens(2000);
  uint64_t text = 0;
  for (int round = 1; round <= 40; ++round) {
    for (int32_t& token : tokens) token = dice.Below(kVocabulary);
    text = MixBits(round);
    table.Add(text, tokens, 1);
  }
  int right = 0;
  for (size_t end = 1; end < tokens.size(); ++end) {
    const auto context = std::span(tokens).first(end);
    right += table.Find(text, context).token == tokens[end] ? 1 : 0;
    const SuffixTable::Match unknown = table.Find(MixBits(99), context);
    EXPECT_TRUE(unknown.kind == 0 && unknown.token >= 0 && unknown.token < kVocabulary);
  }
  EXPECT_GT(right, 1980);
}

}  // namespace
}  // namespace moiety
