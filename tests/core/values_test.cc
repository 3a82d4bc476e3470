// Element types, messages between ranks, names and text.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>

#include "core/dtype.h"
#include "core/names.h"
#include "core/text.h"
#include "core/wire.h"

namespace moiety {
namespace {

// IEEE 754's definition, for a 16-bit format.
double ValueOf(uint32_t bits, int fraction_bits) {
  const int top_exponent = (1 << (15 - fraction_bits)) - 1;
  const int exponent = static_cast<int>(bits >> fraction_bits) & top_exponent;
  const double fraction = std::ldexp(bits & ((1U << fraction_bits) - 1), -fraction_bits);
  double size = std::ldexp(fraction + (exponent > 0 ? 1 : 0), std::max(exponent, 1) - top_exponent / 2);
  if (exponent == top_exponent) size = fraction == 0 ? HUGE_VAL : NAN;
  return bits >= 0x8000 ? -size : size;
}

TEST(DTypeTest, NamesAndSizes) {
  for (const auto& [name, size] : std::vector<std::pair<std::string, int>>{
           {"F64", 8}, {"I64", 8}, {"F32", 4}, {"I32", 4}, {"BF16", 2}, {"F16", 2}, {"BOOL", 1}, {"F8_E4M3", 1}}) {
    const DType dtype = ParseDType(name).value_or(DType::kU8);
    EXPECT_EQ(NameOf(dtype), name);
    EXPECT_EQ(SizeOf(dtype), size);
  }
  EXPECT_EQ(ParseDType("BF16"), DType::kBF16);
  EXPECT_EQ(ParseDType("F8_E8M0"), DType::kF8E8M0);
  EXPECT_EQ(ParseDType("bf16"), std::nullopt);
}

TEST(DTypeTest, WidensEverySixteenBitValue) {
  for (const auto& [dtype, fraction_bits] : {std::pair{DType::kF16, 10}, {DType::kBF16, 7}}) {
    for (uint32_t bits = 0; bits < 0x10000; ++bits) {
      const auto half = static_cast<uint16_t>(bits);
      const double want = ValueOf(bits, fraction_bits);
      float got = 0;
      Convert(&half, dtype, &got, DType::kF32, 1);
      ASSERT_TRUE(std::isnan(want) ? std::isnan(got) : got == want && std::signbit(got) == std::signbit(want)) << bits;
      ASSERT_EQ(AllFinite(&half, dtype, 1), std::isfinite(want)) << bits;
    }
  }
}

TEST(DTypeTest, RoundsToTheNearestBf16WithTiesToEven) {
  for (uint32_t below = 0; below < 0x10000; ++below) {
    if (!std::isfinite(ValueOf(below, 7))) continue;
    const auto rounded = [&](uint32_t rest) { return FloatToBf16(std::bit_cast<float>(below << 16 | rest)); };
    ASSERT_EQ(rounded(0), below);
    ASSERT_EQ(rounded(0x7fff), below);
    ASSERT_EQ(rounded(0x8000), below + below % 2);
    ASSERT_EQ(rounded(0x8001), below + 1);
  }
  for (const uint32_t nan : {0x7f800001U, 0x7fffffffU, 0xffffffffU}) {
    EXPECT_TRUE(std::isnan(Bf16ToFloat(FloatToBf16(std::bit_cast<float>(nan)))));
  }
}

template <typename T>
void ExpectUnalignedReads(DType dtype) {
  constexpr int kCount = 37;
  std::vector<char> bytes(1 + kCount * sizeof(T));
  const auto put = [&](int index, T value) { std::memcpy(&bytes[1 + index * sizeof(T)], &value, sizeof(T)); };
  for (int i = 0; i < kCount; ++i) put(i, i - 7.5);
  std::vector<uint16_t> halves(kCount + 1, 1);
  Convert(&bytes[1], dtype, halves.data(), DType::kBF16, kCount);
  EXPECT_EQ(halves.back(), 1);
  for (int i = 0; i < kCount; ++i) {
    EXPECT_EQ(Bf16ToFloat(halves[i]), i - 7.5);
    put(i, i % 2 == 0 ? NAN : -HUGE_VALF);
    EXPECT_FALSE(AllFinite(&bytes[1], dtype, kCount));
    put(i, std::numeric_limits<T>::max());
    EXPECT_TRUE(AllFinite(&bytes[1], dtype, kCount));
  }
}

TEST(DTypeTest, ReadsUnalignedValues) {
  ExpectUnalignedReads<float>(DType::kF32);
  ExpectUnalignedReads<double>(DType::kF64);
}

struct Item {
  std::string name;
  std::optional<std::string> note;
  std::vector<int64_t> values;

  bool operator==(const Item&) const = default;
};

struct Message {
  uint8_t kind = 0;
  std::optional<int32_t> limit;
  std::vector<Item> items;

  bool operator==(const Message&) const = default;
};

TEST(WireTest, RandomMessagesSurviveTheTrip) {
  std::mt19937_64 random(1);
  for (int round = 0; round < 200; ++round) {
    Message message = {.kind = static_cast<uint8_t>(random()), .items = std::vector<Item>(random() % 4)};
    if (random() % 2 == 0) message.limit = round;
    for (Item& item : message.items) {
      item.name.assign(random() % 40, static_cast<char>(random() % 3));
      if (random() % 2 == 0) item.note = std::string(random() % 2, 'n');
      item.values.resize(random() % 5);
      std::ranges::generate(item.values, [&] { return static_cast<int64_t>(random()); });
    }
    ASSERT_TRUE(wire::Decode<Message>(wire::Encode(message)) == message) << "round " << round;
  }
}

struct Nested {
  std::optional<Item> first;
  Item second;
  std::array<int32_t, 3> fixed = {};
  std::optional<int32_t> preset = 7;
  std::vector<std::vector<uint8_t>> ragged;
  bool last = false;

  bool operator==(const Nested&) const = default;
};

TEST(WireTest, EveryMemberTravelsWithoutBeingListed) {
  const Nested sent = {Item{"a", "b", {1}}, {"c", std::nullopt, {2, 3}}, {4, 5, 6}, std::nullopt, {{}, {8, 9}}, true};
  EXPECT_EQ(wire::CountMembers<Nested>(), 6);
  EXPECT_TRUE(wire::Decode<Nested>(wire::Encode(sent)) == sent);
}

TEST(WireDeathTest, AShortMessageEndsTheProcess) {
  std::string bytes = wire::Encode(Item{"name", "note", {1, 2}});
  bytes.pop_back();
  EXPECT_DEATH(wire::Decode<Item>(bytes), "cut short");
}

TEST(NamesTest, StripsWrappersInAnyNesting) {
  const std::vector<std::string> outer = {"module.", "_orig_mod.", "base_model.model.", "_fsdp_wrapped_module."};
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    std::string prefix;
    for (size_t count = random() % 5; count > 0; --count) prefix += outer[random() % outer.size()];
    EXPECT_EQ(StripWrappers(prefix + "model.layers.0._checkpoint_wrapped_module._fsdp_wrapped_module.mlp.gate.weight"),
              "model.layers.0.mlp.gate.weight");
    EXPECT_EQ(StripWrappers(prefix + "lm_head.weight"), "lm_head.weight");
  }
}

TEST(NamesTest, LeavesEverythingElse) {
  for (const char* name : {"", ".", "module", "model.module.weight", "modules.0.weight", "my_orig_mod.a.weight",
                           "model.layers.0.mlp.experts.base_layer.lora_A.weight"}) {
    EXPECT_EQ(StripWrappers(name), name);
  }
}

TEST(TextTest, QuotedEscapesAndKeepsUtf8) {
  EXPECT_EQ(Quoted("a\"b\\c\n\x1b[2J"), R"("a\"b\\c\n\033[2J")");
  EXPECT_EQ(Quoted("caf\xc3\xa9"), "\"caf\xc3\xa9\"");
  EXPECT_EQ(Quoted(""), "\"\"");
}

TEST(TextTest, QuotedCutsBetweenCharacters) {
  for (std::string text : {"", "a", "ab"}) {
    for (int i = 0; i < 1000; ++i) text += "\xe2\x82\xac";
    EXPECT_THAT(Quoted(text), ::testing::EndsWith("\xe2\x82\xac...\""));
    EXPECT_LT(Quoted(text).size(), 400);
  }
}

TEST(TextTest, QuotedNeverHoldsAControlCharacter) {
  std::mt19937 random(1);
  for (int round = 0; round < 500; ++round) {
    std::string text(random() % 500, 0);
    for (char& byte : text) byte = static_cast<char>(random());
    EXPECT_TRUE(std::ranges::none_of(Quoted(text), [](unsigned char byte) { return byte < 0x20 || byte == 0x7f; }));
  }
}

TEST(TextTest, SuggestsOnlyNearNames) {
  const std::vector<std::string> known = {"top_k", "top_p", "temperature"};
  EXPECT_EQ(DidYouMean("temprature", known), "; did you mean \"temperature\"?");
  EXPECT_EQ(DidYouMean("topp", known), "; did you mean \"top_p\"?");
  EXPECT_EQ(DidYouMean("frequency", known), "");
  EXPECT_EQ(DidYouMean("top_k", {}), "");
}

TEST(TextTest, Bytes) {
  EXPECT_EQ(BytesText(1023), "1023 B");
  EXPECT_EQ(BytesText(1024), "1.0 KiB");
  EXPECT_EQ(BytesText(int64_t{3} << 29), "1.5 GiB");
  EXPECT_EQ(BytesText(INT64_MAX), "8192.0 PiB");
}

}  // namespace
}  // namespace moiety
