#include "runtime/server/chunk_message.h"

#include <gtest/gtest.h>

#include <random>

namespace moiety {
namespace {

std::string RandomBytes(std::mt19937& random, size_t most) {
  std::string bytes(random() % (most + 1), 0);
  for (char& byte : bytes) byte = static_cast<char>(random());
  return bytes;
}

// Fields in any order and number, known and unknown.
std::string RandomMessage(std::mt19937& random) {
  std::string message;
  for (auto fields = random() % 8; fields > 0; --fields) {
    v1::Chunk part;
    google::protobuf::UnknownFieldSet& unknown = *v1::Chunk::GetReflection()->MutableUnknownFields(&part);
    const auto number = static_cast<int>(1 + random() % 20);
    switch (random() % 9) {
      case 0:
        part.set_push_id(std::to_string(random()));
        break;
      case 1:
        part.add_extents()->set_size(static_cast<int64_t>(random()));
        break;
      case 2:
        part.set_checksum(random());
        part.set_written(random() % 2 == 0);
        break;
      case 3:
        unknown.AddVarint(number, uint64_t{random()} << 31);
        unknown.AddFixed32(number, random());
        break;
      case 4:
        unknown.AddGroup(number)->AddLengthDelimited(v1::Chunk::kDataFieldNumber, "within a group");
        break;
      default:
        unknown.AddLengthDelimited(v1::Chunk::kDataFieldNumber, RandomBytes(random, random() % 2 == 0 ? 2 : 400));
    }
    message += part.SerializeAsString();
  }
  return message;
}

std::vector<std::string_view> CutAnywhere(std::mt19937& random, std::string_view bytes) {
  std::vector<std::string_view> pieces;
  for (const size_t most = 1 + random() % 200; !bytes.empty(); bytes.remove_prefix(pieces.back().size())) {
    pieces.push_back(bytes.substr(0, random() % (most + 1)));
  }
  return pieces;
}

TEST(ReadChunk, AgreesWithProtobufOnSoundAndDamagedMessages) {
  std::mt19937 random(1);
  int refused = 0;
  for (int round = 0; round < 20'000; ++round) {
    std::string message = RandomMessage(random);
    if (round % 4 == 1 && !message.empty()) message[random() % message.size()] = static_cast<char>(random());
    if (round % 4 == 2) message.resize(random() % (message.size() + 1));
    v1::Chunk expected;
    v1::Chunk fields;
    const StatusOr<Chunk> chunk = ReadChunk(CutAnywhere(random, message), fields);
    ASSERT_EQ(chunk.ok(), expected.ParseFromString(message)) << round;
    if (!chunk.ok()) {
      ++refused;
      continue;
    }
    std::string data;
    for (const std::string_view piece : chunk->data) data += piece;
    fields.set_data(data);
    ASSERT_EQ(fields.SerializeAsString(), expected.SerializeAsString()) << round;
    ASSERT_EQ(chunk->checksum, expected.checksum());
    ASSERT_EQ(std::ssize(chunk->extents), expected.extents_size());
  }
  EXPECT_GT(refused, 1000);
}

TEST(ReadChunk, LeavesTheDataWhereItLies) {
  v1::Chunk fields;
  fields.set_push_id("id");
  fields.set_data("0123456789");
  const std::string message = fields.SerializeAsString();
  const std::string_view all = message;
  const Chunk chunk = ReadChunk(std::vector{all.substr(0, all.size() - 4), all.substr(all.size() - 4)}, fields).value();
  ASSERT_EQ(chunk.data, (std::vector<std::string_view>{"012345", "6789"}));
  EXPECT_EQ(chunk.data[0].data(), &message[message.size() - 10]);
  EXPECT_EQ(fields.data(), "");
}

}  // namespace
}  // namespace moiety
