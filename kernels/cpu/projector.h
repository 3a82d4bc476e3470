// Products with base weights and adapters: the heart of Linear and Experts.
#pragma once

#include <span>
#include <vector>

#include "core/weight.h"
#include "kernels/cpu/work.h"
#include "kernels/lora_args.h"

namespace moiety::cpu {

// Consecutive output rows with one expert and one adapter slot.
struct Segment {
  int64_t first = 0;
  int64_t rows = 0;
  int expert = 0;
  int slot = -1;
};

// Adds one row to the end of `segments`.
void AppendRow(std::vector<Segment>& segments, int expert, int slot);
// Rows [first_row, first_row + rows) of a call without experts, counted from 0.
std::vector<Segment> SegmentsOf(const LoraArgs& lora, int64_t first_row, int64_t rows);
// The record of a row in `slot`; all zeros for -1.
const LoraFactors& FactorsOf(const LoraArgs& lora, int slot, int64_t experts = 1, int expert = 0, int part = 0);
View FactorA(const LoraFactors& factors, DType dtype, int64_t in);
View FactorB(const LoraFactors& factors, DType dtype);

// Packs the rows of `x` into `scratch`, for weights of type `weights`, and returns where each is.
std::vector<const float*> PackRows(const Threads& threads, const View& x, DType weights, Scratch& scratch);

// The two stages of LoraFactors, on the calling thread. `shrunk` is [rows, at least rank], zeroed before Shrink.
void Shrink(const LoraFactors& factors, DType dtype, std::span<const float* const> packed_rows, int64_t in,
            const View& shrunk);
void Expand(const LoraFactors& factors, DType dtype, const View& shrunk, const View& out);

class Projector {
 public:
  explicit Projector(const Threads& threads) : threads_(threads) {}

  // out[r] = weight[expert] packed_rows[r] + the adapter's terms. The segments cover the rows in order, and
  // the rows are packed for weight.float_type(). With `fp8_inputs`, an FP8 weight meets rows that are rounded to FP8.
  void Project(std::span<const float* const> packed_rows, std::span<const Segment> segments, const Weight& weight,
               const LoraArgs& lora, bool fp8_inputs, const View& out);

 private:
  std::vector<const float*> RoundToFp8(std::span<const float* const> packed_rows, int64_t in);
  void MultiplyBase(std::span<const float* const> packed_rows, std::span<const Segment> segments, const Weight& weight,
                    const LoraArgs& lora, const View& out) const;
  void AddAdapters(std::span<const float* const> packed_rows, std::span<const Segment> segments, const Weight& weight,
                   const LoraArgs& lora, const View& out);

  const Threads& threads_;
  Scratch shrunk_;
  Scratch rounded_;
};

}  // namespace moiety::cpu
