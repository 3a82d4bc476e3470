#include "lora/stacks.h"

#include <utility>

namespace moiety {

std::optional<int64_t> Stack::Rank(const StackShape& shape, bool reversed) const {
  if (flat()) {
    const int64_t rank = a.shape[0] / shape.experts;
    const int64_t all = rank * shape.experts;
    const auto [in, out] = reversed ? std::pair(shape.out, shape.in) : std::pair(shape.in, shape.out);
    if (rank > 0 && a.shape == Shape{all, in} && b.shape == Shape{out, all}) return rank;
  } else if (a.shape.size() == 3 && b.shape.size() == 3 && !reversed) {
    const int64_t rank = a.shape[1];
    const auto count = [&shape](const HostTensor& tensor) { return tensor.shape[0] == 1 ? 1 : shape.experts; };
    if (rank > 0 && a.shape == Shape{count(a), rank, shape.in} && b.shape == Shape{count(b), shape.out, rank}) {
      return rank;
    }
  }
  return std::nullopt;
}

std::vector<Pair> Stack::Split(const StackShape& shape, bool reversed, bool grouped_by_expert) const {
  std::vector<Pair> pairs(shape.experts);
  for (int64_t expert = 0; expert < shape.experts; ++expert) {
    Pair& pair = pairs[expert];
    if (!flat()) {
      const auto slice = [expert](const HostTensor& tensor) {
        const int64_t rows = tensor.shape[1];
        const int64_t cols = tensor.shape[2];
        return Matrix{&tensor, tensor.shape[0] == 1 ? 0 : expert * rows * cols, rows, cols, cols, 1};
      };
      pair = {slice(a), slice(b)};
      continue;
    }
    const int64_t rank = a.shape[0] / shape.experts;
    const Range own = {expert * rank, rank};
    // PEFT interleaves the experts' columns of B, though it keeps each expert's rows of A together.
    const Matrix interleaved = {&b, expert, b.shape[0], rank, b.shape[1], shape.experts};
    pair = {Matrix::Of(a).Rows(own), grouped_by_expert ? Matrix::Of(b).Cols(own) : interleaved};
    if (reversed) pair = {pair.b.Transposed(), pair.a.Transposed()};
  }
  return pairs;
}

}  // namespace moiety
