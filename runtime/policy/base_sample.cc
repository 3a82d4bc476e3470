#include "runtime/policy/base_sample.h"

#include <algorithm>
#include <unordered_set>

namespace moiety {

BaseSample JoinRankSamples(const SamplePlan& plan, const std::vector<RankSample>& ranks) {
  BaseSample sample{.lowest = std::vector<float>(plan.size()), .highest = std::vector<float>(plan.size())};
  int64_t joined = 0;
  for (const RankSample& rank : ranks) {
    int64_t next = 0;
    for (const Range& range : rank.ranges) {
      std::copy_n(rank.lowest.begin() + next, range.size, sample.lowest.begin() + range.begin);
      std::copy_n(rank.highest.begin() + next, range.size, sample.highest.begin() + range.begin);
      next += range.size;
    }
    joined += next;
  }
  MOIETY_CHECK(joined == plan.size(), "the ranks hold ", joined, " of ", plan.size(), " sampled weights");
  return sample;
}

StatusOr<PlacedSample> PlaceSample(const ParameterTable& table, const SamplePlan& plan, const BaseSample& sample,
                                   const std::vector<HostTensor>& tensors) {
  PlacedSample placed;
  placed.lowest.reserve(plan.size());
  placed.highest.reserve(plan.size());
  Coverage coverage(table);           // Refuses a repeated tensor.
  std::unordered_set<int64_t> named;  // Matrices, by where their samples begin.
  for (const HostTensor& tensor : tensors) {
    ASSIGN_OR_RETURN(const Resolution resolution, table.Resolve(tensor.name, tensor.dtype, tensor.shape));
    RETURN_IF_ERROR(coverage.Add(tensor.name, resolution));
    int64_t& count = placed.counts.emplace_back();
    for (const Piece& piece : resolution.pieces) {
      const Range range = plan.RangeOf(piece.parameter, piece.expert);
      if (range.size == 0) continue;
      for (const SampleLine& line : plan.lines(piece.parameter)) {
        placed.runs.push_back({.first = piece.offset + line.row * piece.row_step + line.col * piece.col_step,
                               .step = line.vertical ? piece.row_step : piece.col_step,
                               .count = line.count});
      }
      const auto append = [&](const std::vector<float>& from, std::vector<float>& to) {
        to.insert(to.end(), from.begin() + range.begin, from.begin() + range.end());
      };
      append(sample.lowest, placed.lowest);
      append(sample.highest, placed.highest);
      count += range.size;
      named.insert(range.begin);
    }
  }
  for (int index = 0; index < std::ssize(table.parameters()); ++index) {
    const Parameter& parameter = table.parameters()[index];
    for (int expert = 0; expert < std::max(parameter.experts, 1); ++expert) {
      const Range range = plan.RangeOf(index, expert);
      if (range.size > 0 && !named.contains(range.begin)) placed.absent.push_back(parameter.NameOf(expert));
    }
  }
  return placed;
}

}  // namespace moiety
