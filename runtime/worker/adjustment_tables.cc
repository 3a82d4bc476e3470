#include "runtime/worker/adjustment_tables.h"

#include <cstring>

#include "runtime/engine/request.h"

namespace moiety {
namespace {

constexpr int64_t kBiasWords = sizeof(TokenBias) / sizeof(int32_t);

}  // namespace

void AdjustmentTables::Plan(const EngineLimits& limits, Arena& arena) {
  arena.Plan(biases_, DType::kI32, limits.max_num_seqs, MostBiases(limits) * kBiasWords);
  arena.Plan(counts_, DType::kI32, limits.max_num_seqs, limits.vocab_size);
  arena.Plan(count_updates_, DType::kI32, 1, int64_t{2} * limits.vocab_size);
}

void AdjustmentTables::Upload(const std::vector<LogitAdjustments>& sequences, View staging, Backend& backend,
                              const std::function<void()>& finish_queue) const {
  int64_t used = 0;
  // Queues a copy of `words` words to the start of the row `to`.
  const auto send = [&](const void* from, int64_t words, View to) {
    MOIETY_CHECK(words <= to.cols, "a plan exceeds the engine's limits");
    if (used + words > staging.cols) {
      finish_queue();
      used = 0;
    }
    const View staged = View::Dense(staging.as<int32_t>() + used, DType::kI32, 1, words);
    std::memcpy(staged.data, from, staged.bytes());
    backend.device().Copy(staged, to.Shaped(1, words));
    used += words;
  };
  for (const LogitAdjustments& sequence : sequences) {
    if (!sequence.biases.empty()) {
      send(sequence.biases.data(), std::ssize(sequence.biases) * kBiasWords, biases_.Rows(sequence.sequence_index, 1));
    }
    const View counts = counts_.Rows(sequence.sequence_index, 1);
    if (sequence.counted) backend.device().Zero(counts);
    if (!sequence.counts.empty()) {
      send(sequence.counts.data(), std::ssize(sequence.counts), count_updates_);
      backend.ScatterInts(count_updates_.Shaped(std::ssize(sequence.counts) / 2, 2), counts.as<int32_t>());
    }
  }
}

}  // namespace moiety
