// Safetensors, JSON and whole files.
#include "core/files.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <map>
#include <random>

#include "core/json.h"
#include "core/safetensors.h"

namespace moiety {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

template <typename T>
std::string ErrorOf(const StatusOr<T>& result) {
  return std::string(result.status().message());
}

std::string FileOf(const std::string& header, const std::string& body) {
  const uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof(size)) + header + body;
}

std::string Entry(const std::string& name, const std::string& dtype, const std::string& shape,
                  const std::string& offsets) {
  return absl::StrCat('"' + name, R"(":{"dtype":")", dtype, R"(","shape":)", shape, R"(,"data_offsets":)", offsets,
                      "}");
}

std::string OneTensor(const std::string& name, const std::string& bytes) {
  return FileOf("{" + Entry(name, "U8", ShapeText({std::ssize(bytes)}), ShapeText({0, std::ssize(bytes)})) + "}",
                bytes);
}

std::string BytesOf(const HostTensor& tensor) {
  return {reinterpret_cast<const char*>(tensor.data), static_cast<size_t>(tensor.bytes())};
}

// Tensors of every type, scalars and empty ones among them, whose names are not in file order.
struct RandomFile {
  explicit RandomFile(std::mt19937& random) {
    std::string header = R"({"__metadata__":{"format":"pt"})";
    std::string body;
    for (int i = 1 + static_cast<int>(random() % 6); i > 0; --i) {
      HostTensor tensor = {absl::StrCat("t", i), static_cast<DType>(random() % 13), Shape(random() % 4)};
      for (int64_t& size : tensor.shape) size = static_cast<int64_t>(random() % 4);
      std::string contents(tensor.bytes(), 0);
      for (char& byte : contents) byte = static_cast<char>(random());
      header += "," + Entry(tensor.name, NameOf(tensor.dtype), ShapeText(tensor.shape),
                            ShapeText({std::ssize(body), std::ssize(body) + tensor.bytes()}));
      body += contents;
      tensors[tensor.name] = {tensor, contents};
    }
    bytes = FileOf(header + "}" + std::string(random() % 8, ' '), body);
  }

  std::string bytes;
  std::map<std::string, std::pair<HostTensor, std::string>> tensors;
};

void ExpectInOrderAndInside(const std::vector<HostTensor>& tensors, std::string_view file) {
  const auto* next = reinterpret_cast<const std::byte*>(file.data());
  const std::byte* end = next + file.size();
  for (const HostTensor& tensor : tensors) {
    ASSERT_GE(tensor.data, next);
    ASSERT_TRUE(tensor.bytes() >= 0 && tensor.bytes() <= end - tensor.data);
    next = tensor.data + tensor.bytes();
  }
}

TEST(SafetensorsTest, ReadsRandomFiles) {
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    const RandomFile file(random);
    const auto parsed = ParseSafetensors(file.bytes);
    ASSERT_TRUE(parsed.ok()) << parsed.status();
    ASSERT_EQ(parsed->size(), file.tensors.size());
    ExpectInOrderAndInside(*parsed, file.bytes);
    for (const HostTensor& tensor : *parsed) {
      const auto& [want, contents] = file.tensors.at(tensor.name);
      EXPECT_EQ(tensor.dtype, want.dtype);
      EXPECT_EQ(tensor.shape, want.shape);
      EXPECT_EQ(BytesOf(tensor), contents);
    }
  }
}

TEST(SafetensorsTest, RefusesEveryTruncation) {
  std::mt19937 random(2);
  for (int round = 0; round < 20; ++round) {
    const RandomFile file(random);
    for (size_t size = 0; size < file.bytes.size(); ++size) {
      ASSERT_THAT(ErrorOf(ParseSafetensors(file.bytes.substr(0, size))), HasSubstr("truncated")) << size << " bytes";
    }
  }
}

TEST(SafetensorsTest, CorruptionGivesAnErrorOrTensorsInsideTheFile) {
  constexpr std::string_view kLikely = "0123456789-.e,:[]{}\"";
  std::mt19937 random(3);
  int accepted = 0;
  for (int round = 0; round < 5000; ++round) {
    std::string bytes = RandomFile(random).bytes;
    const char byte = round % 2 == 0 ? kLikely[random() % kLikely.size()] : static_cast<char>(random());
    bytes[random() % bytes.size()] = byte;
    const auto parsed = ParseSafetensors(bytes);
    if (parsed.ok()) {
      ++accepted;
      ExpectInOrderAndInside(*parsed, bytes);
    } else {
      ASSERT_TRUE(absl::IsInvalidArgument(parsed.status())) << parsed.status();
    }
  }
  EXPECT_THAT(accepted, AllOf(::testing::Gt(100), ::testing::Lt(2500)));
}

TEST(SafetensorsTest, NamesTheTensorAndTheCause) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {Entry("w", "F32", "[3]", "[0,8]"), "needs 12 bytes"},
      {Entry("w", "F32", "[2]", "[8,0]"), "needs 8 bytes"},
      {Entry("w", "F32", "[2]", "[0]"), "needs 8 bytes"},
      {Entry("w", "F32", "[5]", "[0,20]"), "truncated"},
      {Entry("w", "C64", "[1]", "[0,8]"), "\"C64\""},
      {Entry("w", "F32", "[-2]", "[0,8]"), "not a size"},
      {Entry("w", "F32", "[2.0]", "[0,8]"), "not a size"},
      {Entry("w", "U8", "[8]", "[18446744073709551608,0]"), "not a size"},
      {Entry("w", "F32", "2", "[0,8]"), "\"shape\""},
      {Entry("w", "F32", "[4294967296,4294967296]", "[0,0]"), "impossible shape"},
      {Entry("w", "F32", "[2]", "[0,8]") + "," + Entry("v", "F32", "[2]", "[4,12]"), "overlap"},
      {Entry("w", "F32", "[2]", "[0,8]") + "," + Entry("w", "F32", "[2]", "[8,16]"), "twice"},
      {R"("w":7)", "\"dtype\""}};
  for (const auto& [entries, cause] : cases) {
    EXPECT_THAT(ErrorOf(ParseSafetensors(FileOf("{" + entries + "}", std::string(16, 0)))),
                AllOf(HasSubstr("\"w\""), HasSubstr(cause)));
  }
}

TEST(SafetensorsTest, RecognisesOtherFiles) {
  EXPECT_THAT(ErrorOf(ParseSafetensors("version https://git-lfs.github.com/spec/v1\n")), HasSubstr("git lfs pull"));
  EXPECT_THAT(ErrorOf(ParseSafetensors("<!DOCTYPE html>")), HasSubstr("not a safetensors file"));
  EXPECT_THAT(ErrorOf(ParseSafetensors(FileOf("[]", ""))), HasSubstr("not a safetensors file"));
}

TEST(JsonTest, ParsesDocuments) {
  const auto json = ParseJson("\xef\xbb\xbf {\"a\": [1, 2.5, null], \"b\": {\"a\": \"\\u00e9\"}}\n");
  ASSERT_TRUE(json.ok()) << json.status();
  EXPECT_EQ(json->dump(), "{\"a\":[1,2.5,null],\"b\":{\"a\":\"\xc3\xa9\"}}");
}

TEST(JsonTest, RefusesWhatWouldBeMisread) {
  EXPECT_THAT(ErrorOf(ParseJson(R"({"a": {"r": 1, "r": 2}})")), HasSubstr("\"r\" appears twice"));
  EXPECT_THAT(ErrorOf(ParseJson(std::string("{}\0{}", 5))), HasSubstr("NUL"));
  EXPECT_THAT(ErrorOf(ParseJson("{\n\"a\": 1,\n}")), HasSubstr("line 3"));
  for (const char* text : {"", "{} {}", "[1e999]", "[NaN]", "\"\xff\"", "\"\\ud800\""}) {
    EXPECT_THAT(ErrorOf(ParseJson(text)), HasSubstr("not valid JSON")) << text;
  }
}

TEST(JsonTest, LimitsNesting) {
  const auto nested = [](size_t depth) { return std::string(depth, '[') + std::string(depth, ']'); };
  EXPECT_TRUE(ParseJson(nested(64)).ok());
  EXPECT_THAT(ErrorOf(ParseJson(nested(65))), HasSubstr("deeper than 64"));
  EXPECT_THAT(ErrorOf(ParseJson(nested(1'000'000))), HasSubstr("deeper than 64"));
}

TEST(JsonTest, ErrorsHoldNoRawInput) {
  EXPECT_THAT(ErrorOf(ParseJson("[\"\xff\xfe")), Not(HasSubstr("\xff")));
  EXPECT_LT(ErrorOf(ParseJson("[1" + std::string(100'000, '0') + "]")).size(), 1000);
}

class FolderTest : public ::testing::Test {
 protected:
  void SetUp() override { ASSERT_NE(mkdtemp(folder_.data()), nullptr); }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  std::string Put(const std::string& name, const std::string& contents) {
    std::string path = folder_ + "/" + name;
    EXPECT_TRUE(WriteFileAtomically(path, contents).ok());
    return path;
  }
  void PutIndex() { Put("model.safetensors.index.json", R"({"weight_map": {"a": "1.st", "b": "2.st"}})"); }
  StatusOr<TensorSet> Open() { return OpenShardedSafetensors(folder_, "model"); }

  std::string folder_ = ::testing::TempDir() + "core_XXXXXX";
};

TEST_F(FolderTest, WritesReplaceAndLeaveNothingElse) {
  const std::string contents = std::string(200'000, '\0') + "end";
  Put("f", "old");
  EXPECT_EQ(ReadFile(Put("f", contents)).value(), contents);
  std::filesystem::create_directory(folder_ + "/folder");
  EXPECT_FALSE(WriteFileAtomically(folder_ + "/folder", "x").ok());
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder_), {}), 2);
}

TEST_F(FolderTest, ErrorsNameThePath) {
  const std::string missing = folder_ + "/missing";
  EXPECT_TRUE(absl::IsNotFound(ReadFile(missing).status()));
  EXPECT_THAT(ErrorOf(ReadFile(missing)), HasSubstr(missing));
  EXPECT_THAT(ErrorOf(ReadFile(folder_)), HasSubstr(folder_));
  EXPECT_THAT(ErrorOf(ReadJsonFile(Put("bad.json", "{"))), HasSubstr("bad.json"));
  EXPECT_THAT(ErrorOf(OpenSafetensors(Put("none.st", ""))), HasSubstr("none.st is empty"));
  EXPECT_THAT(ErrorOf(OpenSafetensors(Put("cut.st", "123"))), AllOf(HasSubstr("cut.st"), HasSubstr("truncated")));
  EXPECT_THAT(ErrorOf(OpenSafetensors(folder_)), HasSubstr("not a file"));
}

TEST_F(FolderTest, OpensEveryShardAndKeepsItMapped) {
  PutIndex();
  Put("1.st", OneTensor("a", "first"));
  EXPECT_THAT(ErrorOf(Open()), HasSubstr("2.st"));
  Put("2.st", OneTensor("b", "second"));
  const TensorSet set = Open().value();
  Put("2.st", OneTensor("b", "newer!"));
  ASSERT_EQ(set.tensors.size(), 2);
  EXPECT_EQ(BytesOf(set.tensors[0]), "first");
  EXPECT_EQ(BytesOf(set.tensors[1]), "second");
}

TEST_F(FolderTest, ASingleFileWinsOverAnIndex) {
  PutIndex();
  Put("model.safetensors", OneTensor("only", "x"));
  EXPECT_EQ(Open().value().tensors.at(0).name, "only");
}

TEST_F(FolderTest, SaysWhatAFolderLacks) {
  Put("pytorch_model.bin", "x");
  EXPECT_THAT(ErrorOf(Open()), HasSubstr("save the weights as safetensors"));
  Put("model.safetensors.index.json", "{}");
  EXPECT_THAT(ErrorOf(Open()), HasSubstr("weight_map"));
  Put("model.safetensors.index.json", R"({"weight_map": {"a": 1}})");
  EXPECT_THAT(ErrorOf(Open()), HasSubstr("no file for \"a\""));
}

}  // namespace
}  // namespace moiety
