// Runs the steps of a history through an attention layer on the device, and checks what each gives.
#pragma once

#include <algorithm>
#include <iterator>
#include <limits>
#include <vector>

#include "tests/kernels/attention_history.h"
#include "tests/kernels/attention_reference.h"

namespace moiety::testing {

// A step on the device.
struct Batch : LayerStep {
  std::vector<Token> tokens;
  std::vector<PrefillSpan> spans;
  Tensor device_spans, positions, sequences, shared_prefixes;
  bool rows_share_sequences = false;
};

// Runs steps against one poisoned cache, whose pages are handed out in a random order.
class Player {
 public:
  Player(Rig& rig, AttentionLayer& layer, Layout layout)
      : rig_(rig), layer_(layer), layout_(layout), done_(layer.lengths().size()) {
    const std::vector<int>& lengths = layer.lengths();
    const int64_t width = CeilDiv(*std::max_element(lengths.begin(), lengths.end()), kPageSize) + 3;
    int pages = 1;
    for (const int length : lengths) pages += static_cast<int>(CeilDiv(length, kPageSize));
    std::vector<int32_t> free = rig.Shuffled(pages);
    std::vector<int32_t> table(lengths.size() * width, free[0]);  // Nothing is ever written to that page.
    for (size_t s = 0; s < lengths.size(); ++s) {
      for (int p = 0; p * kPageSize < lengths[s]; ++p) table[s * width + p] = free[--pages];
    }
    page_table_ = rig.Ints(table, width);
    cache_ = Tensor(rig.device(), layer.cache_dtype(), std::ssize(free) * kPageSize, layer.cache_width());
    cache_.Upload();
  }

  Batch Prepare(const Step& step) {
    Batch batch;
    for (const auto& [s, parent, pages] : step.forks) {
      done_[s] = pages * kPageSize;
      layer_.Fork(s, {parent, done_[s]});
      for (int page = 0; page < pages; ++page) page_table_.Set(s, page, page_table_.at(parent, page));
    }
    page_table_.Upload();
    for (const int s : step.decode) {
      batch.tokens.push_back({s, s < 0 ? 0 : done_[s]++});
      batch.rows_share_sequences |= s >= 0 && std::ranges::count(step.decode, s) > 1;
    }
    for (const auto& [s, rows] : step.prefill) {
      batch.spans.push_back({static_cast<int32_t>(batch.tokens.size()), rows, done_[s]});
      for (int i = 0; i < rows; ++i) batch.tokens.push_back({s, done_[s]++});
    }
    std::vector<int32_t> positions, sequences, adapters, sources, selection;
    for (const Token& token : batch.tokens) {
      positions.push_back(token.position);
      sequences.push_back(token.sequence);
      adapters.push_back(token.sequence < 0 ? -1 : layer_.AdapterOf(token.sequence));
      sources.push_back(token.sequence < 0 ? -1 : layer_.RowOf(token));
      std::ranges::copy(layer_.SelectionOf(token), std::back_inserter(selection));
    }
    if (!selection.empty()) batch.selection = rig_.Ints(selection, std::ssize(selection) / std::ssize(sources));
    batch.device_spans = rig_.Structs(batch.spans);
    batch.positions = rig_.Ints(positions);
    batch.sequences = rig_.Ints(sequences);
    batch.adapters = rig_.Ints(adapters);
    batch.shared_prefixes = rig_.Poisoned(DType::kI32, std::ssize(step.decode), kSharedPrefixWords);
    batch.inputs = rig_.Select(layer_.inputs(), sources, layout_);
    batch.out = rig_.Poisoned(rig_.activations(), std::ssize(sources), layer_.heads() * layer_.value_dim(), layout_);
    return batch;
  }

  void Queue(const Batch& batch) {
    const int decode_rows = batch.spans.empty() ? static_cast<int>(batch.tokens.size()) : batch.spans[0].first_row;
    const AttentionBatch rows = {decode_rows,
                                 batch.spans,
                                 batch.device_spans.view().as<PrefillSpan>(),
                                 batch.positions.ints(),
                                 batch.sequences.ints(),
                                 page_table_.view(),
                                 batch.rows_share_sequences,
                                 batch.shared_prefixes.ints()};
    rig_.backend().FindSharedPrefixes(rows);
    layer_.Queue(rows, batch, cache_.view());
  }

  // Makes the entries of pages that the next step's windows have left point far outside the cache.
  void FreePagesBeforeTheWindow() {
    if (layer_.window() == 0) return;
    for (int s = 0; s < std::ssize(done_); ++s) {
      for (int page = 0; (page + 1) * kPageSize <= done_[s] + 1 - layer_.window(); ++page)
        page_table_.Set(s, page, kPoison);
    }
    page_table_.Upload();
  }

  // Checks every head of every row where that is cheap, and a random sample of them otherwise.
  void Expect(Batch& batch) {
    constexpr int64_t kBudget = 12'000'000;
    int64_t cost = 0;
    for (const Token& token : batch.tokens) cost += layer_.heads() * layer_.ReferenceCost(token.position);
    const int dim = layer_.value_dim();
    ExpectRows("out", batch.out, rig_.Tolerance(12), [&](int64_t r) {
      if (batch.tokens[r].sequence < 0) return Row(batch.out.cols());
      Row want(batch.out.cols(), std::numeric_limits<double>::quiet_NaN());
      for (int head = 0; head < layer_.heads(); ++head) {
        if (rig_.Below(1 + cost / kBudget) > 0) continue;
        std::ranges::copy(layer_.Reference(batch.tokens[r], head), want.begin() + head * dim);
      }
      return want;
    });
    batch.inputs.Download();
    batch.shared_prefixes.Download();
  }

  void ExpectNothingWrittenAroundTheCache() { cache_.Download(); }

 private:
  Rig& rig_;
  AttentionLayer& layer_;
  Layout layout_;
  std::vector<int> done_;
  Tensor page_table_;
  Tensor cache_;
};

}  // namespace moiety::testing
