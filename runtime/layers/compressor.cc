#include "runtime/layers/compressor.h"

#include <algorithm>

namespace moiety {
namespace {

constexpr int kMostTokensPerPage = 128;

// A cached prefix can end only between pages, so a page holds fewer entries when each stands for more tokens.
int EntriesPerPage(int ratio) { return std::clamp(kMostTokensPerPage / ratio, 1, kPageSize); }

}  // namespace

Compressor::Compressor(Builder& builder, const std::string& module, const CompressedConfig& attention, int64_t width)
    : ratio_(attention.compress_ratio), eps_(builder.config().eps), rope_(builder.DeclareRope(attention.rope)) {
  const int hidden = builder.config().hidden;
  const int blocks = attention.overlapping ? 2 : 1;
  const int64_t outputs = blocks * width;
  project_ = AttentionLinear(builder, {.weight = {.parts = {WholePart(module + ".wkv", outputs, hidden),
                                                            WholePart(module + ".wgate", outputs, hidden)}},
                                       .never_packed = true,
                                       .fused_modules = {module + ".fused_wkv_wgate"}});
  position_bias_ = &builder.DeclareFloatMatrix(module + ".ape", ratio_, outputs, Purpose::kPositionBias);
  norm_ = &builder.DeclareNorm(module + ".norm", width);
  recent_cache_ = builder.DeclareCache({.width = 2 * outputs, .window = blocks * ratio_});
  pooled_cache_ =
      builder.DeclareCache({.width = width, .tokens_per_entry = ratio_, .entries_per_page = EntriesPerPage(ratio_)});
}

PagedEntries Compressor::Forward(const Step& step, Scratch scratch, View x) const {
  const CacheView& recent = step.caches[recent_cache_];
  const CacheView& kept = step.caches[pooled_cache_];
  const PagedEntries pooled = {kept.entries, kept.page_table, ratio_, EntriesPerPage(ratio_)};
  step.backend->Compress(step.attention, {.x = project_.Forward(step, scratch, x),
                                          .position_bias = position_bias_->weight.values,
                                          .weight = norm_->weight.values,
                                          .eps = eps_,
                                          .rope = step.buffers->rope(rope_),
                                          .recent = {recent.entries, recent.page_table},
                                          .pooled = pooled});
  return pooled;
}

}  // namespace moiety
