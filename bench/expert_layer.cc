// Builds several MoE layers with random weights straight on a Backend, times them as one graph, and then recomputes the
// first and last row of the last layer on the CPU back end, to check what was timed.
#include "bench/expert_layer.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>
#include <vector>

#include "bench/kinds.h"
#include "kernels/random_weight.h"
#include "kernels/twelve_bits.h"

namespace moiety {
namespace {

constexpr int kRank = 16;
constexpr int kReplays = 11;
constexpr int64_t kRotatedBytes = int64_t{512} << 20;
constexpr double kTolerance = 0.02;
// Wider, since a small error in an activation can round it to the next FP8 value.
constexpr double kFp8ActivationTolerance = 0.04;

// Allocates and owns matrices on one back end. After a failure it returns empty views, and status() says why.
class Matrices {
 public:
  explicit Matrices(Backend& backend) : backend_(backend) {}

  const Status& status() const { return status_; }

  View Zeros(DType dtype, int64_t rows, int64_t cols) {
    return Keep(backend_.device().Allocate(rows * cols * SizeOf(dtype), MemoryTag::kScratch), dtype, rows, cols);
  }

  View Random(DType dtype, int64_t rows, int64_t cols, double deviation) {
    const View view = Zeros(dtype, rows, cols);
    if (view) backend_.FillRandom(NextFill(cols, deviation), view);
    return view;
  }

  // A weight whose outputs have `gain` times the standard deviation of its inputs.
  View RandomWeight(int64_t rows, int64_t cols, double gain = 1) {
    return Random(DType::kBF16, rows, cols, gain / std::sqrt(cols));
  }

  Weight RandomExperts(const ExpertLayerShape& shape, int64_t out, int64_t in) {
    const WeightFormat format = shape.format;
    const int64_t count = shape.experts;
    if (format == WeightFormat::kPlain && shape.twelve_bits && FitsTwelveBits(out, in)) {
      const View view = Keep(backend_.device().AllocateTwelveBits(count * out, in), DType::kBF16, count * out, in);
      if (view) backend_.FillRandom(NextFill(in, 1 / std::sqrt(in)), view);
      return {view, count};
    }
    if (format == WeightFormat::kPlain) return {RandomWeight(count * out, in), count};
    const int scale_rows = format == WeightFormat::kFp8 ? std::gcd(static_cast<int>(out), kFp8Group) : 1;
    const Weight weight = {Zeros(CodeType(format), count * out, CodeCols(format, in)), count,
                           Zeros(ScaleType(format), count * out / scale_rows, ScaleCols(format, in)), scale_rows};
    if (status_.ok()) FillRandomWeight(backend_, NextFill(in, 1 / std::sqrt(in)), weight);
    return weight;
  }

  template <typename T>
  const T* Upload(std::vector<T> values) {
    const View view = Zeros(DType::kU8, 1, values.size() * sizeof(T));
    if (view) status_.Update(backend_.device().Transfer(View::Dense(values.data(), view.dtype, 1, view.cols), view));
    return view.as<T>();
  }

  // Copies a matrix from another device. This object's own back end must be the CPU.
  View Fetch(Device& device, const View& from) {
    const View view = Zeros(from.dtype, from.rows, from.cols);
    if (view) status_.Update(device.Transfer(from, view));
    return view;
  }

  View FetchFloats(Device& device, const View& from) {
    const View raw = Fetch(device, from);
    const View view = Zeros(DType::kF32, from.rows, from.cols);
    if (view) Convert(raw.data, raw.dtype, view.data, DType::kF32, view.elements());
    return view;
  }

  Weight FetchExpert(Device& device, const Weight& from, int64_t expert) {
    Weight copy = from.Rows(expert * from.out(), from.out());
    copy.values = Fetch(device, copy.values);
    if (from.packed()) copy.scales = Fetch(device, copy.scales);
    return copy;
  }

 private:
  View Keep(StatusOr<Buffer> buffer, DType dtype, int64_t rows, int64_t cols) {
    status_.Update(buffer.status());
    if (!status_.ok()) return {};
    return View::Dense(buffers_.emplace_back(*std::move(buffer)).get(), dtype, rows, cols);
  }

  Fill NextFill(int64_t cols, double deviation) const {
    const auto spread = static_cast<float>(std::sqrt(3.0) * deviation);
    return {.key = buffers_.size() * 0x2545f4914f6cdd1dULL, .row_step = cols, .spread = spread};
  }

  Backend& backend_;
  std::vector<Buffer> buffers_;
  Status status_;
};

// One of the experts' two weights, gate and up or down, with `slots` adapters on it. `a` and `b` stack the adapters'
// factors by adapter, expert and part.
struct Projection {
  Weight weight;
  int parts = 1;
  int slots = 0;
  View a;  // Absent in the modes "none" and "empty".
  View b;
  const LoraFactors* table = nullptr;

  int part_rows() const { return static_cast<int>(weight.out() / parts); }

  void MakeTable(Matrices& matrices) {
    std::vector<LoraFactors> records(slots * weight.count * parts);
    for (int64_t i = 0; a && i < std::ssize(records); ++i) {
      records[i] = {.a = a.Rows(i * kRank, kRank).data,
                    .b = b.Rows(i * part_rows(), part_rows()).data,
                    .rank = kRank,
                    .a_rows = kRank,
                    .b_rows = part_rows(),
                    .scale = 1};
    }
    if (slots > 0) table = matrices.Upload(std::move(records));
  }

  LoraArgs Lora(const int32_t* row_slots) const {
    return {table, row_slots, slots, kRank, parts, {0, part_rows(), 2 * part_rows()}};
  }

  // A copy on the CPU of one expert with one adapter.
  Projection Fetch(Device& device, int64_t expert, int64_t slot, Matrices& host) const {
    Projection copy = {host.FetchExpert(device, weight, expert), parts, a ? 1 : 0};
    if (!a) return copy;
    const int64_t record = (slot * weight.count + expert) * parts;
    copy.a = host.Fetch(device, a.Rows(record * kRank, int64_t{parts} * kRank));
    copy.b = host.Fetch(device, b.Rows(record * part_rows(), weight.out()));
    copy.MakeTable(host);
    return copy;
  }
};

int SlotCount(ExpertAdapters adapters) {
  if (adapters == ExpertAdapters::kNone) return 0;
  return adapters == ExpertAdapters::kFour ? 4 : 1;
}

Projection RandomProjection(Matrices& matrices, const ExpertLayerShape& shape, int parts, int64_t part_rows, int64_t in,
                            ExpertAdapters adapters) {
  Projection p = {matrices.RandomExperts(shape, parts * part_rows, in), parts, SlotCount(adapters)};
  const int64_t records = p.slots * p.weight.count * parts;
  if (records > 0 && adapters != ExpertAdapters::kEmpty) {
    const double gain = adapters == ExpertAdapters::kZeros ? 0 : 0.7;
    p.a = matrices.RandomWeight(records * kRank, in, gain);
    p.b = matrices.RandomWeight(records * part_rows, kRank, gain);
  }
  p.MakeTable(matrices);
  return p;
}

struct Layer {
  RouteArgs route;
  Projection gate_up;
  Projection down;
  View out;

  void Run(Backend& backend, const int32_t* row_slots, int first_slot = 0) const {
    backend.Experts({.x = route.x,
                     .routes = route.routes,
                     .first_slot = first_slot,
                     .total_slots = static_cast<int>(route.logits.cols),
                     .gate_up = gate_up.weight,
                     .down = down.weight,
                     .gate_up_lora = gate_up.Lora(row_slots),
                     .down_lora = down.Lora(row_slots),
                     .out = out});
  }
};

RouteArgs MakeRoute(Matrices& matrices, const View& x, const View& router, int top_k) {
  return {.x = x,
          .weight = {router},
          .logits = matrices.Zeros(DType::kF32, x.rows, router.rows),
          .rule = {.top_k = top_k, .normalize = true},
          .chosen = matrices.Zeros(DType::kI32, x.rows, top_k),
          .routes = {matrices.Zeros(DType::kI32, x.rows, top_k), matrices.Zeros(DType::kF32, x.rows, top_k)}};
}

double ExpertBytes(const ExpertLayerShape& shape) {
  const double weights = 3.0 * shape.hidden * shape.width;
  if (shape.format == WeightFormat::kPlain) return 2 * weights;
  return shape.format == WeightFormat::kFp8
             ? weights
             : weights / 2 + weights / kMxfp4Group * static_cast<double>(SizeOf(ScaleType(shape.format)));
}

// Each layer has its own inputs and router. To save memory a layer reuses an earlier layer's experts, but only once
// kRotatedBytes of other weights have been read in between, so that none is still cached.
std::vector<Layer> MakeLayers(Matrices& matrices, Backend& backend, const ExpertLayerShape& shape, int tokens,
                              ExpertAdapters adapters) {
  const double touched =
      ExpertBytes(shape) * std::min<double>(shape.experts, static_cast<double>(tokens) * shape.top_k);
  const auto sets = static_cast<int>(std::ceil(kRotatedBytes / touched));
  std::vector<Layer> layers(tokens <= 256 && backend.device().is_gpu() ? 16 : 4);
  const DType dtype = backend.activation_dtype();
  // These are drawn first, so that every adapter mode gets the same routes.
  for (Layer& layer : layers) {
    const View x = matrices.Random(dtype, tokens, shape.hidden, 1);
    layer.route = MakeRoute(matrices, x, matrices.RandomWeight(shape.experts, shape.hidden), shape.top_k);
    layer.out = matrices.Zeros(dtype, tokens, shape.hidden);
  }
  for (int i = 0; i < std::ssize(layers); ++i) {
    Layer& layer = layers[i];
    if (i < sets) {
      layer.gate_up = RandomProjection(matrices, shape, 2, shape.width, shape.hidden, adapters);
      layer.down = RandomProjection(matrices, shape, 1, shape.hidden, shape.width, adapters);
    } else {
      layer.gate_up = layers[i - sets].gate_up;
      layer.down = layers[i - sets].down;
    }
  }
  return layers;
}

// The relative error of one row, in the Euclidean norm. Infinite if anything is NaN.
double Distance(const View& values, const View& reference) {
  double difference = 0;
  double size = 0;
  for (int64_t i = 0; i < reference.cols; ++i) {
    difference += std::pow(values.as<float>()[i] - reference.as<float>()[i], 2);
    size += std::pow(reference.as<float>()[i], 2);
  }
  const double distance = std::sqrt(difference / size);
  return std::isnan(distance) ? INFINITY : distance;
}

// The error of one row against the CPU. Two routers may break a near tie differently, so they are compared by their
// weights and not their choices, and the CPU then runs the experts that the timed router chose.
StatusOr<double> RowError(Device& device, Backend& cpu, const Layer& layer, int row) {
  Matrices host(cpu);
  const View x = host.FetchFloats(device, layer.route.x.Rows(row, 1));
  const View out = host.FetchFloats(device, layer.out.Rows(row, 1));
  const Routes routes = {host.Fetch(device, layer.route.routes.slots.Rows(row, 1)),
                         host.Fetch(device, layer.route.routes.weights.Rows(row, 1))};
  Layer copy = {MakeRoute(host, x, host.Fetch(device, layer.route.weight.values), layer.route.rule.top_k)};
  copy.out = host.Zeros(DType::kF32, 1, x.cols);
  const View sum = host.Zeros(DType::kF32, 1, x.cols);
  RETURN_IF_ERROR(host.status());
  cpu.Route(copy.route);
  const double router_error = Distance(routes.weights, copy.route.routes.weights);

  copy.route.routes = routes;
  const int slot = row % std::max(layer.down.slots, 1);
  const int32_t only_slot = 0;
  for (int j = 0; j < routes.slots.cols; ++j) {
    const int expert = routes.slots.as<int32_t>()[j];
    if (expert < 0 || expert >= layer.down.weight.count) return INFINITY;
    Matrices weights(cpu);
    copy.gate_up = layer.gate_up.Fetch(device, expert, slot, weights);
    copy.down = layer.down.Fetch(device, expert, slot, weights);
    RETURN_IF_ERROR(weights.status());
    copy.Run(cpu, &only_slot, expert);
    cpu.Add(copy.out, sum);
  }
  return std::max(router_error, Distance(out, sum));
}

StatusOr<double> MeanDistinctExperts(Device& device, const std::vector<Layer>& layers) {
  double sum = 0;
  for (const Layer& layer : layers) {
    const View& chosen = layer.route.chosen;
    std::vector<int32_t> ids(chosen.elements());
    RETURN_IF_ERROR(device.Transfer(chosen, View::Dense(ids.data(), DType::kI32, chosen.rows, chosen.cols)));
    sum += static_cast<double>(std::set(ids.begin(), ids.end()).size());
  }
  return sum / static_cast<double>(layers.size());
}

StatusOr<double> TimeLayers(Backend& backend, const std::vector<Layer>& layers, const int32_t* row_slots) {
  const auto work = [&] {
    for (const Layer& layer : layers) {
      backend.Route(layer.route);
      layer.Run(backend, row_slots);
    }
  };
  work();
  for (const Layer& layer : layers) backend.device().Zero(layer.out);
  ASSIGN_OR_RETURN(const double seconds, MedianSeconds(backend.device(), kReplays, work));
  return seconds / static_cast<double>(layers.size());
}

}  // namespace

StatusOr<ExpertAdapters> ParseExpertAdapters(const std::string& name) {
  if (name == "none") return ExpertAdapters::kNone;
  if (name == "empty") return ExpertAdapters::kEmpty;
  if (name == "zeros") return ExpertAdapters::kZeros;
  if (name == "one") return ExpertAdapters::kOne;
  if (name == "four") return ExpertAdapters::kFour;
  return Invalid("'", name, "' is not an adapter mode of the expert benchmark; use none, empty, zeros, one or four");
}

StatusOr<ExpertLayerFigures> TimeExpertLayer(Backend& backend, const ExpertLayerShape& shape, int tokens,
                                             ExpertAdapters adapters) {
  if (std::min({tokens, shape.hidden, shape.width, shape.top_k}) < 1 || shape.top_k > shape.experts) {
    return Invalid("the expert benchmark needs at least one token and a model with experts");
  }
  Device& device = backend.device();
  Matrices matrices(backend);
  const std::vector<Layer> layers = MakeLayers(matrices, backend, shape, tokens, adapters);
  RETURN_IF_ERROR(matrices.status());
  std::vector<int32_t> slots(tokens);
  for (int row = 0; row < tokens; ++row) slots[row] = row % std::max(SlotCount(adapters), 1);
  const int32_t* row_slots = matrices.Upload(std::move(slots));
  RETURN_IF_ERROR(matrices.status());

  ExpertLayerFigures figures;
  ASSIGN_OR_RETURN(figures.seconds, TimeLayers(backend, layers, row_slots));
  ASSIGN_OR_RETURN(figures.distinct_experts, MeanDistinctExperts(device, layers));
  const View& router = layers.back().route.weight.values;
  figures.bytes = figures.distinct_experts * ExpertBytes(shape) + static_cast<double>(router.bytes());
  figures.flops = 2.0 * tokens * shape.hidden * (3.0 * shape.top_k * shape.width + shape.experts);

  const std::unique_ptr<Backend> cpu =
      MakeCpuBackend({.deterministic = true, .fp8_activations = shape.fp8_activations});
  for (const int row : std::set{0, tokens - 1}) {
    ASSIGN_OR_RETURN(const double error, RowError(device, *cpu, layers.back(), row));
    figures.error = std::max(figures.error, error);
  }
  if (figures.error > (shape.fp8_activations ? kFp8ActivationTolerance : kTolerance)) {
    return absl::InternalError(absl::StrCat("the timed expert layer differs from the CPU's by ", figures.error));
  }
  return figures;
}

}  // namespace moiety
