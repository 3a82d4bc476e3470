// Layers declare their weights through this, which needs no device.
#pragma once

#include <string>
#include <vector>

#include "lora/target.h"
#include "runtime/layers/cache.h"
#include "runtime/layers/config.h"
#include "runtime/weights/parameter_table.h"

namespace moiety {

class Formats;

// Matrices stacked by rows into one weight, which adapters may target.
struct WeightSpec {
  LoraTarget target;
  bool bias = false;     // For routed experts, a row per slot.
  float dummy_gain = 1;  // The size of dummy outputs, for inputs of size 1.
  bool plain = false;    // Never packed. Nor is a target that adapters may replace.
};

struct DeclaredWeight {
  const Storage* weight = nullptr;
  const Storage* bias = nullptr;  // Optional.
  const LoraTarget* target = nullptr;
  std::vector<int> parameters;    // One per part.
  const Storage* pool = nullptr;  // The shared experts, if the placement has a pool for them.
};

// Scratch values for each row: of the activation type, and of four bytes.
struct ScratchNeed {
  int64_t activations = 0;
  int64_t words = 0;
};

class Builder {
 public:
  Builder(const ModelConfig& config, DType dtype, const Formats& formats, ParameterTable& table)
      : config_(config), dtype_(dtype), formats_(formats), table_(table) {}

  const ModelConfig& config() const { return config_; }
  const Topology& topology() const { return table_.topology(); }
  DType dtype() const { return dtype_; }
  ParameterTable& table() { return table_; }

  // This rank's share of `count` units of `width` values. A count that does not divide is kept as the builder's error.
  Range Share(int64_t count, int64_t width, const std::string& what);
  Range ShareOrRepeat(int64_t count, int64_t width, const std::string& what);
  // This rank's share of the intermediate size of a dense MLP or of a routed expert. The cuts keep to the blocks of
  // scales, or to what fast kernels can read, so shares may differ in size.
  Range ShareOfWidth(int64_t width, bool routed, const std::string& what);
  const Status& status() const { return status_; }
  // Shared experts were mixed in with routed ones of another format: declare the model again, with a pool for them.
  bool needs_pool() const { return needs_pool_; }

  // In the format that the checkpoint or config gives it, with its scales.
  DeclaredWeight DeclareWeight(WeightSpec spec);
  const Storage& DeclareNorm(const std::string& module, int64_t size, Range share);
  const Storage& DeclareNorm(const std::string& module, int64_t size) { return DeclareNorm(module, size, {0, size}); }
  // These take a tensor's whole name. A bias has the weights' float type, and the "float" ones are F32.
  const Storage& DeclareBias(const std::string& name, int64_t size);
  const Storage& DeclareFloatVector(const std::string& name, int64_t size, Range share);
  const Storage& DeclareFloatVector(const std::string& name, int64_t size) {
    return DeclareFloatVector(name, size, {0, size});
  }
  const Storage& DeclareFloatMatrix(const std::string& name, int64_t rows, int64_t cols, float dummy_spread);
  // I32, with values below `limit`.
  const Storage& DeclareIndexTable(const std::string& name, int64_t rows, int64_t cols, int limit);
  void AddAlias(const std::string& declared, const std::string& name) { table_.AddAlias(declared, name); }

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
  Parameter Vector(const std::string& name, int64_t size, Range share, const Storage& storage) const;
  Parameter WholeMatrix(const std::string& name, DType dtype, int64_t rows, int64_t cols);

  // In declare_weight.cc. `shared` is about the shared MLP that is mixed in with routed experts.
  WeightFormat ChooseFormat(const WeightSpec& spec, bool shared);
  const Storage& StoreMatrices(const LoraTarget& target, WeightFormat format, Range slots);
  int DeclarePart(const WeightSpec& spec, size_t index, const Storage& storage, bool shared);
  void CheckColumnCut(const std::string& module, WeightFormat format, int64_t in, Range cols);
  void DeclareStacks(const LoraTarget& target, const std::vector<int>& parameters);
  const Storage& DeclareBiases(const LoraTarget& target, const Weight& weight);

  const ModelConfig& config_;
  DType dtype_;
  const Formats& formats_;
  ParameterTable& table_;
  Status status_;
  bool needs_pool_ = false;
  ScratchNeed scratch_;
  std::vector<CacheSpec> caches_;
};

// A matrix that is whole on every rank, one cut by `rows`, and one cut by `cols`.
MatrixShard WholePart(std::string module, int64_t out, int64_t in);
MatrixShard RowsPart(std::string module, int64_t out, int64_t in, Range rows);
MatrixShard ColsPart(std::string module, int64_t out, int64_t in, Range cols);

}  // namespace moiety
