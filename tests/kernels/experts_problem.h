// Random experts, adapters and routed batches for Backend::Experts, with the slow reference for their results.
#pragma once

#include <algorithm>
#include <map>
#include <tuple>

#include "tests/kernels/adapters.h"
#include "tests/kernels/weights.h"

namespace moiety::testing {

struct ExpertsCase {
  int hidden = 0;
  int width = 0;
  int experts = 0;
  int k = 0;
  int first_slot = 0;  // As many slots again follow the local ones.
  AdapterSpec gate_up;
  AdapterSpec down;
  Layout layout = Layout::kDense;
  int distinct_rows = 11;
  Packing packing;
  bool biases = false;
  Activation activation;
  bool accumulate = false;
  bool routed_only = false;
  bool each_route = false;
  bool gated = true;

  int inner_rows() const { return (gated ? 2 : 1) * width; }
};

inline std::string Describe(const ExpertsCase& c) {
  return absl::StrCat("hidden ", c.hidden, ", width ", c.width, ", ", c.experts, " experts from slot ", c.first_slot,
                      ", k ", c.k, "; gate_up: ", Describe(c.gate_up), "; down: ", Describe(c.down), "; ",
                      Describe(c.packing));
}

struct RoutedBatch {
  std::vector<int32_t> sources;  // Rows of the problem's distinct inputs; -1 is poison.
  Tensor x;
  Tensor slots;
  Tensor weights;
  Tensor adapters;
  Tensor out;
};

// Batches draw on a few distinct rows, so the reference is cheap and still covers every row.
class ExpertsProblem {
  using Widths = std::vector<int>;

 public:
  ExpertsProblem(Rig& rig, const ExpertsCase& c)
      : rig_(rig),
        case_(c),
        gate_up_(rig, c.packing, c.experts, c.inner_rows(), c.hidden),
        down_(rig, c.packing, c.experts, c.hidden, c.width),
        gate_up_bias_(c.biases ? rig.Random(rig.weights(), c.experts, 2 * c.width, 0.5, c.layout) : Tensor()),
        down_bias_(c.biases ? rig.Random(rig.weights(), c.experts, c.hidden, 0.5, c.layout) : Tensor()),
        distinct_(rig.Random(rig.activations(), c.distinct_rows, c.hidden)),
        gate_up_adapters_(rig, c.gate_up, {c.hidden, c.gated ? Widths{c.width, c.width} : Widths{c.width}, c.experts}),
        down_adapters_(rig, c.down, {c.width, {c.hidden}, c.experts}) {}

  // Some routes are -1, some repeat, and low slots are popular. With `one_expert`, every route names the same slot.
  RoutedBatch RandomBatch(int rows, bool one_expert = false) {
    std::vector<int32_t> sources(rows, -1);
    std::vector<int32_t> slots;
    for (int r = 0; r < rows; ++r) {
      for (int j = 0; j < case_.k; ++j) {
        const int slot = rig_.Below(rig_.Below(3) == 0 ? (total_slots() + 1) / 2 : total_slots());
        slots.push_back(one_expert ? case_.first_slot + 1 : r % 13 == 5 || rig_.Below(16) == 0 ? -1 : slot);
        if (IsLocal(slots.back())) sources[r] = rig_.Below(case_.distinct_rows);
      }
    }
    return {sources,
            rig_.Select(distinct_, sources, case_.layout),
            rig_.Ints(slots, case_.k),
            rig_.Random(DType::kF32, rows, case_.k),
            rig_.Ints(RandomRowSlots(rig_, rows, std::max(gate_up_adapters_.slots(), down_adapters_.slots()))),
            case_.accumulate ? rig_.Select(distinct_, std::vector<int32_t>(rows), case_.layout)
                             : rig_.Poisoned(rig_.activations(), rows * results_per_row(), case_.hidden, case_.layout)};
  }

  void Queue(const RoutedBatch& batch, int peer = 0, Reducer* reducer = nullptr) {
    rig_.backend().Experts({.x = batch.x.view(),
                            .routes = {batch.slots.view(), batch.weights.view()},
                            .first_slot = case_.first_slot,
                            .total_slots = total_slots(),
                            .gate_up = gate_up_.weight(),
                            .down = down_.weight(),
                            .gate_up_bias = gate_up_bias_.view(),
                            .down_bias = down_bias_.view(),
                            .activation = case_.activation,
                            .gate_up_lora = gate_up_adapters_.Args(batch.adapters, peer, reducer),
                            .down_lora = down_adapters_.Args(batch.adapters, peer, reducer),
                            .out = batch.out.view(),
                            .accumulate = case_.accumulate,
                            .routed_only = case_.routed_only,
                            .each_route = case_.each_route});
  }

  void Expect(RoutedBatch& batch) {
    const bool adapted = gate_up_adapters_.slots() + down_adapters_.slots() > 0;
    const bool fp8 = case_.packing.format == WeightFormat::kFp8;
    const bool rounded = fp8 && rig_.options().QuantisesActivations(batch.out.rows());
    // A GPU rounds both FP8 weights to BF16. Or, with FP8 activations, its small errors in the inputs of `down` move a
    // few of them by a whole step of FP8.
    const int extra = rounded ? 24 : fp8 ? 4 : 0;
    ExpectRows("out", batch.out, rig_.Tolerance((adapted ? 10 : 7) + extra),
               [&](int64_t r) { return Reference(batch, r, rounded); });
  }

  // Moves expert e to local slot places[e], and swaps adapter slots 0 and 1. The reference is then out of date.
  void Rearrange(const std::vector<int32_t>& places) {
    gate_up_.Rearrange(places);
    down_.Rearrange(places);
    gate_up_adapters_.Rearrange({1, 0}, places);
    down_adapters_.Rearrange({1, 0}, places);
  }

 private:
  int total_slots() const { return case_.experts + 2 * case_.first_slot; }
  int results_per_row() const { return case_.each_route ? case_.k : 1; }
  bool IsLocal(int slot) const { return slot >= case_.first_slot && slot < case_.first_slot + case_.experts; }

  const Row& Mlp(int source, int adapter, int expert, bool rounded) {
    Row& y = known_[{source, adapter, expert, rounded}];
    if (!y.empty()) return y;
    const int gate_up_slot = gate_up_adapters_.slots() > 0 ? adapter : -1;
    const Row x = distinct_.row(source);
    Row gate_up = gate_up_adapters_.Project(gate_up_.plain(), gate_up_slot, expert, x, rounded ? RoundedToFp8(x) : x);
    for (int i = 0; case_.biases && i < 2 * case_.width; ++i) gate_up[i] += gate_up_bias_.at(expert, i);
    Row hidden(case_.width);
    for (int i = 0; i < case_.width; ++i) {
      hidden[i] = Activated(case_.activation, gate_up[i], gate_up[case_.inner_rows() - case_.width + i]);
      if (rounded && rig_.gpu()) hidden[i] = Bf16ToFloat(FloatToBf16(static_cast<float>(hidden[i])));
    }
    y = down_adapters_.Project(down_.plain(), down_adapters_.slots() > 0 ? adapter : -1, expert, hidden,
                               rounded ? RoundedToFp8(hidden) : hidden);
    for (int c = 0; case_.biases && c < case_.hidden; ++c) y[c] += down_bias_.at(expert, c);
    return y;
  }

  Row Reference(const RoutedBatch& batch, int64_t out_row, bool rounded) {
    const int64_t r = out_row / results_per_row();
    Row sum = case_.accumulate ? distinct_.row(0) : Row(case_.hidden);
    bool routed = false;
    for (int j = 0; j < case_.k; ++j) {
      const int slot = static_cast<int>(batch.slots.at(r, j));
      if (!IsLocal(slot) || (case_.each_route && j != out_row % case_.k)) continue;
      routed = true;
      const Row& y = Mlp(batch.sources[r], static_cast<int>(batch.adapters.at(r, 0)), slot - case_.first_slot, rounded);
      const double weight = batch.weights.at(r, j);
      for (int c = 0; c < case_.hidden; ++c) sum[c] += weight * y[c];
    }
    return routed || !case_.routed_only ? sum : Row();
  }

  Rig& rig_;
  ExpertsCase case_;
  RandomMatrices gate_up_;
  RandomMatrices down_;
  Tensor gate_up_bias_;
  Tensor down_bias_;
  Tensor distinct_;
  Adapters gate_up_adapters_;
  Adapters down_adapters_;
  std::map<std::tuple<int, int, int, bool>, Row> known_;
};

}  // namespace moiety::testing
