// Random attention layers with inputs for whole sequences, and what they should compute.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "tests/kernels/fixture.h"

namespace moiety::testing {

struct Token {
  int sequence = 0;
  int position = 0;
};

struct GroupedCase {
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  bool norm = false;
  float clip = 0;
  int window = 0;
  RopePairing pairing = RopePairing::kHalfSplit;
};

struct LatentCase {
  int heads = 0;
  int nope_dim = 0;
  int rope_dim = 0;
  int value_dim = 0;
  int latent_dim = 0;
  std::vector<int> ranks;  // Of the adapters on kv_b.
  RopePairing pairing = RopePairing::kAdjacent;
};

class AttentionLayer {
 public:
  virtual ~AttentionLayer() = default;

  const std::vector<int>& lengths() const { return lengths_; }
  // A row for every token of every sequence.
  const Tensor& inputs() const { return inputs_; }
  int RowOf(Token token) const { return first_rows_[token.sequence] + token.position; }

  virtual std::string name() const = 0;
  virtual int heads() const = 0;
  virtual int value_dim() const = 0;
  virtual int cache_width() const = 0;
  virtual int AdapterOf(int sequence) const = 0;
  virtual void Queue(const AttentionBatch& batch, View inputs, const Tensor& adapters, View cache, View out) = 0;
  virtual Row Reference(Token token, int head) = 0;
  // Multiplications in one call of Reference.
  virtual int64_t ReferenceCost(int position) const = 0;

 protected:
  AttentionLayer(Rig& rig, std::vector<int> lengths, int input_width, int rope_width, RopePairing pairing);

  Rope rope() const { return {rope_table_.view(), pairing_}; }
  Row Slice(Token token, int begin, int count) const;
  Row Rotated(const Row& x, int position) const;

  Rig& rig_;

 private:
  std::vector<int> lengths_;
  std::vector<int> first_rows_;
  Tensor inputs_;
  Tensor rope_table_;
  RopePairing pairing_;
};

std::unique_ptr<AttentionLayer> MakeLayer(Rig& rig, const GroupedCase& c, const std::vector<int>& lengths);
std::unique_ptr<AttentionLayer> MakeLayer(Rig& rig, const LatentCase& c, const std::vector<int>& lengths);

}  // namespace moiety::testing
