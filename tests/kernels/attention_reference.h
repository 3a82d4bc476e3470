// Random attention layers with inputs for whole sequences, and what they should compute.
#pragma once

#include <cmath>
#include <memory>
#include <numeric>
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
  bool sinks = false;
  int rope_dim = 0;  // 0 stands for head_dim, and -1 for no RoPE.
  bool gated = false;
  float norm_offset = 0;
  bool fp8_cache = false;
};

struct LatentCase {
  int heads = 0;
  int nope_dim = 0;
  int rope_dim = 0;
  int value_dim = 0;
  int latent_dim = 0;
  std::vector<int> ranks;  // Of the adapters on kv_b.
  RopePairing pairing = RopePairing::kAdjacent;
  int top_k = 0;       // If positive, each token attends to so many positions, chosen at random.
  int scale_rows = 0;  // If positive, kv_b is FP8.
};

// A step's rows on the device.
struct LayerStep {
  Tensor adapters;
  Tensor inputs;
  Tensor selection;
  Tensor out;
};

// The mean of the first `width` of value(p), weighted by the softmax of scale * dot(query, key(p)) and the sink.
template <typename Key, typename Value>
Row SoftmaxMean(const Row& query, double scale, double sink, const std::vector<int32_t>& positions, int64_t width,
                const Key& key, const Value& value) {
  Row sum(width);
  if (positions.empty()) return sum;
  double total = std::exp(sink);
  for (const int p : positions) {
    const double weight = std::exp(scale * std::inner_product(query.begin(), query.end(), key(p).begin(), 0.0));
    const Row& row = value(p);
    for (int i = 0; i < width; ++i) sum[i] += weight * row[i];
    total += weight;
  }
  for (double& element : sum) element /= total;
  return sum;
}

// From negligible to outweighing hundreds of positions.
Tensor RandomSinks(Rig& rig, int heads);
// A row of a selection: min(visible, top_k) random entries in rising order, then -1.
std::vector<int32_t> RandomSelection(Rig& rig, int visible, int top_k);

class AttentionLayer {
 public:
  virtual ~AttentionLayer() = default;

  const std::vector<int>& lengths() const { return lengths_; }
  // A row for every token of every sequence.
  const Tensor& inputs() const { return inputs_; }
  int RowOf(Token token) const {
    const Token parent = parents_[token.sequence];
    return token.position < parent.position ? RowOf({parent.sequence, token.position})
                                            : first_rows_[token.sequence] + token.position;
  }
  // Gives a sequence the inputs that another has before parent.position.
  void Fork(int sequence, Token parent) { parents_[sequence] = parent; }

  virtual std::string name() const = 0;
  virtual int heads() const = 0;
  virtual int value_dim() const = 0;
  virtual int cache_width() const = 0;
  virtual int AdapterOf(int sequence) const = 0;
  virtual int window() const { return 0; }
  virtual DType cache_dtype() const { return rig_.activations(); }
  // Empty unless attention is sparse.
  virtual std::vector<int32_t> SelectionOf(Token /*token*/) { return {}; }
  virtual void Queue(const AttentionBatch& batch, const LayerStep& step, View cache) = 0;
  virtual Row Reference(Token token, int head) = 0;
  // Multiplications in one call of Reference.
  virtual int64_t ReferenceCost(int position) const = 0;

 protected:
  AttentionLayer(Rig& rig, std::vector<int> lengths, int input_width, int rope_width, RopePairing pairing);

  Rope rope() const { return {rope_table_.cols() > 0 ? rope_table_.view() : View(), pairing_}; }
  Row Slice(Token token, int begin, int count) const;
  Row Rotated(const Row& x, int position) const;

  Rig& rig_;

 private:
  std::vector<int> lengths_;
  std::vector<int> first_rows_;
  std::vector<Token> parents_;
  Tensor inputs_;
  Tensor rope_table_;
  RopePairing pairing_;
};

std::unique_ptr<AttentionLayer> MakeLayer(Rig& rig, const GroupedCase& c, const std::vector<int>& lengths);
std::unique_ptr<AttentionLayer> MakeLayer(Rig& rig, const LatentCase& c, const std::vector<int>& lengths);

}  // namespace moiety::testing
