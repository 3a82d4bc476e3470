// Random adapter tables, their reference arithmetic, and two pretended ranks that share them.
#pragma once

#include <array>
#include <functional>
#include <vector>

#include "tests/kernels/fixture.h"

namespace moiety::testing {

struct AdapterSpec {
  std::vector<int> ranks;  // By slot. 0 leaves a slot unadapted; no slots means no table.
  bool sharded = false;    // Two peers divide the rows of A, and both have the same half of B.
  bool bias = false;
  bool replace = false;  // Slots 1 and 2 have a replacement.
};

std::string Describe(const AdapterSpec& spec);

struct AdaptedShape {
  int in = 0;  // For an embedding, the vocabulary rows of one peer.
  std::vector<int> parts;
  int experts = 1;
  bool embedding = false;
};

// Sums over two ranks that run one after the other. A sum is right once the other peer has reached it with right
// inputs.
class PeerReducer : public Reducer {
 public:
  explicit PeerReducer(Device& device) : device_(device) {}

  void Sum(View values) override;
  // Calls `work` for peers 1 and 0 in turn, until every sum of the last call, which is peer 0's, is right.
  void Run(const std::function<void(int peer)>& work);

 private:
  Device& device_;
  int peer_ = 0;
  size_t calls_ = 0;
  std::array<std::vector<std::vector<float>>, 2> given_;  // [peer][call]
};

// Some parts and experts of every slot are left unadapted.
class Adapters {
 public:
  Adapters(Rig& rig, AdapterSpec spec, AdaptedShape shape);

  int slots() const { return static_cast<int>(spec_.ranks.size()); }
  // `reducer` is used if the table is sharded.
  LoraArgs Args(const Tensor& row_slots, int peer = 0, Reducer* reducer = nullptr) const;
  // Moves slot s to slots[s] and expert e to experts[e], on the device only.
  void Rearrange(const std::vector<int32_t>& slots, const std::vector<int32_t>& experts);

  // The references give what peer 0 computes.
  const Tensor& WeightFor(int slot, const Tensor& base) const;
  // The base weight meets `base_x`, if that is given.
  Row Project(const Tensor& base, int slot, int expert, const Row& x, const Row& base_x = {}) const;
  void AddEmbeddingTerm(int slot, int token, Row& y) const;
  // A row of base + scale * B A, for one part with whole factors.
  Row MergedRow(const Tensor& base, int slot, int row) const;

 private:
  struct Record {
    std::array<Tensor, 2> a;
    Tensor b;
    Tensor bias;
    Tensor replacement;
    std::array<LoraFactors, 2> factors = {};
  };

  Record MakeRecord(int slot, int expert, int part);
  const Record& RecordOf(int slot, int expert, int part) const;
  static void Expand(const Record& record, const Row& shrunk, double* y);

  Rig& rig_;
  AdapterSpec spec_;
  AdaptedShape shape_;
  std::array<int32_t, kMaxLoraParts + 1> part_begin_ = {};
  std::vector<Record> records_;
  std::array<Tensor, 2> tables_;
};

// A slot or -1 for each row, in runs of mixed lengths.
std::vector<int32_t> RandomRowSlots(Rig& rig, int rows, int slots);

}  // namespace moiety::testing
