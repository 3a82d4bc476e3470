#include "runtime/worker/adjustment_tables.h"

#include <cstring>
#include <utility>

#include "core/log.h"
#include "runtime/engine/request.h"

namespace moiety {
namespace {

constexpr int64_t kBiasWords = sizeof(TokenBias) / sizeof(int32_t);
constexpr int64_t kAddressWords = sizeof(uintptr_t) / sizeof(int32_t);
// With less than this free on a GPU, penalty counts go to host memory, since CUDA and NCCL still need to allocate.
constexpr int64_t kLeastFreeBytes = 512 << 20;

}  // namespace

void AdjustmentTables::Plan(const EngineLimits& limits, Arena& arena) {
  arena.Plan(biases_, DType::kI32, limits.max_num_seqs, MostBiases(limits) * kBiasWords);
  vocabulary_ = limits.vocab_size;
  counts_.resize(limits.max_num_seqs);
  arena.Plan(count_addresses_, DType::kI32, limits.max_num_seqs, kAddressWords);
  arena.Plan(count_updates_, DType::kI32, 1, int64_t{2} * limits.vocab_size);
}

View AdjustmentTables::CountsOf(int32_t sequence_index, Device& device) {
  View counts = View::Dense(nullptr, DType::kI32, 1, vocabulary_);
  Buffer& memory = counts_[sequence_index];
  if (memory == nullptr && (!device.is_gpu() || device.Memory().free_bytes > kLeastFreeBytes)) {
    memory = device.Allocate(counts.bytes(), MemoryTag::kKvCache).value_or(nullptr);
  }
  if (memory == nullptr) {
    if (!std::exchange(warned_, true)) {
      LogWarning(device.name(), " is full, so the counts for presence and frequency penalties go to host memory, ",
                 "which is slower; lower --gpu-memory-utilization");
    }
    StatusOr<Buffer> host = device.AllocateHost(counts.bytes());
    MOIETY_CHECK(host.ok(), host.status().message());
    memory = *std::move(host);
  }
  counts.data = memory.get();
  return counts;
}

void AdjustmentTables::Upload(const std::vector<LogitAdjustments>& sequences, View staging, Backend& backend,
                              const std::function<void()>& finish_queue) {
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
    if (!sequence.counted) continue;
    const View counts = CountsOf(sequence.sequence_index, backend.device());
    send(static_cast<const void*>(&counts.data), kAddressWords, count_addresses_.Rows(sequence.sequence_index, 1));
    backend.device().Zero(counts);
    if (!sequence.counts.empty()) {
      send(sequence.counts.data(), std::ssize(sequence.counts), count_updates_);
      backend.ScatterInts(count_updates_.Shaped(std::ssize(sequence.counts) / 2, 2), counts.as<int32_t>());
    }
  }
}

}  // namespace moiety
