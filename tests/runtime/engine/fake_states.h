// The recurrent states of fake::Model, kept by the rules of kernels/recurrent_args.h.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <vector>

#include "runtime/engine/page_pool.h"

namespace moiety::fake {

class States {
 public:
  struct State {
    uint64_t context = 0;
    uint64_t weights = 0;  // 0 if several computed it.
  };

  void BeginStep() {
    users_.clear();
    written_.clear();
  }

  // One sequence's rows from position `first` give the states `after`. They must find `before`.
  void Run(std::span<const int32_t> table, int page_tokens, int first, bool prefill, State before,
           std::span<const State> after) {
    const auto use = [&](int32_t page) -> std::map<int, State>& {
      users_[page].insert(table.data());
      EXPECT_GE(page, 0);
      EXPECT_TRUE(users_[page].size() == 1 || !written_.contains(page)) << "a state is written while it is shared";
      return pages_[page];
    };
    if (first > 0 && !after.empty()) {
      const State found = use(table[(first - 1) / page_tokens])[first];
      EXPECT_EQ(found.context, before.context) << "a state has moved on, or belongs to another prefix";
      EXPECT_TRUE(before.weights == 0 || found.weights == before.weights) << "a state of other weights";
    }
    const int end = first + static_cast<int>(after.size());
    for (int position = first; position < end; ++position) {
      const int entry = position / page_tokens;
      if (prefill && table[entry] == kNoPage && entry < (end - 1) / page_tokens) continue;
      written_.insert(table[entry]);
      std::map<int, State>& page = use(table[entry]);
      // Only drafts can be taken back.
      if (prefill || position == first || position % page_tokens == 0) page.clear();
      page[position + 1] = after[position - first];
    }
  }

 private:
  std::map<int32_t, std::map<int, State>> pages_;      // The states that each page can give, by their count of tokens.
  std::map<int32_t, std::set<const int32_t*>> users_;  // The tables of the step's sequences that touch each page.
  std::set<int32_t> written_;
};

}  // namespace moiety::fake
