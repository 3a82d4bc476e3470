// Layers declare their weights, KV caches and buffers through a Builder while they are constructed. It only records
// them, so a model can be described without a device.
#pragma once

#include <string>
#include <vector>

#include "lora/target.h"
#include "parallel/sharded_weight.h"
#include "runtime/layers/buffers.h"
#include "runtime/layers/cache.h"
#include "runtime/layers/config.h"
#include "runtime/weights/parameter_table.h"

namespace moiety {

class Formats;

// A linear weight, as a layer declares it.
struct WeightSpec {
  ShardedWeight weight;
  Purpose purpose = Purpose::kProjection;
  bool bias = false;
  bool never_packed = false;  // It stays in floats whatever the model's quantisation is. So does a replaceable weight.

  // What adapters may do with it. LoraTarget explains these.
  LoraStages stage = LoraStages::kAll;
  bool replaceable = false;
  bool trainer_may_lack = false;
  std::vector<std::string> fused_modules;
  std::vector<std::string> companions;
};

struct DeclaredWeight {
  const Storage* weight = nullptr;
  const Storage* bias = nullptr;  // Null without a bias. For routed experts it has a row for each local expert slot.
  const LoraTarget* target = nullptr;
  const Storage* pool = nullptr;  // The shared experts, if the placement keeps them in a pool of their own.
};

inline View ValuesIfAny(const Storage* storage) { return storage != nullptr ? storage->weight.values : View{}; }

// The scratch memory that a sublayer takes for each row of a step.
struct ScratchNeed {
  int64_t activations = 0;  // Values of the activation type.
  int64_t words = 0;        // Values of four bytes.
};

class Builder {
 public:
  Builder(const ModelConfig& config, DType dtype, const Formats& formats, ParameterTable& table)
      : config_(config), dtype_(dtype), formats_(formats), table_(table) {}

  const ModelConfig& config() const { return config_; }
  const Topology& topology() const { return table_.topology(); }
  DType dtype() const { return dtype_; }
  ParameterTable& table() { return table_; }

  // The first error of any declaration. Declaring goes on after an error, so that layers need no error paths.
  const Status& status() const { return status_; }
  // True if mix placement put shared experts among routed experts of another format. The model must then be declared
  // again, with a placement that has a pool for the shared ones.
  bool needs_pool() const { return needs_pool_; }

  // This rank's range of values, when `count` units (such as heads) of `width` values each are divided among the
  // tensor-parallel group. If they do not divide, the error calls the count `what`.
  Range Share(int64_t count, int64_t width, const std::string& what);
  // The same, but with fewer units than ranks, several ranks hold the same unit.
  Range ShareOrRepeat(int64_t count, int64_t width, const std::string& what);
  // This rank's range of the intermediate size of a dense MLP or of a routed expert. Shards begin where a block of
  // quantisation scales does, or where fast kernels can read, so they may differ in size.
  Range ShareOfWidth(int64_t width, bool routed, const std::string& what);

  // The weight gets the format that the checkpoint or the config gives it, and scales if that format is packed.
  DeclaredWeight DeclareWeight(WeightSpec spec);
  // Whether DeclareWeight would give this dense matrix a packed format.
  bool IsPacked(const MatrixShard& part) const;
  const Storage& DeclareNorm(const std::string& module, int64_t size, Range share);
  const Storage& DeclareNorm(const std::string& module, int64_t size) { return DeclareNorm(module, size, {0, size}); }
  // These take a tensor's whole name. A bias is stored in the type of the weights, and the "Float" ones in F32.
  const Storage& DeclareBias(const std::string& name, int64_t size);
  const Storage& DeclareFloatVector(const std::string& name, int64_t size, Range share,
                                    Purpose purpose = Purpose::kVector);
  const Storage& DeclareFloatVector(const std::string& name, int64_t size) {
    return DeclareFloatVector(name, size, {0, size});
  }
  // The weights [channels, 1, taps] of a depthwise convolution, or its bias. This rank holds the channels in `bands`.
  const Storage& DeclareConvolution(const std::string& name, int64_t channels, int taps, std::vector<Range> bands);
  const Storage& DeclareBandedBias(const std::string& name, int64_t channels, std::vector<Range> bands);
  const Storage& DeclareFloatMatrix(const std::string& name, int64_t rows, int64_t cols, Purpose purpose);
  // An I32 matrix whose values must be below `limit`.
  const Storage& DeclareIndexTable(const std::string& name, int64_t rows, int64_t cols, int limit);

  // Returns the cache's index in Step::caches.
  int DeclareCache(const CacheSpec& spec);
  const std::vector<CacheSpec>& caches() const { return caches_; }

  // These return a number for Step::buffers. Equal declarations get the same number, and so share their memory.
  int DeclareRope(const RopeConfig& rope);
  int DeclareRowBuffer(const RowBufferSpec& spec);
  const BufferSpecs& buffers() const { return buffers_; }

  // Each sublayer declares what it takes. Sublayers run one at a time, so scratch() is the largest need so far.
  void NeedScratch(int64_t activations, int64_t words = 0);
  ScratchNeed scratch() const { return scratch_; }

 private:
  Range Scaled(const StatusOr<Range>& share, int64_t width);
  // Whether this is the lowest of the ranks that hold the same `share` values out of `total`.
  bool FirstHolder(int64_t share, int64_t total) const;
  Parameter Vector(const std::string& name, int64_t size, Range share, const Storage& storage) const;
  Parameter WholeMatrix(const std::string& name, DType dtype, int64_t rows, int64_t cols);

  // The steps of DeclareWeight, in declare_weight.cc. With `shared` they handle the shared MLP that mix placement puts
  // among the routed experts, instead of the weight's own matrices.
  WeightFormat ChooseFormat(const WeightSpec& spec, bool shared);
  const Storage& StoreMatrices(const ShardedWeight& sharded, WeightFormat format, Range expert_slots);
  int DeclarePart(const WeightSpec& spec, size_t index, const Storage& storage, bool shared);
  void CheckColumnCut(const std::string& module, WeightFormat format, int64_t in, Range cols);
  void DeclareStacks(const ShardedWeight& sharded, const std::vector<int>& parameters);
  const Storage& DeclareBiases(const ShardedWeight& sharded, const Weight& weight);

  const ModelConfig& config_;
  DType dtype_;
  const Formats& formats_;
  ParameterTable& table_;
  Status status_;
  bool needs_pool_ = false;
  ScratchNeed scratch_;
  std::vector<CacheSpec> caches_;
  BufferSpecs buffers_;
};

// Each describes an [out, in] matrix. This rank holds all of it, only its `rows`, or only its `cols`.
MatrixShard WholePart(std::string module, int64_t out, int64_t in);
MatrixShard RowsPart(std::string module, int64_t out, int64_t in, Range rows);
MatrixShard ColsPart(std::string module, int64_t out, int64_t in, Range cols);
// This rank holds several ranges of its rows.
MatrixShard BandsPart(std::string module, int64_t out, int64_t in, std::vector<Range> bands);

}  // namespace moiety
