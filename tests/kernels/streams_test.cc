// Hyper-connections.
#include <cmath>
#include <numeric>

#include "kernels/stream_args.h"
#include "tests/kernels/fixture.h"

namespace moiety::testing {
namespace {

class StreamsTest : public KernelTest {
 protected:
  static constexpr float kRmsEps = 0.01F;
  static constexpr float kMixEps = 0.02F;
  static constexpr int kRounds = 3;  // Too few to converge, so a missing one shows.

  struct Case {
    int rows = 0;
    int hidden = 0;
    int streams = 4;
    bool first = false;
    bool last = false;
    Layout layout = Layout::kDense;
  };

  struct Operands {
    Tensor update, streams, joins, fn, base, scale, weight, out;
  };

  Operands Make(const Case& c) {
    const int n = c.streams;
    const int mixes = c.last ? n : n * (n + 2);
    return {Random(activations(), c.rows, c.hidden, 1, c.layout),
            Random(DType::kF32, c.rows, int64_t{n} * c.hidden, 1, c.layout),
            Random(DType::kF32, c.rows, int64_t{n} * (n + 1), 0.5, c.layout),
            Random(DType::kF32, mixes, int64_t{n} * c.hidden, 1 / std::sqrt(n * c.hidden)),
            Random(DType::kF32, 1, mixes),
            Random(DType::kF32, 1, c.last ? 1 : 3),
            RandomScales(c.hidden),
            Poisoned(activations(), c.rows, c.hidden, c.layout)};
  }

  void Mix(const Case& c, const Operands& o, Range rows) {
    const auto part = [&](const Tensor& tensor) { return tensor.view().Rows(rows.begin, rows.size); };
    backend().MixStreams({.update = part(o.update),
                          .streams = part(o.streams),
                          .joins = c.first ? View{} : part(o.joins),
                          .fn = o.fn.view(),
                          .base = o.base.view(),
                          .scale = o.scale.view(),
                          .iterations = kRounds,
                          .mix_eps = kMixEps,
                          .weight = o.weight.view(),
                          .eps = kRmsEps,
                          .next_joins = c.last ? View{} : part(o.joins),
                          .out = part(o.out)});
  }

  static double InverseRms(const Row& x) {
    return 1 / std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / std::ssize(x) + kRmsEps);
  }

  static Row Joined(const Case& c, const Operands& o, int r) {
    const int n = c.streams;
    Row x(o.streams.cols());
    for (int i = 0; i < n; ++i) {
      for (int h = 0; h < c.hidden; ++h) {
        double& value = x[i * c.hidden + h] = o.update.at(r, h) * (c.first ? 1 : o.joins.at(r, i));
        for (int j = 0; j < n; ++j) {
          value += o.streams.at(r, j * c.hidden + h) * (c.first ? i == j : o.joins.at(r, n + j * n + i));
        }
      }
    }
    return x;
  }

  static Row JoinsOf(const Row& mixes, int n) {
    Row joins(mixes.begin() + n, mixes.end());
    for (int i = 0; i < n; ++i) joins[i] = 2 / (1 + std::exp(-joins[i]));
    const auto divide = [&](bool rows, double eps) {
      for (int line = 0; line < n; ++line) {
        const auto at = [&](int i) -> double& { return joins[n + (rows ? line * n + i : i * n + line)]; };
        double sum = eps;
        for (int i = 0; i < n; ++i) sum += at(i);
        for (int i = 0; i < n; ++i) at(i) /= sum;
      }
    };
    for (int i = n; i < std::ssize(joins); ++i) joins[i] = std::exp(joins[i]);
    divide(true, 0);
    for (int i = n; i < std::ssize(joins); ++i) joins[i] += kMixEps;
    for (int half_round = 1; half_round < 2 * kRounds; ++half_round) divide(half_round % 2 == 0, kMixEps);
    return joins;
  }

  void Check(const Case& c) {
    SCOPED_TRACE(
        absl::StrCat(c.rows, " rows, ", c.streams, " x ", c.hidden, c.first ? ", first" : "", c.last ? ", last" : ""));
    Operands o = Make(c);
    std::vector<Row> streams;
    std::vector<Row> joins;
    std::vector<Row> outs;
    for (int r = 0; r < c.rows; ++r) {
      const Row& x = streams.emplace_back(Joined(c, o, r));
      const double inverse = InverseRms(x);
      Row mixes(o.fn.rows());
      for (int m = 0; m < o.fn.rows(); ++m) {
        mixes[m] = o.fn.Dot(m, x.data()) * inverse * o.scale.at(0, std::min(m / c.streams, 2)) + o.base.at(0, m);
      }
      joins.push_back(c.last ? o.joins.row(r) : JoinsOf(mixes, c.streams));
      Row& out = outs.emplace_back(c.hidden);
      for (int j = 0; j < c.streams; ++j) {
        const double pre = 1 / (1 + std::exp(-mixes[j])) + kMixEps;
        for (int h = 0; h < c.hidden; ++h) out[h] += pre * x[j * c.hidden + h];
      }
      const double factor = InverseRms(out);
      for (int h = 0; h < c.hidden; ++h) out[h] *= factor * o.weight.at(0, h);
    }
    Mix(c, o, {0, c.rows});
    ExpectRows("streams", o.streams, Epsilon(DType::kF32), [&](int64_t r) { return streams[r]; });
    ExpectRows("joins", o.joins, 8 * Epsilon(DType::kF32), [&](int64_t r) { return joins[r]; });
    ExpectRows("out", o.out, Tolerance(4), [&](int64_t r) { return outs[r]; });
  }
};

TEST_P(StreamsTest, MatchesTheReference) {
  Check({0, 64});
  Check({1, 4096});
  Check({3, 7168, 4, true});
  Check({2, 8200, 4, false, true});
  Check({141, 4096, 4, false, false, Layout::kPadded});
  Check({37, 50, 3, false, false, Layout::kUnaligned});
  Check({5, 136, 2, true, true});
  Check({4, 1, 1});
}

TEST_P(StreamsTest, ARowsBitsDoNotDependOnItsBatch) {
  const Case c = {300, 264};
  Operands o = Make(c);
  Tensor streams = Select(o.streams, Iota(c.rows));
  Tensor joins = Select(o.joins, Iota(c.rows));
  Tensor out = Poisoned(activations(), c.rows, c.hidden);
  Mix(c, o, {0, c.rows});
  std::swap(streams, o.streams);
  std::swap(joins, o.joins);
  std::swap(out, o.out);
  for (const Range rows : {Range{0, 1}, Range{1, 19}, Range{20, 280}}) Mix(c, o, rows);
  for (Tensor* whole : {&streams, &joins, &out}) whole->Download();
  ExpectSameBits("streams", o.streams, streams, Iota(c.rows));
  ExpectSameBits("joins", o.joins, joins, Iota(c.rows));
  ExpectSameBits("out", o.out, out, Iota(c.rows));
}

MOIETY_ON_EACH_BACKEND_AND_FORMAT(StreamsTest);

}  // namespace
}  // namespace moiety::testing
