// Every weight of a model, declared once: its spellings, its shape, and where this rank keeps its share.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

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

  DType dtype() const { return storage->weight.values.dtype; }
  int64_t total_rows() const { return shape.size() == 2 ? shape[0] : 1; }
  int64_t total_cols() const { return shape.back(); }
  // With "{e}" filled in.
  std::string NameOf(int expert) const;
};

// One whole matrix within an incoming tensor.
struct Piece {
  int parameter = 0;
  int expert = 0;
  int64_t offset = 0;  // In elements.
};

// Names that start with `prefix` and end with `suffix` are not used.
struct SkipRule {
  std::string prefix;
  std::string suffix;
  std::string reason;
  std::string witness;  // If not empty, a whole checkpoint may use the rule only if it has a tensor of this name.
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
  explicit ParameterTable(const Topology& topology) : topology_(topology) {}
  ParameterTable(const ParameterTable&) = delete;
  ParameterTable& operator=(const ParameterTable&) = delete;

  // Declaring. References stay valid for the table's life.
  const Storage& AddStorage(DType dtype, int64_t rows, int64_t cols, int moe_layer = -1);
  int Add(Parameter parameter);
  void AddSpelling(int parameter, const std::string& name, bool tied = false);
  // A tensor [experts, rows of all `parameters`, cols] that holds them for every expert.
  void AddFusedSpelling(std::vector<int> parameters, const std::string& name);
  void AddSkipRule(SkipRule rule) { skip_rules_.push_back(std::move(rule)); }
  const LoraTarget& AddLoraTarget(LoraTarget target);
  // What is declared from now on is the draft head's. No adapter sees its targets.
  void BeginDraftHead() { first_draft_parameter_ = static_cast<int>(parameters_.size()); }
  bool InDraftHead(int parameter) const { return first_draft_parameter_ >= 0 && parameter >= first_draft_parameter_; }

  Status Allocate(Device& device);

  // Takes any declared spelling, with trainers' wrappers in it. Refuses an unknown name, a wrong shape or a type that
  // is not a plain float, by name. Any thread.
  StatusOr<Resolution> Resolve(const std::string& name, DType dtype, const Shape& shape) const;
  // Every copy on this rank under the current placement; none if the expert is elsewhere.
  std::vector<Region> Regions(int parameter, int expert) const;

  const Topology& topology() const { return topology_; }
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
    bool tied = false;
  };

  Topology topology_;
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
  Status RequireAll() const;

 private:
  static constexpr uint8_t kOwnName = 1;
  static constexpr uint8_t kTiedName = 2;

  const ParameterTable& table_;
  std::map<std::string, std::string> needed_witnesses_;  // Each with a tensor that needs it.
  std::set<std::string> witnesses_;
  std::vector<std::vector<uint8_t>> seen_;  // [parameter][expert]
};

}  // namespace moiety
