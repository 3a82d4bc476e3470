// Layers declare their weights through this, which needs no device.
#pragma once

#include <string>
#include <vector>

#include "lora/target.h"
#include "runtime/layers/cache.h"
#include "runtime/layers/config.h"
#include "runtime/weights/parameter_table.h"

namespace moiety {

// Matrices stacked by rows into one weight, which adapters may target.
struct WeightSpec {
  LoraTarget target;
  bool bias = false;
  float dummy_gain = 1;  // The size of dummy outputs, for inputs of size 1.
};

struct DeclaredWeight {
  const Storage* weight = nullptr;
  const Storage* bias = nullptr;  // Optional.
  const LoraTarget* target = nullptr;
  std::vector<int> parameters;  // One per part.
};

// Scratch values for each row: of the activation type, and of four bytes.
struct ScratchNeed {
  int64_t activations = 0;
  int64_t words = 0;
};

class Builder {
 public:
  Builder(const ModelConfig& config, DType dtype, ParameterTable& table)
      : config_(config), dtype_(dtype), table_(table) {}

  const ModelConfig& config() const { return config_; }
  const Topology& topology() const { return table_.topology(); }
  DType dtype() const { return dtype_; }
  ParameterTable& table() { return table_; }

  // This rank's share of `count` units of `width` values. A count that does not divide is kept as the builder's error.
  Range Share(int64_t count, int64_t width, const std::string& what);
  Range ShareOrRepeat(int64_t count, int64_t width, const std::string& what);
  const Status& status() const { return status_; }

  DeclaredWeight DeclareWeight(WeightSpec spec);
  const Storage& DeclareNorm(const std::string& module, int64_t size, Range share);
  const Storage& DeclareNorm(const std::string& module, int64_t size) { return DeclareNorm(module, size, {0, size}); }
  const Storage& DeclareFloatVector(const std::string& name, int64_t size);

  // Returns the cache's place in Step::caches.
  int DeclareCache(const CacheSpec& spec) {
    caches_.push_back(spec);
    return static_cast<int>(caches_.size()) - 1;
  }
  const std::vector<CacheSpec>& caches() const { return caches_; }

  // Each sublayer says what it takes; scratch() is enough for any.
  void NeedScratch(int64_t activations, int64_t words = 0);
  ScratchNeed scratch() const { return scratch_; }

 private:
  Range Scaled(const StatusOr<Range>& share, int64_t width);
  // Whether no lower rank holds this rank's share of `total`.
  bool FirstHolder(int64_t share, int64_t total) const;
  int DeclareVector(const std::string& name, int64_t size, Range share, const Storage& storage, int64_t at, float mean);
  int DeclarePart(const WeightSpec& spec, const LoraPart& part, const Storage& storage, int64_t at);

  const ModelConfig& config_;
  DType dtype_;
  ParameterTable& table_;
  Status status_;
  ScratchNeed scratch_;
  std::vector<CacheSpec> caches_;
};

// A matrix that is whole on every rank, one cut by `rows`, and one cut by `cols`.
LoraPart WholePart(std::string module, int64_t out, int64_t in);
LoraPart RowsPart(std::string module, int64_t out, int64_t in, Range rows);
LoraPart ColsPart(std::string module, int64_t out, int64_t in, Range cols);

}  // namespace moiety
