// Every weight of a model, declared once: its spellings, its shape, and where this rank keeps its share.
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

// Memory that holds one or more parameters, stacked by rows. For routed experts it has a matrix per local slot.
struct Storage {
  Weight weight;  // Its data is null until the table is allocated.
  int moe_layer = -1;
  int first_slot = 0;  // Local. Not 0 for a pool of shared experts.
};

enum class Role : uint8_t {
  kFloats,
  kCodes,    // Of a packed matrix. MXFP4 has two in an element.
  kScales,   // Of a packed matrix. Its regions follow from those of its codes.
  kIndices,  // Whole numbers below Parameter::limit.
};

// One tensor of the checkpoint, or one per routed expert. A vector counts as a matrix of one row.
struct Parameter {
  std::string name;        // As released; "{e}" stands for an expert's logical id.
  std::string fused_name;  // For messages: a tensor that holds it for all experts.
  Shape shape;             // Of one expert.
  int experts = 0;         // 0 if it is not a routed expert's.
  Range rows;              // This rank's share; for a mixed-in shared expert, its share of each slice.
  Range cols;
  bool primary = true;  // No lower rank has the same share (placement aside).
  const Storage* storage = nullptr;
  int64_t storage_row = 0;  // Where the share starts within one matrix of the storage.
  int64_t storage_col = 0;
  // Under mix placement, a shared MLP's matrix is `slices` logical experts from `first_expert` on.
  int slices = 0;
  int first_expert = 0;
  bool sliced_by_rows = true;
  // Dummy weights are uniform in mean +- spread.
  float mean = 0;
  float spread = 0;
  Role role = Role::kFloats;
  int partner = -1;           // The scales of these codes, or the codes of these scales.
  bool power_of_two = false;  // The scales that the engine chooses when it quantises this matrix.
  int limit = 0;

  WeightFormat format() const { return storage->weight.format(); }
  // As stored.
  DType dtype() const { return (role == Role::kScales ? storage->weight.scales : storage->weight.values).dtype; }
  int64_t total_rows() const { return shape.size() == 2 ? shape[0] : 1; }
  int64_t total_cols() const { return shape.back(); }
  // With "{e}" filled in.
  std::string NameOf(int expert) const;
};

// How a tensor holds some parameters for all experts.
enum class Stacking : uint8_t {
  kByRows,       // [experts, rows of one parameter after the other's, cols]
  kInterleaved,  // The parameters take turns row by row; vectors, as [experts, elements], element by element.
  kInGroups,     // Interleaved MXFP4 codes, [experts, rows, groups, 16].
  kTransposed,   // Interleaved floats, [experts, cols, rows].
};

// One whole matrix within an incoming tensor. Its element (r, c) has the index offset + r * row_step + c * col_step.
struct Piece {
  int parameter = 0;
  int expert = 0;
  int64_t offset = 0;
  int64_t row_step = 0;
  int64_t col_step = 1;
  bool quantise = false;  // The parameter is codes or scales, and the matrix holds the floats to make them from.
};

// Names that start with `prefix` and end with `suffix` are not used.
struct SkipRule {
  std::string prefix;
  std::string suffix;
  std::string reason;
  std::string witness;  // If not empty, a checkpoint or a push may use the rule only if it has a tensor of this name.
};

// What an incoming tensor is.
struct Resolution {
  std::vector<Piece> pieces;
  std::string skipped;  // If not empty, the declared rule by which it is not used.
  std::string witness;  // That rule's.
  bool tied = false;    // A second name of a tied weight: either may come, and if both do they must be equal.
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

  // Declaring. References stay valid for the table's life.
  const Storage& AddStorage(const Storage& storage) { return storages_.emplace_back(storage); }
  const Storage& AddStorage(DType dtype, int64_t rows, int64_t cols) {
    return AddStorage({{View::Dense(nullptr, dtype, rows, cols)}});
  }
  int Add(Parameter parameter);
  int AddScales(int codes, std::string name, std::string fused_name);
  void AddSpelling(int parameter, const std::string& name, bool tied = false);
  void AddAlias(const std::string& declared, const std::string& name);
  void AddFusedSpelling(std::vector<int> parameters, const std::string& name, Stacking stacking = Stacking::kByRows);
  void AddSkipRule(SkipRule rule) { skip_rules_.push_back(std::move(rule)); }
  // Its names gain the spellings that the renames give them.
  const LoraTarget& AddLoraTarget(LoraTarget target);
  // Adapter tensors under it are skipped.
  void AddDraftPrefix(const std::string& prefix);
  // What is declared from now on is the draft head's. No adapter sees its targets, and `prefix` is no longer skipped.
  void BeginDraftHead(const std::string& prefix);
  bool InDraftHead(int parameter) const { return first_draft_parameter_ >= 0 && parameter >= first_draft_parameter_; }

  Status Allocate(Device& device);

  // Takes any declared spelling, with trainers' wrappers in it. Refuses an unknown name, a wrong shape or a wrong type,
  // by name. Floats for a packed matrix stand for its codes and its scales. Any thread.
  StatusOr<Resolution> Resolve(const std::string& name, DType dtype, const Shape& shape) const;
  // The same for a checkpoint's tensor, which is never quantised.
  StatusOr<Resolution> ResolveStored(const HostTensor& tensor) const;
  // Every copy on this rank under the current placement; none if the expert is elsewhere.
  std::vector<Region> Regions(int parameter, int expert) const;

  const Topology& topology() const { return topology_; }
  const Renames& renames() const { return renames_; }
  const std::vector<std::string>& draft_prefixes() const { return draft_prefixes_; }
  const std::vector<Parameter>& parameters() const { return parameters_; }
  const std::deque<Storage>& storages() const { return storages_; }
  std::deque<LoraTarget>& lora_targets() { return lora_targets_; }
  const std::deque<LoraTarget>& lora_targets() const { return lora_targets_; }
  // Set before expert storage is declared. Later it changes only between steps, through ExpertTables.
  Placement& placement() { return placement_; }
  const Placement& placement() const { return placement_; }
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
  std::vector<std::string> draft_prefixes_;
  Placement placement_;
  std::deque<Storage> storages_;
  std::vector<Parameter> parameters_;
  std::unordered_map<std::string, Spelling> spellings_;
  std::vector<SkipRule> skip_rules_;
  std::deque<LoraTarget> lora_targets_;
  std::deque<LoraTarget> draft_targets_;
  int first_draft_parameter_ = -1;
  Buffer memory_;
};

// Checks that a set of incoming tensors names each matrix at most once, and, if it is to be whole, at least once.
class Coverage {
 public:
  explicit Coverage(const ParameterTable& table);

  Status Add(const std::string& name, const Resolution& resolution);
  // Refuses a tensor without one that it needs: codes and scales need each other, and a skipped one its witness.
  Status RequireCompanions() const;
  // The draft head may be missing, but only as a whole.
  Status RequireAll() const;
  // Whether any of its tensors has been added.
  bool has_draft_head() const { return has_draft_head_; }

 private:
  static constexpr uint8_t kOwnName = 1;
  static constexpr uint8_t kTiedName = 2;

  const ParameterTable& table_;
  std::map<std::string, std::string> needed_witnesses_;  // Each with a tensor that needs it.
  std::set<std::string> witnesses_;
  std::vector<std::vector<uint8_t>> seen_;  // [parameter][expert]
  bool has_draft_head_ = false;
};

}  // namespace moiety
