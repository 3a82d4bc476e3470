#include "runtime/policy/sample_plan.h"

#include <algorithm>
#include <random>

namespace moiety {
namespace {

constexpr int kLinesPerExpert = 8;
// Lines are as long as this budget for all routed experts allows, within the two bounds.
constexpr int64_t kExpertElements = 1 << 20;
constexpr int64_t kShortestLine = 8;
constexpr int64_t kLongestLine = 128;

int64_t ExpertLineLength(const ParameterTable& table) {
  int64_t matrices = 1;
  for (const Parameter& parameter : table.parameters())
    matrices += parameter.role == Role::kScales ? 0 : parameter.experts;
  return std::clamp(kExpertElements / (kLinesPerExpert * matrices), kShortestLine, kLongestLine);
}

// Lines begin at the start of a stored element.
std::vector<SampleLine> ChooseLines(const Parameter& parameter, int64_t expert_line_length, std::mt19937_64& random) {
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % static_cast<uint64_t>(limit)); };
  const int64_t rows = parameter.total_rows();
  const int64_t cols = parameter.total_cols();
  const int inputs = InputsPerElement(parameter.format());
  std::vector<SampleLine> lines;
  if (parameter.experts == 0) {
    lines.push_back({.row = below(rows), .count = cols * inputs});
    if (rows > 1) lines.push_back({.col = below(cols) * inputs, .count = rows, .vertical = true});
    return lines;
  }
  const int64_t length = std::min(expert_line_length / inputs, cols);
  lines.reserve(kLinesPerExpert);
  for (int i = 0; i < kLinesPerExpert; ++i)
    lines.push_back({.row = below(rows), .col = below(cols - length + 1) * inputs, .count = length * inputs});
  return lines;
}

}  // namespace

SamplePlan::SamplePlan(const ParameterTable& table) : entries_(table.parameters().size()) {
  const int64_t expert_line_length = ExpertLineLength(table);
  for (int index = 0; index < std::ssize(entries_); ++index) {
    const Parameter& parameter = table.parameters()[index];
    if (parameter.role == Role::kScales || table.InDraftHead(index)) continue;
    std::seed_seq seed(parameter.name.begin(), parameter.name.end());
    std::mt19937_64 random(seed);
    Entry& entry = entries_[index];
    entry.lines = ChooseLines(parameter, expert_line_length, random);
    entry.first_matrix.begin = size_;
    for (const SampleLine& line : entry.lines) entry.first_matrix.size += line.count;
    size_ += entry.first_matrix.size * std::max(parameter.experts, 1);
  }
}

Range SamplePlan::RangeOf(int parameter, int expert) const {
  const Range first = entries_[parameter].first_matrix;
  return {first.begin + expert * first.size, first.size};
}

}  // namespace moiety
