// The matrix product with LoRA adapters that the CPU's Linear and Experts are built on.
//
// Its inputs are "packed rows": copies of the rows in the element order that the SIMD kernel wants (see PackRow in
// simd.h), passed as a list of pointers so that several routes can share one token's row. This is unrelated to a packed
// weight, which is a quantised one.
#pragma once

#include <span>
#include <vector>

#include "core/weight.h"
#include "kernels/cpu/work.h"
#include "kernels/lora_args.h"

namespace moiety::cpu {

// Consecutive rows of a product that use the same expert and the same adapter slot (-1 for none).
struct Segment {
  int64_t first = 0;
  int64_t rows = 0;
  int expert = 0;
  int slot = -1;
};

// Adds one row to the last segment, or starts a new segment if its expert or adapter slot differs.
void AppendRow(std::vector<Segment>& segments, int expert, int slot);
// The segments of rows [first_row, first_row + rows) of a call without experts. They count rows from first_row.
std::vector<Segment> SegmentsOf(const LoraArgs& lora, int64_t first_row, int64_t rows);
// The adapter record for an adapter slot, expert and part. All zeros if `slot` is -1.
const LoraFactors& FactorsOf(const LoraArgs& lora, int slot, int64_t experts = 1, int expert = 0, int part = 0);
View FactorA(const LoraFactors& factors, DType dtype, int64_t in);
View FactorB(const LoraFactors& factors, DType dtype);

// Packs the rows of `x` into `scratch`, for weights of type `weights`, and returns where each is.
std::vector<const float*> PackRows(const Threads& threads, const View& x, DType weights, Scratch& scratch);

// The shrink and expand stages of LoraFactors, on the calling thread. `shrunk` is [rows, at least the LoRA rank], and
// must be zeroed before Shrink.
void Shrink(const LoraFactors& factors, DType dtype, std::span<const float* const> packed_rows, int64_t in,
            const View& shrunk);
void Expand(const LoraFactors& factors, DType dtype, const View& shrunk, const View& out);

class Projector {
 public:
  explicit Projector(const Threads& threads) : threads_(threads) {}

  // out[r] = weight[expert of r] * packed_rows[r] + the adapter's terms. The segments must cover the rows in order, and
  // the rows must be packed for weight.float_type(). With `fp8_inputs` and an FP8 weight, the rows are rounded to FP8
  // for the base product.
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
