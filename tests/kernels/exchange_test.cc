// Backend::Dispatch and Backend::Combine. The holders' buffers are runs of rows in one tensor.
#include <cmath>

#include "kernels/exchange_args.h"
#include "tests/kernels/fixture.h"

namespace moiety::testing {
namespace {

constexpr int kFirstSlot = 4;
constexpr int kSlotsEach = 5;

struct ExchangeCase {
  int rows = 0;
  int hidden = 0;
  int holders = 0;
  int routes = 3;
  Layout layout = Layout::kDense;
};

std::vector<ExchangeCase> Cases() {
  return {{0, 64, 2},   {1, 50, 2, 3, Layout::kPadded},    {9, 256, 8, 9},  {301, 64, 3},
          {5, 7168, 1}, {9, 64, 3, 3, Layout::kUnaligned}, {33, 36, 72, 40}};
}

class ExchangeTest : public KernelTest {
 protected:
  // Some are -1, and some lie before or after the holders' slots.
  std::vector<int32_t> RandomSlots(const ExchangeCase& c) {
    std::vector<int32_t> slots(c.rows * c.routes);
    for (int32_t& slot : slots) slot = Below(4) == 0 ? -1 : Below(2 * kFirstSlot + c.holders * kSlotsEach);
    return slots;
  }

  static int HolderOf(const ExchangeCase& c, int slot) {
    const int holder = (slot + kSlotsEach - kFirstSlot) / kSlotsEach - 1;
    return holder < c.holders ? holder : -1;
  }
};

TEST_P(ExchangeTest, DispatchWritesAHiddenStateOnlyToTheHoldersOfItsRoutes) {
  for (const ExchangeCase& c : Cases()) {
    SCOPED_TRACE(absl::StrCat(c.rows, " rows of ", c.hidden, ", ", c.holders, " holders"));
    const std::vector<int32_t> routes = RandomSlots(c);
    const Tensor x = Random(activations(), c.rows, c.hidden, 1, c.layout);
    const Tensor slots = Ints(routes, c.routes);
    const Tensor weights = Random(DType::kF32, c.rows, c.routes);
    const Tensor adapters = Ints(Shuffled(c.rows));
    // The four matrices of an inbox have rows of one length in bytes, so that one distance serves them all.
    const int inbox_rows = c.rows + 2;
    const int64_t words = RoundUp(c.hidden + c.routes, 4);
    Tensor got_x = Poisoned(activations(), c.holders * inbox_rows, words * 4 / SizeOf(activations()));
    Tensor got_slots = Poisoned(DType::kI32, c.holders * inbox_rows, words);
    Tensor got_weights = Poisoned(DType::kF32, c.holders * inbox_rows, words);
    Tensor got_adapters = Poisoned(DType::kI32, c.holders * inbox_rows, words);
    const Tokens inboxes{got_x.view().Cols(0, c.hidden),
                         {got_slots.view().Cols(0, c.routes), got_weights.view().Cols(0, c.routes)},
                         got_adapters.view().Cols(0, 1)};
    backend().Dispatch({{x.view(), {slots.view(), weights.view()}, adapters.view()},
                        {c.holders, kFirstSlot, kSlotsEach, inbox_rows * words * 4},
                        inboxes.Rows(0, inbox_rows)});

    for (Tensor* got : {&got_x, &got_slots, &got_weights, &got_adapters}) got->Download();
    const auto start = [](const Tensor& tensor, int64_t row, int64_t cols) {
      Row values = tensor.row(row);
      values.resize(cols);
      return values;
    };
    for (int place = 0; place < c.holders * inbox_rows; ++place) {
      const int row = place % inbox_rows;
      const bool padding = row >= c.rows;
      bool routed = false;
      for (int j = 0; j < c.routes && !padding; ++j)
        routed |= HolderOf(c, routes[row * c.routes + j]) == place / inbox_rows;
      ASSERT_EQ(start(got_slots, place, c.routes), padding ? Row(c.routes, -1) : slots.row(row)) << place;
      ASSERT_EQ(got_adapters.at(place, 0), padding ? -1 : adapters.at(row, 0)) << place;
      ASSERT_TRUE(padding || start(got_weights, place, c.routes) == weights.row(row)) << place;
      ASSERT_TRUE(routed ? start(got_x, place, c.hidden) == x.row(row) : std::isnan(got_x.at(place, 0))) << place;
      ASSERT_TRUE(std::isnan(got_x.at(place, c.hidden))) << place;
    }
  }
}

TEST_P(ExchangeTest, CombineReadsOnlyTheResultsOfARowsRoutes) {
  for (const ExchangeCase& c : Cases()) {
    for (const auto& [each_route, sums, packed] : {std::tuple{false, true, false},
                                                   {true, true, false},
                                                   {true, false, false},
                                                   {false, true, true},
                                                   {true, true, true},
                                                   {true, false, true}}) {
      SCOPED_TRACE(absl::StrCat(c.rows, " rows of ", c.hidden, ", each route ", each_route, ", sums ", sums,
                                ", packed ", packed));
      const std::vector<int32_t> routes = RandomSlots(c);
      std::vector<int32_t> places(c.rows * c.holders);
      for (int i = 0; i < c.rows * c.holders; ++i)
        places[i] = (i / c.holders + (packed ? 1 + i % c.holders : 0)) % c.rows;
      const int rows_each = c.rows * (each_route ? c.routes : 1);
      const Tensor values = Random(activations(), c.rows * c.routes, c.hidden);
      std::vector<int32_t> sources(c.holders * rows_each, -1);  // The rest stay poison.
      std::vector<Row> want(sums ? c.rows : rows_each, Row(c.hidden));
      for (int route = 0; route < c.rows * c.routes; ++route) {
        const int holder = HolderOf(c, routes[route]);
        if (holder < 0) continue;
        const int place = places[route / c.routes * c.holders + holder];
        int32_t& source = sources[holder * rows_each + (each_route ? place * c.routes + route % c.routes : place)];
        if (source >= 0) continue;
        source = route;
        for (int col = 0; col < c.hidden; ++col) want[sums ? route / c.routes : route][col] += values.at(route, col);
      }
      const Tensor slots = Ints(routes, c.routes);
      const Tensor place_table = Ints(places, c.holders);
      const Tensor results = Select(values, sources, c.layout);
      Tensor out = Poisoned(activations(), std::ssize(want), c.hidden, c.layout);
      const int64_t stride = rows_each * results.view().stride * SizeOf(activations());
      backend().Combine({slots.view(),
                         {c.holders, kFirstSlot, kSlotsEach, stride},
                         results.view().Rows(0, rows_each),
                         each_route,
                         out.view(),
                         packed ? place_table.view() : View{}});
      ExpectRows("out", out, sums ? Tolerance(1) : 0, [&](int64_t r) { return want[r]; });
    }
  }
}

MOIETY_ON_EACH_BACKEND(ExchangeTest);

}  // namespace
}  // namespace moiety::testing
