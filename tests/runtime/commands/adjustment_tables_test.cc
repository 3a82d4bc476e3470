#include "runtime/worker/adjustment_tables.h"

#include <gtest/gtest.h>

namespace moiety {
namespace {

TEST(AdjustmentTables, CountsTakeMemoryOnlyOnceASequenceNeedsThem) {
  constexpr int kVocabulary = 151936;
  const std::unique_ptr<Backend> backend = MakeCpuBackend({});
  Device& device = backend->device();
  AdjustmentTables tables;
  Arena arena;
  tables.Plan({.max_num_seqs = 256, .vocab_size = kVocabulary}, arena);
  ASSERT_TRUE(arena.Allocate(device, MemoryTag::kScratch).ok());
  const int64_t at_start = device.Memory().allocated_bytes;
  EXPECT_LT(at_start, 8 << 20);
  std::vector<int32_t> staging(tables.staging_words());
  const auto upload = [&](const std::vector<LogitAdjustments>& sequences) {
    tables.Upload(sequences, View::Dense(staging.data(), DType::kI32, 1, std::ssize(staging)), *backend, [] {});
    return device.Memory().allocated_bytes - at_start;
  };

  EXPECT_EQ(upload({{.sequence_index = 3, .biases = {{5, 1}}}}), 0);
  const int64_t one_row = upload({{.sequence_index = 3, .counted = true, .counts = {7, 2}}});
  EXPECT_NEAR(one_row, 4 * kVocabulary, 4096);
  EXPECT_EQ(tables.counts()[3][7], 2);
  // The next sequence there starts from its own counts, in the same memory.
  EXPECT_EQ(upload({{.sequence_index = 3, .counted = true, .counts = {9, 1}}}), one_row);
  EXPECT_EQ(tables.counts()[3][7], 0);
  ASSERT_TRUE(device.Sleep(MemoryTag::kKvCache, /*keep=*/false).ok() && device.Wake(MemoryTag::kKvCache).ok());
  EXPECT_EQ(tables.counts()[3][9], 0) << "sleep did not release the counts";
}

}  // namespace
}  // namespace moiety
