#include "parallel/topology.h"

#include <algorithm>

namespace moiety {

StatusOr<Topology> Topology::Make(int rank, int ranks, int tp_size, int dp_size, bool expert_parallel) {
  if (tp_size < 0 || dp_size < 0) return Invalid("--tensor-parallel-size and --data-parallel-size must be positive");
  if (tp_size == 0) tp_size = std::max(1, ranks / std::max(1, dp_size));
  if (dp_size == 0) dp_size = std::max(1, ranks / tp_size);
  if (const int64_t wanted = int64_t{tp_size} * dp_size; wanted != ranks) {
    return Invalid("--tensor-parallel-size ", tp_size, " x --data-parallel-size ", dp_size, " needs ", wanted,
                   " ranks, but the job has ", ranks, "; change the flags, or start it with `mpirun -n ", wanted, "`");
  }
  return Topology{rank, tp_size, dp_size, expert_parallel};
}

StatusOr<Range> Topology::Share(int64_t size, const std::string& what) const {
  if (size % tp_size != 0) {
    return Invalid(what, " (", size, ") does not divide among ", tp_size,
                   " tensor-parallel ranks; change --tensor-parallel-size");
  }
  return Range{size / tp_size * tp_rank(), size / tp_size};
}

StatusOr<Range> Topology::ShareOrRepeat(int64_t heads, const std::string& what) const {
  if (heads < tp_size && tp_size % heads == 0) return Range{tp_rank() / (tp_size / heads), 1};
  return Share(heads, what);
}

Range Topology::ShareUnevenly(int64_t size) const {
  const int64_t share = CeilDiv(size, tp_size);
  const int64_t begin = std::min(size, share * tp_rank());
  return {begin, std::min(share, size - begin)};
}

}  // namespace moiety
