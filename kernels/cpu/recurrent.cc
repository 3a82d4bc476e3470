// Backend::Recurrence on the CPU, one token at a time for prefill and decode alike. kernels/recurrent_args.h has the
// formulas. A matrix is stored as [key_dim, value_dim].
#include <algorithm>
#include <cmath>

#include "kernels/cpu/ops.h"
#include "kernels/cpu/simd.h"
#include "kernels/recurrent_run.h"

namespace moiety::cpu {
namespace {

std::vector<RecurrentRun> RunsOf(const AttentionBatch& batch) {
  std::vector<RecurrentRun> runs;
  for (int r = 0; r < batch.decode_rows; ++r) {
    if (batch.sequences[r] < 0) continue;
    if (r == 0 || batch.sequences[r] != batch.sequences[r - 1]) {
      runs.push_back({r, 0, batch.positions[r], batch.sequences[r], /*decodes=*/true});
    }
    ++runs.back().rows;
  }
  for (const PrefillSpan& span : batch.spans) {
    runs.push_back({span.first_row, span.rows, span.first_position, batch.sequences[span.first_row]});
  }
  return runs;
}

// Computes one run. Its inputs, from the source page and from the step's rows, are first gathered in the ring's format.
class RunScan {
 public:
  RunScan(const RecurrenceArgs& args, const RecurrentRun& run)
      : args_(args), shape_(args.shape), run_(run), source_(run.position > 0 ? Page(run.source_page()) : nullptr) {
    if (source_ != nullptr) run_.StartFrom(shape_, Counts(source_)[0]);
  }

  // `taps` is the convolution's weight, transposed.
  void Run(const Threads& threads, const View& taps, const std::vector<float>& bias) {
    thread_local Scratch input_memory;
    thread_local Scratch convolved_memory;
    const int tokens = run_.end() - run_.first();
    inputs_ = input_memory.Matrix(tokens + shape_.taps - 1, shape_.ring_width());
    convolved_ = convolved_memory.Matrix(tokens, shape_.channels());
    threads.ForRows(inputs_, [&](int64_t r) { Gather(run_.first() - (shape_.taps - 1) + static_cast<int>(r)); });
    threads.For(tokens, 16 * convolved_.cols, [&](int64_t r) { Convolve(r, taps, bias); });
    threads.For(shape_.value_heads, int64_t{4} * tokens * shape_.key_dim * shape_.value_dim,
                [&](int64_t head) { ScanHead(static_cast<int>(head)); });
    for (int i = run_.first_page(); i <= run_.last_page(); ++i) {
      float* page = Page(i);
      if (page == nullptr) continue;
      std::fill_n(Counts(page), shape_.value_heads, run_.CountOf(i));
      const Range kept = run_.InputsOf(shape_, i);
      for (auto token = static_cast<int>(kept.begin); token < kept.end(); ++token) {
        std::copy_n(Input(token), shape_.channels() + shape_.rates_width(), RingRow(page, token));
      }
    }
  }

 private:
  float* Page(int i) const {
    const int32_t id = RowOf<int32_t>(args_.page_table, run_.sequence)[i];
    return id < 0 ? nullptr : RowOf(args_.states, id);
  }
  int32_t* Counts(float* page) const { return reinterpret_cast<int32_t*>(page + shape_.counts_offset()); }
  float* RingRow(float* page, int token) const {
    return page + shape_.ring_offset() + token % shape_.ring_rows() * shape_.ring_width();
  }
  float* Input(int token) const { return RowOf(inputs_, token - run_.first() + shape_.taps - 1); }

  void Gather(int token) const {
    float* input = Input(token);
    if (token < 0) return static_cast<void>(std::fill_n(input, inputs_.cols, 0.0F));
    if (token < run_.position) return static_cast<void>(std::copy_n(RingRow(source_, token), inputs_.cols, input));
    const float* x = RowOf(args_.x, run_.RowOf(token));
    for (int h = 0; h < shape_.key_heads; ++h) {
      std::copy_n(x + shape_.QueryColumn(h), shape_.key_dim, input + shape_.QueryChannel(h));
      std::copy_n(x + shape_.KeyColumn(h), shape_.key_dim, input + shape_.KeyChannel(h));
    }
    for (int h = 0; h < shape_.value_heads; ++h) {
      std::copy_n(x + shape_.ValueColumn(h), shape_.value_dim, input + shape_.ValueChannel(h));
    }
    std::copy_n(RowOf(args_.rates, run_.RowOf(token)), shape_.rates_width(), input + shape_.channels());
  }

  void Convolve(int64_t r, const View& taps, const std::vector<float>& bias) const {
    float* out = RowOf(convolved_, r);
    std::ranges::copy(bias, out);
    for (int tap = 0; tap < shape_.taps; ++tap) {
      const float* weights = RowOf(taps, tap);
      const float* input = RowOf(inputs_, r + tap);
      for (int64_t c = 0; c < taps.cols; ++c) out[c] += weights[c] * input[c];
    }
    for (int64_t c = 0; c < taps.cols; ++c) out[c] *= Sigmoid(out[c]);
    for (int h = 0; shape_.is_delta() && h < shape_.key_heads; ++h) {
      for (float* head : {out + shape_.QueryChannel(h), out + shape_.KeyChannel(h)}) {
        ScaleRow(1 / std::sqrt(SumOfSquares(head, shape_.key_dim) + kKeyNormEps), shape_.key_dim, head);
      }
    }
  }

  void ScanHead(int head) const {
    const int width = shape_.value_dim;
    const int64_t size = int64_t{shape_.key_dim} * width;
    std::vector<float> matrix(size);
    std::vector<float> update(width);
    if (source_ != nullptr) std::copy_n(source_ + head * size, size, matrix.data());
    for (int token = run_.first(); token < run_.end(); ++token) {
      const float* convolved = RowOf(convolved_, token - run_.first());
      const float* q = convolved + shape_.QueryChannel(head / shape_.group());
      const float* k = convolved + shape_.KeyChannel(head / shape_.group());
      const float* v = convolved + shape_.ValueChannel(head);
      const float* rates = Input(token) + shape_.channels();
      const float a = rates[shape_.StepColumn(head)] + args_.step_bias.as<float>()[head];
      const float step = std::max(a, 0.0F) + std::log1p(std::exp(-std::abs(a)));
      ScaleRow(std::exp(-std::exp(args_.a_log.as<float>()[head]) * step), size, matrix.data());
      std::copy_n(v, width, update.data());
      for (int i = 0; shape_.is_delta() && i < shape_.key_dim; ++i) {
        AddScaled(&matrix[int64_t{i} * width], -k[i], width, update.data());
      }
      ScaleRow(shape_.is_delta() ? Sigmoid(rates[shape_.StrengthColumn(head)]) : step, width, update.data());
      for (int i = 0; i < shape_.key_dim; ++i) AddScaled(update.data(), k[i], width, &matrix[int64_t{i} * width]);
      if (token < run_.position) continue;

      float* y = RowOf(args_.out, run_.RowOf(token)) + head * width;
      for (int i = 0; i < shape_.key_dim; ++i) AddScaled(&matrix[int64_t{i} * width], q[i], width, y);
      if (shape_.is_delta()) {
        ScaleRow(1 / std::sqrt(static_cast<float>(shape_.key_dim)), width, y);
      } else {
        AddScaled(v, args_.skip.as<float>()[head], width, y);
      }
      float* page = run_.StoresAfter(token) ? Page(token / kStatePageSize) : nullptr;
      if (page != nullptr) std::ranges::copy(matrix, page + head * size);
    }
  }

  const RecurrenceArgs& args_;
  const RecurrentShape& shape_;
  RecurrentRun run_;
  float* source_;
  View inputs_;     // From taps - 1 tokens before the run's first.
  View convolved_;  // From its first.
};

// Turns a row's y into its output.
void ApplyGatedNorm(const RecurrenceArgs& args, int64_t row) {
  const RecurrentShape& shape = args.shape;
  float* y = RowOf(args.out, row);
  const auto gate = [&] {
    for (int h = 0; h < shape.value_heads; ++h) {
      float* head = y + h * shape.value_dim;
      Activate({}, RowOf(args.x, row) + shape.GateColumn(h), head, shape.value_dim, head);
    }
  };
  if (!shape.is_delta()) gate();
  const int width = shape.norm_width();
  for (int first = 0; first < shape.value_width(); first += width) {
    const float factor = 1 / std::sqrt(SumOfSquares(y + first, width) / static_cast<float>(width) + args.eps);
    const float* weight = args.norm.as<float>() + first % args.norm.cols;
    for (int c = 0; c < width; ++c) y[first + c] *= factor * weight[c];
  }
  if (shape.is_delta()) gate();
}

}  // namespace

void Recurrence(Context& context, const AttentionBatch& batch, const RecurrenceArgs& args) {
  if (args.out.rows == 0) return;
  const RecurrentShape& shape = args.shape;
  const std::vector<float> weight = Widened(args.conv_weight.Shaped(1, args.conv_weight.elements()));
  const View taps = context.scratch[0].Matrix(shape.taps, shape.channels());
  for (int tap = 0; tap < shape.taps; ++tap) {
    for (int64_t c = 0; c < taps.cols; ++c) RowOf(taps, tap)[c] = weight[c * shape.taps + tap];
  }
  const std::vector<float> bias = args.conv_bias ? Widened(args.conv_bias) : std::vector<float>(taps.cols);
  FillZeros(args.out);
  for (const RecurrentRun& run : RunsOf(batch)) RunScan(args, run).Run(context.threads, taps, bias);
  context.threads.ForRows(args.out, [&](int64_t r) {
    if (batch.sequences[r] >= 0) ApplyGatedNorm(args, r);
  });
}

}  // namespace moiety::cpu
