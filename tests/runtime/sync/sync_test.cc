#include <fcntl.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <cstring>
#include <limits>
#include <random>
#include <thread>

#include "kernels/cpu/device.h"
#include "runtime/sync/checksum.h"
#include "runtime/sync/delta.h"
#include "runtime/sync/inbox.h"
#include "runtime/sync/staging_pool.h"

namespace moiety {
namespace {

using ::testing::HasSubstr;

std::string Message(const Status& status) { return std::string(status.message()); }

TensorSpec Bytes(std::string name, int64_t count) { return {std::move(name), DType::kU8, {count}}; }

// In pieces that split elements and runs, as a network's do.
Chunk Carrying(std::string_view data, std::vector<Extent> extents) {
  Chunk chunk{.extents = std::move(extents), .checksum = XXH3_64bits(data.data(), data.size())};
  for (size_t size = 0; !data.empty(); size = 2 * size + 1) {
    data.remove_prefix(chunk.data.emplace_back(data.substr(0, size)).size());
  }
  return chunk;
}

TEST(ByteLedger, AgreesWithABitmap) {
  constexpr int64_t kSize = 48;
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    ByteLedger ledger;
    std::vector<int> there(kSize);
    for (int step = 0; step < 120; ++step) {
      const auto begin = static_cast<int64_t>(random() % kSize);
      const int64_t size = std::min<int64_t>(1 + random() % 5, kSize - begin);
      const bool fresh = std::count(&there[begin], &there[begin] + size, 1) == 0;
      ASSERT_EQ(ledger.Add({begin, size}), fresh);
      if (fresh) std::fill_n(&there[begin], size, 1);

      const auto gap = std::ranges::find(there, 0);
      std::optional<Range> expected;
      if (gap != there.end()) expected = Range{gap - there.begin(), std::find(gap, there.end(), 1) - gap};
      ASSERT_EQ(ledger.FirstGap(kSize), expected);
    }
  }
}

TEST(Inbox, AssemblesColumnsFromSeveralThreads) {
  constexpr int64_t kRows = 50;
  constexpr int64_t kSenders = 4;
  Inbox inbox;
  const std::vector specs{Bytes("elsewhere", 9), Bytes("empty", 0), Bytes("matrix", kRows * kSenders * 3)};
  ASSERT_TRUE(inbox.Reserve(specs, {0, 1, 1}).ok());
  {
    std::vector<std::jthread> senders;
    senders.reserve(kSenders);
    for (int sender = 0; sender < kSenders; ++sender) {
      senders.emplace_back([&inbox, sender] {
        const std::string data(kRows * 3, static_cast<char>('a' + sender));
        EXPECT_EQ(inbox.Accept(Carrying(data, {{2, sender * 3, 3, kRows - 1, kSenders * 3}})), OkStatus());
      });
    }
  }
  EXPECT_EQ(inbox.awaited_bytes(), 0);
  const HostLayout layout = inbox.Seal().value();
  const auto memory = MapSharedFile(layout.file).value();
  inbox.Release();
  EXPECT_EQ(layout.offsets[0], kNotNeeded);
  const auto* matrix = reinterpret_cast<const char*>(memory.get()) + layout.offsets[2];
  for (int64_t row = 0; row < kRows; ++row) EXPECT_EQ(std::string(matrix + row * 12, 12), "aaabbbcccddd");
  EXPECT_FALSE(MapSharedFile(layout.file).ok());
}

TEST(Inbox, RefusesBadChunksAndRemembersWhy) {
  constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();
  const std::vector<std::pair<std::vector<Extent>, const char*>> cases = {
      {{}, "no extents"},
      {{{3, 0, 4}}, "not declared"},
      {{{1, 0, 4}}, "does not need"},
      {{{0, -1, 4}}, "outside"},
      {{{0, 13, 4}}, "outside"},
      {{{0, 0, 0}}, "outside"},
      {{{0, kHuge, kHuge}}, "outside"},
      {{{0, 0, 2, kHuge, kHuge}}, "outside"},
      {{{0, 4, 2, 1, -4}}, "outside"},
      {{{0, 0, 2, 1, 1}}, "overlap"},
      {{{0, 0, 2}, {0, 1, 2}}, "overlap"},
      {{{.tensor = 0, .whole_tensors = 2}}, "does not need"},
      {{{0, 0, 5}}, "holds 4 bytes instead of 5"},
      {{{2, 0, 1, kMaxChunkBytes, 2}}, "larger than"},
  };
  for (const auto& [extents, cause] : cases) {
    Inbox inbox;
    const std::vector specs{Bytes("a", 16), Bytes("b", 16), Bytes("c", int64_t{1} << 33)};
    ASSERT_TRUE(inbox.Reserve(specs, {1, 0, 1}).ok());
    EXPECT_THAT(Message(inbox.Accept(Carrying("1234", extents))), HasSubstr(cause));
    EXPECT_THAT(Message(inbox.Accept(Carrying("1234", {{0, 8, 4}}))), HasSubstr(cause));
    EXPECT_THAT(Message(inbox.Seal().status()), HasSubstr(cause));
  }
}

TEST(Inbox, CountsBytesBeyondFourGibibytes) {
  constexpr int64_t kFar = int64_t{5} << 30;
  Inbox inbox;
  const std::vector specs{Bytes("large", kFar + 4)};
  ASSERT_TRUE(inbox.Reserve(specs, {1}).ok());
  EXPECT_EQ(inbox.Accept(Carrying("12345678", {{0, 0, 4, 1, kFar}})), OkStatus());
  EXPECT_THAT(Message(inbox.Seal().status()), HasSubstr("bytes 4 to 5368709120 of \"large\" never arrived"));
}

TEST(Inbox, TakesOverAnyTensorsIntoAFileOrASegment) {
  const std::unique_ptr<Device> device = cpu::MakeDevice(1);
  std::mt19937 random(3);
  for (int round = 0; round < 8; ++round) {
    std::vector<TensorSpec> specs = {Bytes("large", (9 << 20) + random() % 100)};
    for (int i = 0; i < 200; ++i) specs.push_back(Bytes("small", (1 + random() % 500) * (round % 4 < 2 ? 64 : 1)));
    std::ranges::shuffle(specs, random);
    std::vector<uint32_t> source(Inbox::RoomFor(specs) / 4 + 1);
    std::ranges::generate(source, random);

    Inbox inbox;
    const auto segment = round % 2 == 0 ? nullptr : Segment::Create(Inbox::RoomFor(specs)).value();
    ASSERT_TRUE(inbox.Reserve(specs, std::vector<uint8_t>(specs.size(), 1), segment).ok());
    const Handover handover{device.get(), source.data(), std::ssize(source) * 4, /*threads=*/3};
    ASSERT_EQ(inbox.Accept({.extents = {{.whole_tensors = std::ssize(specs)}}, .handover = handover}), OkStatus());
    const HostLayout layout = inbox.Seal().value();
    const auto memory = MapSharedFile(layout.file).value();
    const auto* next = reinterpret_cast<const char*>(source.data());
    for (size_t i = 0; i < specs.size(); next += specs[i++].sent_bytes()) {
      ASSERT_EQ(std::memcmp(memory.get() + layout.offsets[i], next, specs[i].sent_bytes()), 0) << round << " " << i;
    }
  }
}

TEST(Inbox, ChecksAndScreensEveryByteOnItsWayIntoASegment) {
  constexpr int64_t kElements = 200'003;
  const std::vector<TensorSpec> specs = {{"a", DType::kBF16, {5}}, {"b", DType::kBF16, {kElements - 5}}};
  for (const int64_t spoiled : {int64_t{-1}, int64_t{0}, int64_t{5}, int64_t{65'541}, kElements - 1}) {
    std::vector<uint16_t> values(kElements);
    for (int64_t i = 0; i < kElements; ++i) values[i] = i == spoiled ? 0x7fc0 : i % 0x7001;
    const std::string_view data(reinterpret_cast<const char*>(values.data()), 2 * kElements);
    const Chunk chunk = Carrying(data, {{.whole_tensors = 2}});
    const auto segment = Segment::Create(Inbox::RoomFor(specs)).value();

    Inbox inbox;
    ASSERT_TRUE(inbox.Reserve(specs, {1, 1}, segment).ok());
    ASSERT_EQ(inbox.Accept(chunk), OkStatus());
    const HostLayout layout = inbox.Seal().value();
    EXPECT_EQ(layout.finite, spoiled < 0);
    EXPECT_EQ(std::memcmp(segment->data() + layout.offsets[1], &values[5], 2 * (kElements - 5)), 0);

    Inbox damaged;
    ASSERT_TRUE(damaged.Reserve(specs, {1, 1}, segment).ok());
    values[std::max<int64_t>(spoiled, 0)] ^= 1;
    EXPECT_THAT(Message(damaged.Accept(chunk)), HasSubstr("does not match its checksum"));
    EXPECT_FALSE(damaged.Seal().ok());
  }
}

TEST(Inbox, KeepsChunksWithinTheirMemory) {
  const std::vector specs{Bytes("a", 16), Bytes("b", 16)};
  const std::vector<Extent> both = {{.whole_tensors = 2}};
  const std::vector<std::pair<Chunk, const char*>> cases = {
      {{.extents = both, .handover = Handover{.bytes = 31}}, "\"b\" reaches outside the GPU memory"},
      {{.extents = both, .written = true}, "unshared"},
  };
  for (const auto& [chunk, cause] : cases) {
    Inbox inbox;
    ASSERT_TRUE(inbox.Reserve(specs, {1, 1}, Segment::Create(Inbox::RoomFor(specs)).value()).ok());
    EXPECT_THAT(Message(inbox.Accept(chunk)), HasSubstr(cause));
  }
  Inbox inbox;
  ASSERT_TRUE(inbox.Reserve(specs, {1, 1}, Segment::Create(Inbox::RoomFor(specs)).value()).ok());
  EXPECT_THAT(Message(inbox.Reserve(specs, {1, 1}).status()), HasSubstr("without more_tensors"));
}

TEST(StagingPool, ReusesOnlyWhatNobodyHolds) {
  constexpr int64_t kBytes = 8 << 20;
  StagingPool pool;
  std::shared_ptr<Segment> segment = pool.Create(kBytes).value();
  segment->SetWarm();
  const SharedFileAddress address = segment->address();
  EXPECT_LT(pwrite(address.fd, "x", 1, 0), 0);
  EXPECT_EQ(pool.TakeSpare(kBytes), nullptr);
  segment.reset();
  EXPECT_EQ(pool.TakeSpare(kBytes - 64), nullptr);
  EXPECT_EQ(pool.TakeSpare(kBytes)->address().name, address.name);
}

TEST(SharedFile, CannotChangeOnceSealed) {
  const auto file = SharedFile::Create().value();
  ASSERT_EQ(file->Grow(4096), OkStatus());
  const int sender = open(absl::StrCat("/proc/self/fd/", file->address().fd).c_str(), O_RDWR);
  EXPECT_NE(ftruncate(sender, 0), 0);
  void* mapping = mmap(nullptr, 4096, PROT_WRITE, MAP_SHARED, sender, 0);
  EXPECT_THAT(Message(file->Seal()), HasSubstr("mapped for writing"));
  munmap(mapping, 4096);
  EXPECT_EQ(file->Seal(), OkStatus());
  EXPECT_LT(pwrite(sender, "x", 1, 0), 0);
  close(sender);
}

TEST(Checksum, IsSplitMixAndAddsUpOverSlices) {
  uint32_t zero = 0;
  EXPECT_EQ(Checksum(View::Dense(&zero, DType::kF32, 1, 1), {0, 1}),
            0xe220a8397b1dcdaf);  // Its first output for seed 0.

  std::vector<uint16_t> values(7 * 10);
  std::ranges::generate(values, std::mt19937(2));
  const View all = View::Dense(values.data(), DType::kBF16, 7, 10);
  const uint64_t whole = Checksum(all, {0, 10});
  EXPECT_EQ(whole, Checksum(all.Rows(0, 2), {0, 10}) + Checksum(all.Rows(2, 5).Cols(0, 3), {20, 10}) +
                       Checksum(all.Rows(2, 5).Cols(3, 7), {23, 10}));
  std::swap(values[5], values[6]);
  EXPECT_NE(Checksum(all, {0, 10}), whole);
}

TEST(Delta, TakesWideIndicesAndPatchesOnlyItsWindow) {
  constexpr uint64_t kCols = 1 << 17;
  constexpr uint64_t kFirst = (kCols - 2) * kCols + 4;  // The window is columns 4 and 5 of the last two rows.
  const TensorSpec spec{"w", DType::kBF16, {kCols, kCols}, /*delta=*/true, /*changed=*/4};
  struct {
    std::array<uint64_t, 4> indices{7, kFirst + 1, kFirst + 2, kFirst + kCols};
    std::array<uint16_t, 4> values{1, 2, 3, 4};
  } sent;
  ASSERT_EQ(spec.sent_bytes(), sizeof(sent));
  const Delta delta({&spec, reinterpret_cast<const std::byte*>(&sent)});
  ASSERT_EQ(delta.Check(), OkStatus());
  std::array<uint16_t, 4> values{};
  const View window = View::Dense(values.data(), DType::kBF16, 2, 2);
  EXPECT_FALSE(delta.Touches(window, {kCols, kCols}));
  delta.Apply(window, {kFirst, kCols});
  EXPECT_THAT(values, testing::ElementsAre(0, 2, 4, 0));

  sent.indices[2] = sent.indices[1];
  EXPECT_THAT(Message(delta.Check()), HasSubstr("must ascend"));
}

TEST(Delta, PatchesAndSumsAnyWindowOfAnInterleavedOrTransposedTensor) {
  std::mt19937 random(4);
  const auto below = [&random](int64_t limit) { return static_cast<int64_t>(random() % limit); };
  for (int round = 0; round < 2000; ++round) {
    const int64_t rows = 1 + below(5);
    const int64_t cols = 1 + below(5);
    const int64_t parts = 1 + below(2);
    const int64_t part = below(parts);
    const Indexing whole = round % 2 == 0 ? Indexing{part * cols, parts * cols} : Indexing{part, parts, parts * rows};
    std::vector<uint8_t> tensor(parts * rows * cols);
    std::vector<uint32_t> indices;
    std::string values;
    for (uint32_t i = 0; i < tensor.size(); ++i) {
      if (below(3) > 0) continue;
      indices.push_back(i);
      values += static_cast<char>(tensor[i] = 1 + i);
    }
    const std::string sent = std::string(reinterpret_cast<const char*>(indices.data()), 4 * indices.size()) + values;
    const TensorSpec spec{"w", DType::kU8, {std::ssize(tensor)}, /*delta=*/true, std::ssize(indices)};

    const int64_t top = below(rows);
    const int64_t left = below(cols);
    std::vector<uint8_t> memory(rows * cols);
    const View window = View::Dense(memory.data(), DType::kU8, 1 + below(rows - top), 1 + below(cols - left));
    const Indexing indexing = whole.From(top, left);
    const Delta delta({&spec, reinterpret_cast<const std::byte*>(sent.data())});
    if (delta.Touches(window, indexing)) delta.Apply(window, indexing);
    uint64_t sum = 0;
    for (int64_t i = 0; i < window.elements(); ++i) {
      const int64_t index = indexing.Of(i / window.cols, i % window.cols);
      ASSERT_EQ(memory[i], tensor[index]) << "round " << round;
      sum += Checksum(View::Dense(&tensor[index], DType::kU8, 1, 1), {index, 1});
    }
    ASSERT_EQ(Checksum(window, indexing), sum);
  }
}

}  // namespace
}  // namespace moiety
