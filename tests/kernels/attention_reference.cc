#include "tests/kernels/attention_reference.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <optional>
#include <utility>

#include "core/quantise.h"
#include "tests/kernels/adapters.h"

namespace moiety::testing {
namespace {

constexpr float kEps = 0.01F;
// The deviation of scores: enough for a few positions to stand out even in a long context.
constexpr double kSharpness = 1.5;

double Dot(const Row& a, const Row& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }

// Random codes, with scales that differ from block to block.
class Fp8Matrix {
 public:
  Fp8Matrix(Rig& rig, int rows, int cols, int scale_rows)
      : codes_(RoundUp(int64_t{rows} * cols, sizeof(int32_t))),
        scales_(rig.device(), DType::kF32, CeilDiv(rows, scale_rows), CeilDiv(cols, kFp8Group)) {
    for (uint8_t& code : codes_) code = FloatToE4m3(static_cast<float>(16 * rig.Noise()));
    device_codes_ = rig.Structs(codes_);
    for (int64_t i = 0; i < scales_.view().elements(); ++i) {
      scales_.Set(i / scales_.cols(), i % scales_.cols(), (1 + 0.5 * rig.Noise()) / 16 / std::sqrt(cols));
    }
    scales_.Upload();
    weight_ = {.values = View::Dense(device_codes_.view().data, DType::kF8E4M3, rows, cols),
               .scales = scales_.view(),
               .scale_rows = scale_rows,
               .factor_type = rig.weights()};
  }

  const Weight& weight() const { return weight_; }
  double at(int row, int col) const {
    return E4m3ToFloat(codes_[row * weight_.in() + col]) * scales_.at(row / weight_.scale_rows, col / kFp8Group);
  }

 private:
  std::vector<uint8_t> codes_;
  Tensor device_codes_;
  Tensor scales_;
  Weight weight_;
};

class GroupedLayer : public AttentionLayer {
 public:
  GroupedLayer(Rig& rig, const GroupedCase& c, const std::vector<int>& lengths)
      : AttentionLayer(rig, lengths, ((c.gated ? 2 : 1) * c.heads + 2 * c.kv_heads) * c.head_dim,
                       c.rope_dim != 0 ? std::max(c.rope_dim, 0) : c.head_dim, c.pairing),
        case_(c),
        scale_(static_cast<float>(kSharpness / std::sqrt(c.head_dim))),
        q_norm_(c.norm ? rig.RandomScales(c.head_dim) : Tensor()),
        k_norm_(c.norm ? rig.RandomScales(c.head_dim) : Tensor()),
        sinks_(c.sinks ? RandomSinks(rig, c.heads) : Tensor()),
        known_(inputs().rows() * (c.heads + 2 * c.kv_heads)) {}

  std::string name() const override {
    return absl::StrCat(case_.heads, " heads, ", case_.kv_heads, " KV heads of ", case_.head_dim,
                        case_.norm ? ", norm" : "", ", clip ", case_.clip, ", window ", case_.window,
                        case_.sinks ? ", sinks" : "", case_.gated ? ", gated" : "",
                        case_.fp8_cache ? ", FP8 cache" : "", ", rotated ", rope().table.cols);
  }
  int heads() const override { return case_.heads; }
  int value_dim() const override { return case_.head_dim; }
  int cache_width() const override { return 2 * case_.kv_heads * case_.head_dim; }
  int AdapterOf(int /*sequence*/) const override { return -1; }
  int64_t ReferenceCost(int position) const override { return (2 * position + 20) * case_.head_dim; }

  int window() const override { return case_.window; }
  DType cache_dtype() const override { return case_.fp8_cache ? DType::kF8E4M3 : rig_.activations(); }

  void Queue(const AttentionBatch& batch, const LayerStep& step, View cache) override {
    rig_.backend().Attention(batch, {step.inputs.view(), case_.heads, case_.kv_heads, case_.head_dim, q_norm_.view(),
                                     k_norm_.view(), kEps, case_.clip, rope(), scale_, case_.window, cache,
                                     step.out.view(), sinks_.view(), case_.norm_offset, case_.gated});
  }

  Row Reference(Token token, int head) override {
    const int key_head = case_.heads + head / (case_.heads / case_.kv_heads);
    const auto key = [&](int p) -> const Row& { return Head({token.sequence, p}, key_head); };
    const auto value = [&](int p) -> const Row& { return Head({token.sequence, p}, key_head + case_.kv_heads); };
    const int first = case_.window > 0 ? std::max(0, token.position + 1 - case_.window) : 0;
    Row out = SoftmaxMean(Head(token, head), scale_, case_.sinks ? sinks_.at(0, head) : -HUGE_VAL,
                          Iota(token.position + 1 - first, first), case_.head_dim, key, value);
    if (!case_.gated) return out;
    const Row gate = Slice(token, (2 * head + 1) * case_.head_dim, case_.head_dim);
    for (int i = 0; i < case_.head_dim; ++i) out[i] /= 1 + std::exp(-gate[i]);
    return out;
  }

 private:
  // `head` counts through Q, K and V.
  const Row& Head(Token token, int head) {
    Row& x = known_[RowOf(token) * (case_.heads + 2 * case_.kv_heads) + head];
    if (!x.empty()) return x;
    x = Slice(token, (head + (case_.gated ? std::min(head, case_.heads) : 0)) * case_.head_dim, case_.head_dim);
    const bool is_value = head >= case_.heads + case_.kv_heads;
    const double rms = std::sqrt(Dot(x, x) / case_.head_dim + kEps);
    for (int i = 0; i < case_.head_dim; ++i) {
      if (case_.norm && !is_value)
        x[i] *= (case_.norm_offset + (head < case_.heads ? q_norm_ : k_norm_).at(0, i)) / rms;
      if (case_.clip > 0) x[i] = std::clamp<double>(x[i], -case_.clip, case_.clip);
    }
    if (!is_value) x = Rotated(x, token.position);
    if (case_.fp8_cache && head >= case_.heads) {
      for (double& value : x) value = E4m3ToFloat(FloatToE4m3(static_cast<float>(value)));
    }
    return x;
  }

  GroupedCase case_;
  float scale_;
  Tensor q_norm_;
  Tensor k_norm_;
  Tensor sinks_;
  std::vector<Row> known_;
};

// An input row holds the queries, then the latent.
class LatentLayer : public AttentionLayer {
 public:
  LatentLayer(Rig& rig, const LatentCase& c, const std::vector<int>& lengths)
      : AttentionLayer(rig, lengths, c.heads * (c.nope_dim + c.rope_dim) + c.latent_dim + c.rope_dim, c.rope_dim,
                       c.pairing),
        case_(c),
        q_width_(c.heads * (c.nope_dim + c.rope_dim)),
        scale_(static_cast<float>(kSharpness / std::sqrt(c.nope_dim + c.rope_dim))),
        kv_b_(rig.RandomWeight(c.heads * (c.nope_dim + c.value_dim), c.latent_dim)),
        adapters_(rig, {.ranks = c.ranks}, {c.latent_dim, {static_cast<int>(kv_b_.rows())}}),
        entries_(inputs().rows()),
        selections_(inputs().rows()) {
    if (c.scale_rows > 0) fp8_.emplace(rig, kv_b_.rows(), c.latent_dim, c.scale_rows);
  }

  std::string name() const override {
    return absl::StrCat(case_.heads, " heads, latent ", case_.latent_dim, "+", case_.rope_dim, ", ",
                        Describe({.ranks = case_.ranks}), ", top-k ", case_.top_k, fp8_ ? ", FP8" : "");
  }
  int heads() const override { return case_.heads; }
  int value_dim() const override { return case_.value_dim; }
  int cache_width() const override { return case_.latent_dim + case_.rope_dim; }
  int AdapterOf(int sequence) const override { return (sequence + 1) % (adapters_.slots() + 1) - 1; }
  int64_t ReferenceCost(int position) const override {
    return (2 * position + case_.nope_dim + case_.value_dim) * cache_width();
  }

  std::vector<int32_t> SelectionOf(Token token) override {
    if (token.sequence < 0 || case_.top_k == 0) return std::vector<int32_t>(case_.top_k, -1);
    std::vector<int32_t>& selection = selections_[RowOf(token)];
    if (selection.empty()) selection = RandomSelection(rig_, token.position + 1, case_.top_k);
    return selection;
  }

  void Queue(const AttentionBatch& batch, const LayerStep& step, View cache) override {
    const View inputs = step.inputs.view();
    rig_.backend().LatentAttention(
        batch, {inputs.Cols(0, q_width_), inputs.Cols(q_width_, cache_width()), case_.heads, case_.nope_dim,
                case_.value_dim, fp8_ ? fp8_->weight() : kv_b_.weight(), adapters_.Args(step.adapters), rope(), scale_,
                cache, step.out.view(), step.selection.view()});
  }

  // q . (W latent) = (q W) . latent, which spares expanding a key and a value for every position.
  Row Reference(Token token, int head) override {
    const int slot = AdapterOf(token.sequence);
    const int first_row = head * (case_.nope_dim + case_.value_dim);
    const int begin = head * (case_.nope_dim + case_.rope_dim);
    const Row nope = Slice(token, begin, case_.nope_dim);
    Row query(case_.latent_dim);
    for (int i = 0; i < case_.nope_dim; ++i) {
      const Row& weight = WeightRow(slot, first_row + i);
      for (int c = 0; c < case_.latent_dim; ++c) query[c] += nope[i] * weight[c];
    }
    const Row rotated = Rotated(Slice(token, begin + case_.nope_dim, case_.rope_dim), token.position);
    query.insert(query.end(), rotated.begin(), rotated.end());

    const auto entry = [&](int p) -> const Row& { return Entry({token.sequence, p}); };
    std::vector<int32_t> positions = case_.top_k > 0 ? SelectionOf(token) : Iota(token.position + 1);
    std::erase(positions, -1);
    const Row mixed = SoftmaxMean(query, scale_, -HUGE_VAL, positions, case_.latent_dim, entry, entry);
    Row out(case_.value_dim);
    for (int i = 0; i < case_.value_dim; ++i) out[i] = Dot(mixed, WeightRow(slot, first_row + case_.nope_dim + i));
    return out;
  }

 private:
  const Row& WeightRow(int slot, int row) {
    Row& merged = weight_rows_[{slot, row}];
    if (!merged.empty()) return merged;
    merged = adapters_.MergedRow(kv_b_, slot, row);
    for (int c = 0; fp8_ && c < case_.latent_dim; ++c) merged[c] += fp8_->at(row, c) - kv_b_.at(row, c);
    return merged;
  }

  const Row& Entry(Token token) {
    Row& entry = entries_[RowOf(token)];
    if (!entry.empty()) return entry;
    entry = Slice(token, q_width_, case_.latent_dim);
    const Row key = Rotated(Slice(token, q_width_ + case_.latent_dim, case_.rope_dim), token.position);
    entry.insert(entry.end(), key.begin(), key.end());
    return entry;
  }

  LatentCase case_;
  int q_width_;
  float scale_;
  Tensor kv_b_;
  std::optional<Fp8Matrix> fp8_;  // Stands in for kv_b_.
  Adapters adapters_;
  std::vector<Row> entries_;
  std::vector<std::vector<int32_t>> selections_;
  std::map<std::pair<int, int>, Row> weight_rows_;
};

}  // namespace

Tensor RandomSinks(Rig& rig, int heads) {
  Tensor sinks(rig.device(), DType::kF32, 1, heads);
  for (int head = 0; head < heads; ++head) sinks.Set(0, head, 4 + 3 * rig.Noise());
  sinks.Upload();
  return sinks;
}

std::vector<int32_t> RandomSelection(Rig& rig, int visible, int top_k) {
  std::vector<int32_t> selection = rig.Shuffled(visible);
  selection.resize(std::min(visible, top_k));
  std::ranges::sort(selection);
  selection.resize(top_k, -1);
  return selection;
}

AttentionLayer::AttentionLayer(Rig& rig, std::vector<int> lengths, int input_width, int rope_width, RopePairing pairing)
    : rig_(rig),
      lengths_(std::move(lengths)),
      first_rows_(lengths_.size() + 1),
      parents_(lengths_.size()),
      pairing_(pairing) {
  std::partial_sum(lengths_.begin(), lengths_.end(), first_rows_.begin() + 1);
  inputs_ = rig.Random(rig.activations(), first_rows_.back(), input_width);
  rope_table_ = Tensor(rig.device(), DType::kF32, *std::max_element(lengths_.begin(), lengths_.end()), rope_width);
  for (int position = 0; position < rope_table_.rows(); ++position) {
    for (int i = 0; i < rope_width / 2; ++i) {
      const double angle = 2 * rig.Noise();
      rope_table_.Set(position, i, std::cos(angle));
      rope_table_.Set(position, rope_width / 2 + i, std::sin(angle));
    }
  }
  rope_table_.Upload();
}

Row AttentionLayer::Slice(Token token, int begin, int count) const {
  Row x(count);
  for (int i = 0; i < count; ++i) x[i] = inputs_.at(RowOf(token), begin + i);
  return x;
}

Row AttentionLayer::Rotated(const Row& x, int position) const {
  const int half = static_cast<int>(rope_table_.cols() / 2);
  Row y = x;
  for (int i = 0; i < half; ++i) {
    const int a = pairing_ == RopePairing::kAdjacent ? 2 * i : i;
    const int b = pairing_ == RopePairing::kAdjacent ? 2 * i + 1 : half + i;
    const double cosine = rope_table_.at(position, i);
    const double sine = rope_table_.at(position, half + i);
    y[a] = x[a] * cosine - x[b] * sine;
    y[b] = x[b] * cosine + x[a] * sine;
  }
  return y;
}

std::unique_ptr<AttentionLayer> MakeLayer(Rig& rig, const GroupedCase& c, const std::vector<int>& lengths) {
  return std::make_unique<GroupedLayer>(rig, c, lengths);
}

std::unique_ptr<AttentionLayer> MakeLayer(Rig& rig, const LatentCase& c, const std::vector<int>& lengths) {
  return std::make_unique<LatentLayer>(rig, c, lengths);
}

}  // namespace moiety::testing
