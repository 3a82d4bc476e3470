#include "runtime/layers/compressor.h"

#include <algorithm>

namespace moiety {
namespace {

constexpr int kLongestPage = 128;  // Tokens.
constexpr float kDummyPositionSpread = 0.1F;

// A page of long entries holds only one, since the prefix cache cuts between pages.
int EntriesPerPage(int ratio) { return std::clamp(kLongestPage / ratio, 1, kPageSize); }

}  // namespace

Compressor::Compressor(Builder& builder, const std::string& module, int ratio, int64_t width)
    : ratio_(ratio), eps_(builder.config().eps) {
  const int hidden = builder.config().hidden;
  const int blocks = ratio == kFineRatio ? 2 : 1;
  const int64_t outputs = blocks * width;
  LoraTarget target{
      .stage = LoraStages::kAttention,
      .parts = {WholePart(module + ".wkv", outputs, hidden), WholePart(module + ".wgate", outputs, hidden)}};
  target.fused_modules = {module + ".fused_wkv_wgate"};
  project_ = Linear(builder.DeclareWeight({.target = std::move(target), .plain = true}));
  position_bias_ = &builder.DeclareFloatMatrix(module + ".ape", ratio, outputs, kDummyPositionSpread);
  norm_ = &builder.DeclareNorm(module + ".norm", width);
  recent_ = builder.DeclareCache({.width = 2 * outputs, .window = blocks * ratio});
  pooled_ =
      builder.DeclareCache({.width = width, .tokens_per_entry = ratio, .entries_per_page = EntriesPerPage(ratio)});
}

PagedEntries Compressor::Forward(const Step& step, Scratch scratch, View x) const {
  const CacheView& recent = step.caches[recent_];
  const CacheView& kept = step.caches[pooled_];
  const PagedEntries pooled = {kept.entries, kept.page_table, ratio_, EntriesPerPage(ratio_)};
  step.backend->Compress(step.attention, {.x = project_.Forward(step, scratch, x),
                                          .position_bias = position_bias_->weight.values,
                                          .weight = norm_->weight.values,
                                          .eps = eps_,
                                          .rope = step.compressed_rope,
                                          .recent = {recent.entries, recent.page_table},
                                          .pooled = pooled});
  return pooled;
}

}  // namespace moiety
