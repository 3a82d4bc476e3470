#include "tests/kernels/attention_history.h"

namespace moiety::testing {

History ShortHistory() {
  return {{},
          {.prefill = {{0, 1}, {1, 15}, {2, 16}, {3, 17}}},
          {.decode = {0, 1, 2, 3}},
          {.decode = {3, -1, 4, 1}, .prefill = {{0, 70}, {2, 5}}},
          {.decode = {0}, .prefill = {{5, 131}, {3, 1}, {2, 43}}},
          {.decode = {5, 4, 3, 2, 1, 0, -1, -1, -1}},
          {.decode = {-1}}};
}

History LongHistory(int length) {
  return {{.prefill = {{0, length / 2 + 3}, {1, 127}}},
          {.decode = {1}, .prefill = {{0, length / 2}, {2, 256}}},
          {.decode = {0}},
          {.decode = {2, 0, 1, -1}, .prefill = {{3, 2}}},
          {.decode = {1, 3}, .prefill = {{0, 9}}}};
}

History WideHistory() {
  History history(3);
  for (int s = 0; s < 70; ++s) history[0].prefill.push_back({s, 1 + s * 7 % 40});
  history[1].decode = history[2].decode = Iota(70);
  return history;
}

History CrowdedHistory() {
  History history(3);
  for (int s = 0; s < 600; ++s) history[0].prefill.push_back({s, s % 170 == 5 ? 2100 : 1 + s * 7 % 40});
  history[1].decode = history[2].decode = Iota(600);
  history[2].decode[300] = -1;
  return history;
}

std::vector<int> LengthsOf(const History& history) {
  std::vector<int> lengths;
  const auto add = [&](int sequence, int rows) {
    if (sequence >= std::ssize(lengths)) lengths.resize(sequence + 1);
    if (sequence >= 0) lengths[sequence] += rows;
  };
  for (const Step& step : history) {
    for (const Fork& fork : step.forks) add(fork.sequence, fork.pages * kPageSize);
    for (const int sequence : step.decode) add(sequence, 1);
    for (const Chunk& chunk : step.prefill) add(chunk.sequence, chunk.rows);
  }
  return lengths;
}

History DraftHistory() {
  return {{.prefill = {{0, 14}, {1, 158}, {2, 3}}},
          {.decode = {0, 0, 0, 0, 1, 1, 1, -1, 3, 3}},
          {.decode = {1, 1, -1, -1, 0, 0, 0}, .prefill = {{2, 20}}}};
}

History SharedHistory(Rig& rig, int pages) {
  constexpr int kSequences = 45;
  History history = {{.prefill = {{0, pages * kPageSize + 5}, {1, 200}, {3, 300}}},
                     {.forks = {{2, 0, pages / 3}}, .prefill = {{2, pages / 2 * kPageSize}}},
                     {},
                     {.decode = rig.Shuffled(kSequences)},
                     {.prefill = {{3, 20}}}};
  for (int s = 4; s < kSequences; ++s) {
    const int parent = s < 26 ? 0 : s < 36 ? 2 : 1;
    const int most = parent == 0 ? pages : parent == 1 ? 12 : pages / 3 + pages / 2;
    history[2].forks.push_back({s, parent, s % 7 == 0 ? 1 + rig.Below(most) : most});
    if (s % 2 == 0) history[2].prefill.push_back({s, s == 10 ? 400 : 1 + rig.Below(40)});
  }
  for (const int s : rig.Shuffled(kSequences))
    history[4].decode.insert(history[4].decode.end(), 1 + s % 3, s == 3 ? -1 : s);
  return history;
}

}  // namespace moiety::testing
