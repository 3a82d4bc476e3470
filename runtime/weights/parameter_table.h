// The table in which layers declare every weight once: the names that it may arrive under, its shape, and where this
// rank keeps its shard. Loading, pushes, checksums, adapters and memory estimates all read this table.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/names.h"
#include "core/safetensors.h"
#include "core/weight.h"
#include "eplb/placement.h"
#include "kernels/device.h"
#include "lora/target.h"
#include "parallel/topology.h"

namespace moiety {

// Device memory that holds one or more parameters, stacked by rows. For routed experts it has one such matrix for each
// of this rank's expert slots.
struct Storage {
  Weight weight;  // Its data is null until the table is allocated.
  int moe_layer = -1;
  int first_slot = 0;  // Its first expert slot on this rank, which is 0 except for a pool of shared experts.
  // Whether BF16 values may be stored in 12 bits. That speeds up experts and the head, which are bound by memory.
  bool compressible = false;
};

// What a parameter's elements are.
enum class Role : uint8_t {
  kFloats,
  kCodes,    // The quantised values of a packed matrix. One element may hold several.
  kScales,   // The scales of a packed matrix. Its regions follow from those of the codes.
  kIndices,  // Whole numbers below Parameter::limit.
};

// What a parameter does in the model.
enum class Purpose : uint8_t {
  kProjection,        // A matrix that multiplies activations. An embedding that is tied to the head is one too.
  kOutputProjection,  // The last matrix of a sublayer, whose product is added to the residual.
  kEmbedding,
  kNormWeight,
  kPositionBias,
  kVector,  // Any other vector, such as a bias or the attention sinks.
};

// One tensor of the checkpoint, or one for each routed expert. A vector counts as a matrix of one row, and a
// convolution's [channels, 1, taps] as a row for each channel.
struct Parameter {
  std::string name;        // As released; "{e}" stands for an expert's logical id.
  std::string fused_name;  // For messages, the name of a tensor that holds it for all experts.
  Shape shape;             // Of the whole tensor, for one expert.
  int experts = 0;         // 0 if it is not a routed expert's.
  Range rows;              // This rank's shard. For a mixed-in shared MLP, its shard of each slice.
  Range cols;
  bool primary = true;  // No lower rank holds the same shard, apart from replicas of an expert.
  const Storage* storage = nullptr;
  int64_t storage_row = 0;  // Where the shard starts within one matrix of the storage.
  int64_t storage_col = 0;
  // Under mix placement, a shared MLP's matrix is cut into `slices`: the logical experts from `first_expert` on.
  int slices = 0;
  int first_expert = 0;
  bool sliced_by_rows = true;
  Purpose purpose = Purpose::kProjection;
  int experts_per_token = 0;  // How many of the `experts` each token is routed to.
  Role role = Role::kFloats;
  int partner = -1;           // The index of the scales of these codes, or of the codes of these scales.
  bool power_of_two = false;  // When the engine quantises this matrix, its scales must be powers of two.
  int block_rows = 1;         // Of a packed matrix and its scales: how many rows share a scale in the checkpoint.
  int limit = 0;
  // If not empty, this rank's shard is these ranges of rows, or of a vector's columns, stored one after the other.
  std::vector<Range> bands;

  WeightFormat format() const { return storage->weight.format(); }
  // The type in device memory.
  DType dtype() const { return (role == Role::kScales ? storage->weight.scales : storage->weight.values).dtype; }
  int64_t total_rows() const { return shape.size() > 1 ? shape[0] : 1; }
  int64_t total_cols() const { return shape.back(); }
  // The columns before they are packed. Not for scales.
  int64_t total_inputs() const { return total_cols() * InputsPerElement(format()); }
  // The name with "{e}" filled in.
  std::string NameOf(int expert) const;
};

// How one incoming tensor holds one or more parameters for all experts.
enum class Stacking : uint8_t {
  kByRows,       // [experts, rows of one parameter after the other's, cols]
  kInterleaved,  // Rows alternate between the parameters. Vectors alternate by element, as [experts, elements].
  kInGroups,     // Interleaved MXFP4 codes, [experts, rows, groups, 16].
  kTransposed,   // Interleaved floats, [experts, cols, rows].
};

// One whole matrix within an incoming tensor. Its element (r, c) has the index offset + r * row_step + c * col_step.
// With a col_step of 0, the tensor has one scale for each row, which all the row's blocks take.
struct Piece {
  int parameter = 0;
  int expert = 0;
  int64_t offset = 0;
  int64_t row_step = 0;
  int64_t col_step = 1;
  bool quantise = false;  // The matrix holds floats, from which the parameter's codes or scales are to be made.
};

// Incoming tensors whose names start with `prefix` and end with `suffix` are skipped instead of refused.
struct SkipRule {
  std::string prefix;
  std::string suffix;
  std::string reason;
  std::string marker;  // If not empty, the rule holds only for a checkpoint or push that has a tensor of this name.
};

// Which parameters an incoming tensor fills, or why it fills none.
struct Resolution {
  std::vector<Piece> pieces;
  std::string skipped;  // If not empty, the reason of the SkipRule that applies.
  std::string marker;   // The marker of that rule.
  bool tied = false;    // It has the second name of a tied weight. If both names come, the values must be equal.
};

// A rectangle of a parameter's matrix, and the live memory on this rank that holds it.
struct Region {
  Range rows;
  Range cols;
  View live;
  bool primary = false;  // Over all ranks, the primary regions cover each matrix exactly once.
};

class ParameterTable {
 public:
  explicit ParameterTable(const Topology& topology, Renames renames = {})
      : topology_(topology), renames_(std::move(renames)) {}
  ParameterTable(const ParameterTable&) = delete;
  ParameterTable& operator=(const ParameterTable&) = delete;

  // Layers call these through their Builder. References stay valid for the table's life, and an int that is returned is
  // an index into parameters().
  const Storage& AddStorage(const Storage& storage) { return storages_.emplace_back(storage); }
  const Storage& AddStorage(DType dtype, int64_t rows, int64_t cols) {
    return AddStorage({{View::Dense(nullptr, dtype, rows, cols)}});
  }
  int Add(Parameter parameter);
  int AddScales(int codes, std::string name, std::string fused_name);
  void AddSpelling(int parameter, const std::string& name, bool tied = false);
  void AddFusedSpelling(std::vector<int> parameters, const std::string& name, Stacking stacking = Stacking::kByRows);
  void AddSkipRule(SkipRule rule) { skip_rules_.push_back(std::move(rule)); }
  // Each of the target's lists of names is extended by the other spellings that the renames allow.
  const LoraTarget& AddLoraTarget(LoraTarget target);
  void AddUnadaptedPart(const UnadaptedPart& part);
  // Everything that is declared after this belongs to the draft head, and is hidden from adapters. The rules that would
  // skip the tensors under `prefix` are removed.
  void BeginDraftHead(const std::string& prefix);
  bool InDraftHead(int parameter) const { return first_draft_parameter_ >= 0 && parameter >= first_draft_parameter_; }

  Status Allocate(Device& device);

  // Finds the parameters that a tensor fills. The name may be any declared spelling, and may contain the wrappers that
  // trainers add. An unknown name, a wrong shape or a wrong type is refused. Floats for a packed matrix fill both its
  // codes and its scales. It may be called on any thread.
  StatusOr<Resolution> Resolve(const std::string& name, DType dtype, const Shape& shape) const;
  // The same for a checkpoint's tensor. It refuses floats for a packed matrix, unless quantises_on_load().
  StatusOr<Resolution> ResolveStored(const HostTensor& tensor) const;
  // Where this rank keeps a parameter under the current placement. An expert has a region for each of its replicas on
  // this rank, so it may have none.
  std::vector<Region> Regions(int parameter, int expert) const;

  const Topology& topology() const { return topology_; }
  const Renames& renames() const { return renames_; }
  const std::vector<UnadaptedPart>& unadapted_parts() const { return unadapted_parts_; }
  const std::vector<Parameter>& parameters() const { return parameters_; }
  const std::deque<Storage>& storages() const { return storages_; }
  std::deque<LoraTarget>& lora_targets() { return lora_targets_; }
  const std::deque<LoraTarget>& lora_targets() const { return lora_targets_; }
  // Set before expert storage is declared. Later it changes only between steps, through ExpertTables.
  Placement& placement() { return placement_; }
  const Placement& placement() const { return placement_; }
  bool& quantises_on_load() { return quantises_on_load_; }
  // Whether BF16 matrices are stored in 12 bits where they can be.
  bool& compresses() { return compresses_; }
  bool InTwelveBits(const Storage& storage) const;
  // Without the extra room that 12-bit matrices take if their values pack badly.
  int64_t bytes() const;

 private:
  struct Spelling {
    std::vector<int> parameters;
    bool fused = false;
    Stacking stacking = Stacking::kByRows;
    bool tied = false;
  };

  void Register(const std::string& name, Spelling spelling);
  StatusOr<Resolution> SkipOrRefuse(const std::string& name, const std::string& released, int expert) const;

  Topology topology_;
  Renames renames_;
  std::vector<UnadaptedPart> unadapted_parts_;
  Placement placement_;
  std::deque<Storage> storages_;
  std::vector<Parameter> parameters_;
  std::unordered_map<std::string, Spelling> spellings_;
  std::vector<SkipRule> skip_rules_;
  std::deque<LoraTarget> lora_targets_;
  std::deque<LoraTarget> draft_targets_;
  int first_draft_parameter_ = -1;
  bool quantises_on_load_ = false;
  bool compresses_ = false;
  std::vector<Buffer> memory_;
};

// Tracks which matrices the tensors of a checkpoint or a push have filled, to refuse duplicates and omissions.
class Coverage {
 public:
  explicit Coverage(const ParameterTable& table);

  Status Add(const std::string& name, const Resolution& resolution);
  // Refuses codes without their scales, scales without their codes, and a skipped tensor without its rule's marker.
  Status RequireCompanions() const;
  // Also refuses any missing matrix. The draft head may be missing, but only as a whole.
  Status RequireAll() const;
  // Whether any tensor of the draft head has been added.
  bool has_draft_head() const { return has_draft_head_; }

 private:
  static constexpr uint8_t kOwnName = 1;
  static constexpr uint8_t kTiedName = 2;

  const ParameterTable& table_;
  std::map<std::string, std::string> needed_markers_;  // Each with the name of a tensor that needs it.
  std::set<std::string> markers_;
  std::vector<std::vector<uint8_t>> seen_;  // [parameter][expert]
  bool has_draft_head_ = false;
};

}  // namespace moiety
