#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>

#include "eplb/expert_map.h"
#include "eplb/loads_file.h"

namespace moiety {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using namespace std::string_literals;

template <typename T>
std::string Refusal(const StatusOr<T>& result) {
  return std::string(result.status().message());
}

std::string Utf16(const std::string& ascii) {
  std::string bytes = "\xFF\xFE";
  for (const char c : ascii) bytes += {c, '\0'};
  return bytes;
}

TEST(LoadsFileTest, ReadsWhatSpreadsheetsSave) {
  const Loads clean = {{1200, 0, 3.5, 40}, {5, 6, 7, 8}};
  for (const std::string& text : {
           "1200,0,3.5,40\n5,6,7,8"s,
           "\xEF\xBB\xBF"
           "1200,0,3.5,40\r\n5,6,7,8\r\n"s,
           "1200,0,3.5,40\r5,6,7,8\r"s,
           "\xEF\xBB\xBF"
           "e0;e1;e2;e3\r\n\r\n1200;0;3,5;40\r\n;;;\r\n5;6;7;8\r\n;;;\r\n"s,
           "sep=;\n1.200;0;3,5;40\n5;6;7;8\n"s,
           "Loads; run 3,,,\n,,,\na,b,c,d\n\"1,200\",0,3.5,40,,\n 5 , \"6\",7,8\n"s,
           "0,1,2,3\n1.2e3,0,3.5,40\n5,6,7,8\n"s,
           ",0,1,2,3\n0,1200,0,3.5,40\n1,5,6,7,8\n"s,
           "layer,e0,e1,e2,e3,Total\n3,1200,0,3.5,40,1243.5\n4,5,6,7,8,26\nTotal,1205,6,10.5,48,1269.5\n"s,
           "layer 3;1\u00A0200;0;3,5;40\nlayer 4;5;6;7;8\n"s,
           "layer,a,b,c,d\n,tokens,tokens,tokens,tokens\n3,1200,0,3.5,40\n4,5,6,7,8\n"s,
           "1200  0 3.5 40\n   5  6   7  8\n"s,
           Utf16("1200\t0\t3.5\t40\r\n5\t6\t7\t8\r\n"),
           R"({"logical_count": [[0, 0, 0, 0], [1200.0, 0, 3.5, 40], [5, 6, 7, 8]]})"s,
           R"({"logical_count": [[[1000, 0, 3, 40], [5, 0, 7, 4]], [[200, 0, 0.5, 0], [0, 6, 0, 4]]]})"s,
           FormatLoadsCsv(clean),
       }) {
    const StatusOr<LoadsFile> file = ParseLoads(text);
    ASSERT_TRUE(file.ok()) << text << "\n" << file.status();
    EXPECT_EQ(file->loads, clean) << text;
  }
}

TEST(LoadsFileTest, KeepsLayersWithNoLoadUnlessTheyAreDense) {
  EXPECT_THAT(ParseLoads("0,0\n1,2")->moe_layers, ElementsAre(true, true));
  EXPECT_THAT(ParseLoads(R"({"logical_count": [[0, 0], [1, 2]]})")->moe_layers, ElementsAre(false, true));
  EXPECT_THAT(ParseLoads(R"({"logical_count": [[0, 0]]})")->moe_layers, ElementsAre(true));
}

TEST(LoadsFileTest, NamesWhatItCannotRead) {
  for (const auto& [text, message] : std::vector<std::pair<std::string, std::string>>{
           {"", "no row of numbers"},
           {"a,b\n", "no row of numbers"},
           {"5,2,3\n\n4,5\n", "line 3 has 2 columns, but line 1 has 3"},
           {"5,,3\n", "line 1, column 2"},
           {"5,2\n4,-1\n", "line 2, column 2: \"-1\""},
           {"nan,nan\n4,1\n", "line 1, column 1"},
           {"#REF!,#REF!\n4,1\n", "line 1, column 1"},
           {"5,x,9\n4,1,2\n", "line 1, column 2"},
           {"l5,7,9\n4,1,2\n", "line 1, column 1"},
           {"l5,7,9\n", "line 1, column 1"},
           {"e0,e1,e10,e2\n5,2,3,9\n", "\"e2\" after \"e10\""},
           {"a,b,layer\n5,2,0\n", "\"layer\" after \"b\""},
           {"a,b,c\n5,2,\n", "line 2 has no value under \"c\""},
           {"5,1e999\n", "column 2"},
           {"1.234;50\n", "could be thousands or decimals"},
           {"5,\"2\n", "never closed"},
           {"5,2\0"s, "not text"},
           {"PK\x03\x04", "workbook"},
           {"[[1, 2]]", "logical_count"},
           {R"({"logical_count": [[1, 2], [3]]})", "layer 1"},
           {R"({"logical_count": [[1, null]]})", "layer 0, expert 1"},
       }) {
    EXPECT_THAT(Refusal(ParseLoads(text)), HasSubstr(message)) << text;
  }
}

const PlacementShape kShape{.experts = 4, .slots = 6, .ranks = 2, .moe_layers = {false, true, true}};

std::string AscendMap(const std::string& second_layer) {
  return R"({"layer_list": [{"device_list": [{"device_expert": [0, 1, 3]}, {"device_expert": [2, 3, 0]}]},
                            {"device_list": [)" +
         second_layer + "]}]}";
}

TEST(ExpertMapTest, ReadsBothFormatsAndItsOwnOutput) {
  const std::vector<std::vector<int32_t>> layers = {{0, 1, 3, 2, 3, 0}, {3, 3, 2, 1, 0, 0}};
  for (const std::string& text : {
           AscendMap(R"({"device_expert": [3, 3, 2]}, {"device_expert": [1, 0, 0]})"),
           R"({"physical_to_logical_map": [[0, 1, 3, 2, 3, 0], [3, 3, 2, 1, 0, 0]]})"s,
           R"({"physical_to_logical_map": [[0, 1, 2, 3, 0, 1], [0, 1, 3, 2, 3, 0], [3.0, 3, 2, 1, 0, 0]]})"s,
           FormatExpertMap({4, 6, 2, layers}),
       }) {
    EXPECT_EQ(ParseExpertMap(text, kShape).value().layers, layers) << text;
    EXPECT_EQ(ParseExpertMap(text, {4, 0, 6, 2, {true, true}}).value().layers, layers) << text;
  }
}

TEST(ExpertMapTest, NamesTheLayerAtFault) {
  for (const auto& [layer, message] : std::vector<std::pair<std::string, std::string>>{
           {R"({"device_expert": [0, 1, 3]}, {"device_expert": [1, 3, 0]})", "no slot holds expert 2"},
           {R"({"device_expert": [0, 1, 2]}, {"device_expert": [3, 4, 0]})", "slot 4 holds 4"},
           {R"({"device_expert": [0, 1, 2]}, {"device_expert": [3, -1, 0]})", "slot 4 holds -1"},
           {R"({"device_expert": [0, 1, 2]}, {"device_expert": [3, 0.5, 0]})", "slot 4 holds 0.5"},
           {R"({"device_expert": [0, 1]}, {"device_expert": [2, 3]})", "it has 4 slots, not 6"},
           {R"({"device_expert": [0, 1, 2, 3]}, {"device_expert": [0, 1, 2, 3]})", "it has 8 slots, not 6"},
           {R"({"device_expert": [0, 1, 2, 3]}, {"device_expert": [2, 3]})", "device 1 has 2 slots"},
           {R"({"device_expert": [0, 1, 2, 3, 0, 1]})", "it lists 1 devices"},
           {R"({"device_id": 1, "device_expert": [0, 1, 2]}, {"device_expert": [1, 2, 3]})", "\"device_id\""},
           {"1, 2", "device 0 has no"},
       }) {
    EXPECT_THAT(Refusal(ParseExpertMap(AscendMap(layer), kShape)), HasSubstr("layer 1: " + message));
  }
  EXPECT_THAT(Refusal(ParseExpertMap(R"({"layer_list": [{}]})", kShape)), HasSubstr("1 layers, but 2 have experts"));
  EXPECT_THAT(Refusal(ParseExpertMap(R"({"logical_count": []})", kShape)), HasSubstr("moiety plan"));
}

// Whatever a damaged file is taken for must be safe to plan on.
TEST(DamagedFileTest, IsRefusedOrWellFormed) {
  const std::string alphabet = "0123456789,;.\t\n\"[]{}-e ";
  const std::vector<std::string> samples = {"layer,a,b,total\n0,1,2,3\n1,\"4\",5,9\ntotal,5,7,12\n",
                                            R"({"logical_count": [[[1, 2], [3, 4]], [[5, 6], [7, 8]]]})",
                                            R"({"physical_to_logical_map": [[0, 1, 3, 2, 3, 0], [3, 3, 2, 1, 0, 0]]})",
                                            AscendMap("")};
  std::mt19937 random(1);
  for (int trial = 0; trial < 20000; ++trial) {
    std::string text = samples[trial % samples.size()];
    for (int edits = 1 + random() % 4; edits > 0; --edits) {
      text.replace(random() % (text.size() + 1), random() % 6, random() % 2, alphabet[random() % alphabet.size()]);
    }
    if (const StatusOr<LoadsFile> file = ParseLoads(text); file.ok()) {
      ASSERT_FALSE(file->loads.empty() || file->loads[0].empty()) << text;
      for (const std::vector<double>& layer : file->loads) ASSERT_EQ(layer.size(), file->loads[0].size()) << text;
    }
    if (const StatusOr<Placement> map = ParseExpertMap(text, kShape); map.ok()) {
      ASSERT_THAT(map->layers, ElementsAre(::testing::IsSupersetOf({0, 1, 2, 3}), ::testing::SizeIs(6))) << text;
    }
  }
}

}  // namespace
}  // namespace moiety
