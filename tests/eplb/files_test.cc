#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>

#include "core/json.h"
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

const PlacementShape kShape{.experts = 4, .slots = 6, .ranks = 2, .moe_layers = {false, true, true}};

std::string AscendMap(const std::string& second_layer) {
  return R"({"layer_list": [{"device_list": [{"device_expert": [0, 1, 3]}, {"device_expert": [2, 3, 0]}]},
                            {"device_list": [)" +
         second_layer + "]}]}";
}

// As version 0.1.0 wrote it.
constexpr const char* kMapOfFirstRelease = R"({"moe_layer_count": 2, "layer_list": [
  {"layer_id": 0, "device_count": 2, "device_list": [
    {"device_id": 0, "device_expert": [0, 1, 3]},
    {"device_id": 1, "device_expert": [2, 3, 0]}]},
  {"layer_id": 1, "device_count": 2, "device_list": [
    {"device_id": 0, "device_expert": [3, 3, 2]},
    {"device_id": 1, "device_expert": [1, 0, 0]}]}
]}
)";

TEST(ExpertMapTest, WritesTheSameValuesAsTheFirstRelease) {
  const std::string text = FormatExpertMap({4, 6, 2, {{0, 1, 3, 2, 3, 0}, {3, 3, 2, 1, 0, 0}}});
  EXPECT_EQ(ParseJson(text).value(), ParseJson(kMapOfFirstRelease).value());
}

TEST(ExpertMapTest, SaysHowToConvertAnotherEncoding) {
  EXPECT_THAT(Refusal(ParseExpertMap("\xFF\xFE{\0}\0"s, kShape)), HasSubstr("iconv"));
}

TEST(ExpertMapTest, ReadsBothFormatsAndItsOwnOutput) {
  const std::vector<std::vector<int32_t>> layers = {{0, 1, 3, 2, 3, 0}, {3, 3, 2, 1, 0, 0}};
  for (const std::string& text : {
           AscendMap(R"({"device_expert": [3, 3, 2]}, {"device_expert": [1, 0, 0]})"),
           R"({"physical_to_logical_map": [[0, 1, 3, 2, 3, 0], [3, 3, 2, 1, 0, 0]]})"s,
           R"({"physical_to_logical_map": [[0, 1, 2, 3, 0, 1], [0, 1, 3, 2, 3, 0], [3.0, 3, 2, 1, 0, 0]]})"s,
           FormatExpertMap({4, 6, 2, layers}),
           "\xEF\xBB\xBF\r\n" + FormatExpertMap({4, 6, 2, layers}) + "\r\n",
           std::string(kMapOfFirstRelease),
       }) {
    EXPECT_EQ(ParseExpertMap(text, kShape).value().layers, layers) << text;
    EXPECT_EQ(ParseExpertMap(text, {4, 0, 6, 2, {true, true}}).value().layers, layers) << text;
  }
}

TEST(ExpertMapTest, NamesTheLayerAtFault) {
  for (const auto& [layer, message] : std::vector<std::pair<std::string, std::string>>{
           {R"({"device_expert": [0, 1, 3]}, {"device_expert": [1, 3, 0]})", "no expert slot holds expert 2"},
           {R"({"device_expert": [0, 1, 2]}, {"device_expert": [3, 4, 0]})", "expert slot 4 holds 4"},
           {R"({"device_expert": [0, 1, 2]}, {"device_expert": [3, -1, 0]})", "expert slot 4 holds -1"},
           {R"({"device_expert": [0, 1, 2]}, {"device_expert": [3, 0.5, 0]})", "expert slot 4 holds 0.5"},
           {R"({"device_expert": [0, 1]}, {"device_expert": [2, 3]})", "it has 4 expert slots, not 6"},
           {R"({"device_expert": [0, 1, 2, 3]}, {"device_expert": [0, 1, 2, 3]})", "it has 8 expert slots, not 6"},
           {R"({"device_expert": [0, 1, 2, 3]}, {"device_expert": [2, 3]})", "device 1 has 2 expert slots"},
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
  const std::vector<std::string> samples = {
      "e0,e1,e2,e3\n0,1,2,3\n1,\"4\",5,9\n", R"({"logical_count": [[[1, 2], [3, 4]], [[5, 6], [7, 8]]]})",
      R"({"physical_to_logical_map": [[0, 1, 3, 2, 3, 0], [3, 3, 2, 1, 0, 0]]})", AscendMap("")};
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
