#include "runtime/server/chunk_message.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include <algorithm>
#include <deque>

namespace moiety {
namespace {

namespace io = google::protobuf::io;

enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };
constexpr uint32_t kDataTag = v1::Chunk::kDataFieldNumber << 3 | kDelimited;

// Positions in the message.
struct DataField {
  int64_t tag = 0;
  Range bytes;
};

// The last, which is the one that counts. None if the message is not plain fields, so that protobuf judges all of it.
std::optional<DataField> FindData(std::span<const std::string_view> pieces) {
  std::deque<io::ArrayInputStream> arrays;
  std::vector<io::ZeroCopyInputStream*> streams;
  streams.reserve(pieces.size());
  for (const std::string_view piece : pieces) streams.push_back(&arrays.emplace_back(piece.data(), piece.size()));
  io::ConcatenatingInputStream joined(streams.data(), static_cast<int>(streams.size()));
  io::CodedInputStream input(&joined);

  std::optional<DataField> found;
  while (true) {
    const int start = input.CurrentPosition();
    const uint32_t tag = input.ReadTag();
    if (tag == 0) return found;
    const uint32_t type = tag & 7;
    uint64_t number = 0;
    int size = type == kFixed64 ? 8 : 4;
    if (type == kVarint) {
      if (!input.ReadVarint64(&number)) return std::nullopt;
      continue;
    }
    if (type == kDelimited ? !input.ReadVarintSizeAsInt(&size) : type != kFixed64 && type != kFixed32)
      return std::nullopt;
    if (tag == kDataTag) found = {start, {input.CurrentPosition(), size}};
    if (!input.Skip(size)) return std::nullopt;
  }
}

}  // namespace

StatusOr<Chunk> ReadChunk(std::span<const std::string_view> pieces, v1::Chunk& fields) {
  const std::optional<DataField> found = FindData(pieces);
  const DataField data = found.value_or(DataField{});
  Chunk chunk;
  std::string rest;
  int64_t start = 0;
  for (const std::string_view piece : pieces) {
    const auto within = [&](int64_t position) { return std::clamp<int64_t>(position - start, 0, std::ssize(piece)); };
    const int64_t first = within(data.bytes.begin);
    const int64_t end = within(data.bytes.end());
    rest.append(piece.substr(0, within(data.tag))).append(piece.substr(end));
    if (end > first) chunk.data.push_back(piece.substr(first, end - first));
    start += std::ssize(piece);
  }
  if (!fields.ParseFromString(rest)) return Invalid("an uploaded message is not a moiety.v1.Chunk");
  if (!found) chunk.data = {fields.data()};

  chunk.checksum = fields.checksum();
  chunk.written = fields.written();
  for (const v1::Extent& extent : fields.extents()) {
    chunk.extents.push_back(
        {extent.tensor(), extent.offset(), extent.size(), extent.repeats(), extent.stride(), extent.whole_tensors()});
  }
  return chunk;
}

}  // namespace moiety
