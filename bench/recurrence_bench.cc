// `moiety bench recurrence`: times the prefill of one recurrent layer of the model's shape, from its input projection's
// results to its output projection's inputs. A step has --batch-size prompts of --input-len tokens. The first rows are
// checked against the CPU back end.
#include <absl/strings/str_format.h>

#include <algorithm>

#include "bench/kinds.h"
#include "core/log.h"
#include "kernels/arena.h"
#include "runtime/models/model.h"
#include "runtime/worker/binding.h"

namespace moiety {
namespace {

constexpr int kCheckedRows = 4 * kStatePageSize;

// The layer and a step, on one back end. The weights and the first rows are the same on every back end.
class RecurrenceBed {
 public:
  explicit RecurrenceBed(Backend& backend) : backend_(backend) {}

  Status Open(const RecurrentShape& shape, int prompts, int length) {
    const DType dtype = backend_.activation_dtype();
    const int rows = prompts * length;
    const int64_t pages = CeilDiv(length, kStatePageSize);
    args_ = {.shape = shape, .eps = 1e-6F};
    memory_.Plan(args_.x, dtype, rows, shape.x_width());
    memory_.Plan(args_.rates, dtype, rows, shape.rates_width());
    memory_.Plan(args_.conv_weight, DType::kBF16, shape.channels(), shape.taps);
    for (View* view : {&args_.a_log, &args_.step_bias, &args_.skip})
      memory_.Plan(*view, DType::kF32, 1, shape.value_heads);
    memory_.Plan(args_.norm, DType::kF32, 1, shape.is_delta() ? shape.value_dim : shape.value_width());
    memory_.Plan(args_.states, DType::kF32, prompts, shape.PageWidth(dtype));
    memory_.Plan(args_.out, dtype, rows, shape.value_width());
    memory_.Plan(args_.page_table, DType::kI32, prompts, pages);
    memory_.Plan(device_spans_, DType::kI32, prompts, 3);
    memory_.Plan(positions_, DType::kI32, rows, 1);
    memory_.Plan(sequences_, DType::kI32, rows, 1);
    RETURN_IF_ERROR(memory_.Allocate(backend_.device(), MemoryTag::kScratch));
    uint64_t key = 0;
    for (const View& view : {args_.x, args_.rates, args_.conv_weight, args_.step_bias, args_.skip, args_.norm}) {
      backend_.FillRandom({.key = ++key, .row_step = view.cols, .spread = 1}, view);
    }
    backend_.FillRandom({.mean = -2, .spread = 3}, args_.a_log);

    std::vector<int32_t> table(prompts * pages, -1);
    std::vector<int32_t> positions(rows);
    std::vector<int32_t> sequences(rows);
    for (int prompt = 0; prompt < prompts; ++prompt) {
      spans_.push_back({prompt * length, length, 0});
      table[(prompt + 1) * pages - 1] = prompt;
    }
    for (int row = 0; row < rows; ++row) positions[row] = row % length, sequences[row] = row / length;
    RETURN_IF_ERROR(Upload(spans_.data(), device_spans_));
    RETURN_IF_ERROR(Upload(table.data(), args_.page_table));
    RETURN_IF_ERROR(Upload(positions.data(), positions_));
    return Upload(sequences.data(), sequences_);
  }

  void Run() const {
    backend_.Recurrence({.spans = spans_,
                         .device_spans = device_spans_.as<PrefillSpan>(),
                         .positions = positions_.as<int32_t>(),
                         .sequences = sequences_.as<int32_t>()},
                        args_);
  }

  StatusOr<std::vector<float>> FirstOutputs(int rows) const {
    const View out = args_.out.Rows(0, rows);
    std::vector<float> stored(out.elements());
    std::vector<float> floats(out.elements());
    RETURN_IF_ERROR(backend_.device().Transfer(out, View::Dense(stored.data(), out.dtype, out.rows, out.cols)));
    Convert(stored.data(), out.dtype, floats.data(), DType::kF32, out.elements());
    return floats;
  }

 private:
  Status Upload(void* from, const View& to) const {
    return backend_.device().Transfer(View::Dense(from, DType::kI32, to.rows, to.cols), to);
  }

  Backend& backend_;
  Arena memory_;
  RecurrenceArgs args_;
  View device_spans_, positions_, sequences_;
  std::vector<PrefillSpan> spans_;
};

}  // namespace

StatusOr<Json> BenchRecurrence(const BenchOptions& bench, const EngineOptions& options, World& world) {
  if (world.size() > 1) return Invalid("`moiety bench recurrence` runs on one rank");
  ASSIGN_OR_RETURN(const Binding binding, BindDevice(options, world));
  Backend& backend = *binding.backend;
  ASSIGN_OR_RETURN(const Model model, DeclareModel(options, 0, 1, backend.device().is_gpu()));
  std::optional<RecurrentShape> shape;
  for (const CacheSpec& cache : model.caches) shape = shape ? shape : cache.state;
  if (!shape) return Invalid("`moiety bench recurrence` needs a model with recurrent state");
  if (int64_t{std::ranges::max(bench.batch_sizes)} * bench.input_len > 1 << 20) {
    return Invalid("--batch-size x --input-len must be at most ", 1 << 20);
  }

  const int checked = std::min(bench.input_len, kCheckedRows);
  const std::unique_ptr<Backend> cpu_backend = MakeCpuBackend({.threads = binding.threads});
  RecurrenceBed cpu(*cpu_backend);
  RETURN_IF_ERROR(cpu.Open(*shape, 1, checked));
  cpu.Run();
  ASSIGN_OR_RETURN(const std::vector<float> expected, cpu.FirstOutputs(checked));

  Json figures = {{"device", backend.device().name()}, {"input_len", bench.input_len}};
  for (const int prompts : bench.batch_sizes) {
    RecurrenceBed bed(backend);
    RETURN_IF_ERROR(bed.Open(*shape, prompts, bench.input_len));
    bed.Run();
    ASSIGN_OR_RETURN(const double seconds, MedianSeconds(backend.device(), 15, [&bed] { bed.Run(); }));
    ASSIGN_OR_RETURN(const std::vector<float> timed, bed.FirstOutputs(checked));
    RETURN_IF_ERROR(CheckAgainstCpu("recurrent layer", timed, expected));
    LogInfo(absl::StrFormat("%d prompts of %d tokens: %.0f us", prompts, bench.input_len, seconds * 1e6));
    figures["runs"].push_back({{"batch_size", prompts}, {"seconds", seconds}});
  }
  return figures;
}

}  // namespace moiety
