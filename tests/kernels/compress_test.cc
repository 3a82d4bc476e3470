// The rotation of heads, and the pooling of blocks into entries.
#include <cmath>
#include <numeric>

#include "kernels/compress_args.h"
#include "tests/kernels/fixture.h"

namespace moiety::testing {
namespace {

class CompressTest : public KernelTest {
 protected:
  static constexpr float kNormEps = 0.01F;
  static constexpr int kSequences = 2;
  static constexpr int kPositions = 272;

  // Poison, with pages in any order.
  struct Cache {
    Tensor entries;
    Tensor table;
    int ratio = 1;
    int per_page = kPageSize;

    PagedEntries paged() const { return {entries.view(), table.view(), ratio, per_page}; }
    int64_t Place(int sequence, int entry) const {
      return static_cast<int64_t>(table.at(sequence, entry / per_page)) * per_page + entry % per_page;
    }
  };

  struct StepRows {
    std::vector<int32_t> sequences;
    std::vector<int32_t> positions;

    void Add(int sequence, int first, int count) {
      for (int i = 0; i < count; ++i) {
        sequences.push_back(sequence);
        positions.push_back(first + i);
      }
    }
    int size() const { return static_cast<int>(sequences.size()); }
  };

  Cache MakeCache(int width, int ratio = 1, int per_page = kPageSize) {
    const int pages = static_cast<int>(CeilDiv(kPositions, int64_t{ratio} * per_page));
    return {Poisoned(activations(), int64_t{kSequences} * pages * per_page, width),
            Ints(Shuffled(kSequences * pages), pages), ratio, per_page};
  }

  // The tensors last until the next call.
  AttentionBatch Upload(const StepRows& rows) {
    Require(device().Synchronize());
    sequences_ = Ints(rows.sequences);
    positions_ = Ints(rows.positions);
    return {.decode_rows = rows.size(), .positions = positions_.ints(), .sequences = sequences_.ints()};
  }

  static void Normalise(std::span<double> x, const Tensor* weight) {
    const double rms = std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / std::ssize(x) + kNormEps);
    for (int i = 0; i < std::ssize(x); ++i) x[i] *= (weight != nullptr ? weight->at(0, i) : 1) / rms;
  }

  static void Turn(std::span<double> head, const Tensor& rope, int position, double sign = 1) {
    const std::span<double> x = head.last(rope.cols());
    for (int64_t i = 0; i < rope.cols() / 2; ++i) {
      const double cosine = rope.at(position, i);
      const double sine = sign * rope.at(position, rope.cols() / 2 + i);
      std::tie(x[2 * i], x[2 * i + 1]) =
          std::pair(x[2 * i] * cosine - x[2 * i + 1] * sine, x[2 * i + 1] * cosine + x[2 * i] * sine);
    }
  }

  void CheckRotation(int heads, int dim, int rope_width, Layout layout) {
    const Tensor rope = Random(DType::kF32, kPositions, rope_width);
    const Tensor weight = RandomScales(dim);
    StepRows rows;
    rows.Add(1, kPositions - 1, 1);
    rows.Add(-1, 0, 1);
    rows.Add(0, 13, 9);
    const AttentionBatch batch = Upload(rows);
    for (const std::string mode : {"normed", "forwards", "backwards", "cached"}) {
      SCOPED_TRACE(absl::StrCat(heads, " heads of ", dim, ", ", mode));
      const bool cached = mode == "cached";
      const bool normed = cached || mode == "normed";
      Tensor x = Random(activations(), rows.size(), int64_t{cached ? 1 : heads} * dim, 2, layout);
      Cache cache = MakeCache(dim);
      std::vector<Row> want(cached ? cache.entries.rows() : rows.size());
      for (int r = 0; r < rows.size(); ++r) {
        if (rows.sequences[r] < 0) continue;
        Row& row = want[cached ? cache.Place(rows.sequences[r], rows.positions[r]) : r] = x.row(r);
        for (int64_t first = 0; first < x.cols(); first += dim) {
          if (normed) Normalise(std::span(row).subspan(first, dim), cached ? &weight : nullptr);
          Turn(std::span(row).subspan(first, dim), rope, rows.positions[r], mode == "backwards" ? -1 : 1);
        }
      }
      backend().RotateHeads(batch, {.x = x.view(),
                                    .head_dim = dim,
                                    .eps = normed ? kNormEps : 0,
                                    .weight = cached ? weight.view() : View{},
                                    .rope = {rope.view(), RopePairing::kAdjacent},
                                    .backwards = mode == "backwards",
                                    .cache = cached ? cache.paged() : PagedEntries{}});
      ExpectRows("heads", cached ? cache.entries : x, Tolerance(2), [&](int64_t r) { return want[r]; });
    }
  }

  // `tokens` has the rows of one sequence from `first_row`.
  static Row Pooled(const Tensor& tokens, int first_row, const Tensor& bias, int width, int entry) {
    const int ratio = static_cast<int>(bias.rows());
    const int halves = static_cast<int>(bias.cols() / width);
    Row pooled(width);
    for (int c = 0; c < width; ++c) {
      double total = 0;
      for (int half = entry == 0 ? halves - 1 : 0; half < halves; ++half) {
        for (int i = 0; i < ratio; ++i) {
          const int row = first_row + (entry + half + 1 - halves) * ratio + i;
          const double share = std::exp(tokens.at(row, bias.cols() + half * width + c) + bias.at(i, half * width + c));
          pooled[c] += share * tokens.at(row, half * width + c);
          total += share;
        }
      }
      pooled[c] /= total;
    }
    return pooled;
  }

  // Sequence 0 comes in uneven chunks. Sequence 1 also computes three positions too many, with other tokens, each time.
  void CheckPooling(int ratio, int halves, int width, int rope_width, Layout layout) {
    SCOPED_TRACE(absl::StrCat("ratio ", ratio, ", width ", width));
    const int length = kPositions - 3;
    const Tensor rope = Random(DType::kF32, kPositions, rope_width);
    const Tensor weight = RandomScales(width);
    const Tensor bias = Random(DType::kF32, ratio, int64_t{halves} * width);
    const Tensor tokens = Random(activations(), int64_t{kSequences} * kPositions, 2 * bias.cols(), 2);
    const Cache recent = MakeCache(static_cast<int>(tokens.cols()));
    Cache pooled = MakeCache(width, ratio, ratio < kPageSize ? kPageSize : 1);
    int done = 0;
    for (const int end : {1, 2, 5, 126, 128, 129, 255, length}) {
      StepRows rows;
      rows.Add(1, done, end - done + 3);
      rows.Add(-1, ratio - 1, 1);
      rows.Add(0, done, end - done);
      std::vector<int32_t> picks;
      for (int r = 0; r < rows.size(); ++r) {
        const int own = rows.sequences[r] * kPositions + rows.positions[r];
        picks.push_back(rows.sequences[r] < 0 ? -1 : rows.positions[r] < end ? own : Below(tokens.rows()));
      }
      const Tensor x = Select(tokens, picks, layout);
      backend().Compress(Upload(rows), {.x = x.view(),
                                        .position_bias = bias.view(),
                                        .weight = weight.view(),
                                        .eps = kNormEps,
                                        .rope = {rope.view(), RopePairing::kAdjacent},
                                        .recent = recent.paged(),
                                        .pooled = pooled.paged()});
      Require(device().Synchronize());
      done = end;
    }
    std::vector<Row> want(pooled.entries.rows());
    for (int sequence = 0; sequence < kSequences; ++sequence) {
      for (int entry = 0; entry < length / ratio; ++entry) {
        Row& row = want[pooled.Place(sequence, entry)] = Pooled(tokens, sequence * kPositions, bias, width, entry);
        Normalise(row, &weight);
        Turn(row, rope, entry * ratio);
      }
    }
    ExpectRows("entries", pooled.entries, Tolerance(4), [&](int64_t r) { return want[r]; });
  }

 private:
  Tensor sequences_;
  Tensor positions_;
};

TEST_P(CompressTest, HeadsAreNormalisedAndRotatedAtTheirEnds) {
  CheckRotation(9, 512, 64, Layout::kPadded);
  CheckRotation(4, 128, 128, Layout::kDense);
  CheckRotation(3, 32, 4, Layout::kDense);
  CheckRotation(5, 22, 6, Layout::kUnaligned);
}

TEST_P(CompressTest, BlocksArePooledAcrossChunksAndRejectedDrafts) {
  CheckPooling(4, 2, 512, 64, Layout::kDense);
  CheckPooling(128, 1, 512, 64, Layout::kPadded);
  CheckPooling(4, 2, 22, 6, Layout::kUnaligned);
  CheckPooling(128, 1, 1030, 8, Layout::kDense);
}

MOIETY_ON_EACH_BACKEND_AND_FORMAT(CompressTest);

}  // namespace
}  // namespace moiety::testing
