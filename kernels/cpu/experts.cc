// Backend::Experts on the CPU.
//
// The routes to this rank's experts are sorted by expert and adapter, so that each expert's weights are read once for
// all its tokens. The gate, up and down products run over that sorted list, with one row for each route. Each token
// then sums its routes' results in their original order.
#include <algorithm>
#include <tuple>

#include "kernels/cpu/ops.h"
#include "kernels/cpu/simd.h"

namespace moiety::cpu {
namespace {

struct LocalRoute {
  int expert = 0;
  int adapter = 0;
  int64_t index = 0;  // row * k + choice, with rows counted from the start of the range being run.
};

// The routes of `rows` to this rank's experts, sorted. All ranks that shard these experts find the same order, which
// the adapters' all-reduce relies on.
std::vector<LocalRoute> SortedRoutes(const ExpertsArgs& args, Range rows) {
  const LoraArgs& lora = args.gate_up_lora ? args.gate_up_lora : args.down_lora;
  const int64_t k = args.routes.slots.cols;
  std::vector<LocalRoute> routes;
  for (int64_t r = rows.begin; r < rows.end(); ++r) {
    for (int64_t j = 0; j < k; ++j) {
      const int expert = RowOf<int32_t>(args.routes.slots, r)[j] - args.first_slot;
      if (expert < 0 || expert >= args.gate_up.count) continue;
      routes.push_back({expert, lora ? lora.row_slots[r] : -1, (r - rows.begin) * k + j});
    }
  }
  std::ranges::sort(routes, {},
                    [](const LocalRoute& route) { return std::tuple(route.expert, route.adapter, route.index); });
  return routes;
}

void AddBias(const View& biases, int expert, float* y) {
  if (biases) AddScaled(Widened(biases, expert).data(), 1, biases.cols, y);
}

// Returns [routes, hidden]: each route's expert applied to its row of `x`, not yet weighted.
View ApplyExperts(Context& context, const ExpertsArgs& args, const View& x, const std::vector<LocalRoute>& routes) {
  const int64_t count = std::ssize(routes);
  const int64_t width = args.down.in();
  const bool fp8_inputs = context.options.QuantisesActivations(args.x.rows);
  const std::vector<const float*> packed = PackRows(context.threads, x, args.gate_up.float_type(), context.scratch[0]);
  std::vector<const float*> inputs;
  inputs.reserve(count);
  std::vector<Segment> segments;
  for (const LocalRoute& route : routes) {
    inputs.push_back(packed[route.index / args.routes.slots.cols]);
    AppendRow(segments, route.expert, route.adapter);
  }
  const View gate_up = context.scratch[1].Matrix(count, args.gate_up.out());
  context.projector.Project(inputs, segments, args.gate_up, args.gate_up_lora, fp8_inputs, gate_up);

  const View hidden = context.scratch[0].Matrix(count, PackedSize(width));
  context.threads.ForRows(gate_up, [&](int64_t i) {
    float* gate = RowOf(gate_up, i);
    AddBias(args.gate_up_bias, routes[i].expert, gate);
    Activate(args.activation, gate, gate + gate_up.cols - width, width, gate);
    PackRow(gate, width, args.down.float_type(), RowOf(hidden, i));
    inputs[i] = RowOf(hidden, i);
  });
  const View results = context.scratch[1].Matrix(count, args.out.cols);
  context.projector.Project(inputs, segments, args.down, args.down_lora, fp8_inputs, results);
  if (args.down_bias) {
    context.threads.ForRows(results, [&](int64_t i) { AddBias(args.down_bias, routes[i].expert, RowOf(results, i)); });
  }
  return results;
}

void RunRows(Context& context, const ExpertsArgs& args, Range rows) {
  const int64_t k = args.routes.slots.cols;
  const std::vector<LocalRoute> routes = SortedRoutes(args, rows);
  const View results = ApplyExperts(context, args, args.x.Rows(rows.begin, rows.size), routes);
  std::vector<const float*> result_of(rows.size * k);
  for (int64_t i = 0; i < results.rows; ++i) result_of[routes[i].index] = RowOf(results, i);
  const int64_t terms = args.each_route ? 1 : k;  // The routes that make up a row of the output.
  const float* weights = RowOf(args.routes.weights, rows.begin);
  context.threads.For(rows.size * k / terms, 4 * terms * results.cols, [&](int64_t r) {
    float* out = RowOf(args.out, rows.begin * k / terms + r);
    if (!args.accumulate) std::fill_n(out, results.cols, 0.0F);
    for (int64_t route = r * terms; route < (r + 1) * terms; ++route) {
      if (result_of[route] != nullptr) AddScaled(result_of[route], weights[route], results.cols, out);
    }
  });
}

}  // namespace

void Experts(Context& context, const ExpertsArgs& args) {
  for (int64_t first = 0; first < args.x.rows; first += kMostRowsAtOnce) {
    RunRows(context, args, {first, std::min(kMostRowsAtOnce, args.x.rows - first)});
  }
}

}  // namespace moiety::cpu
