#include "eplb/loads_file.h"

#include <absl/strings/str_join.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <map>
#include <random>

#include "eplb/loads_csv.h"

namespace moiety {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using namespace std::string_literals;

const std::string kByteOrderMark = "\xEF\xBB\xBF";

std::string Refusal(const std::string& bytes) { return std::string(ParseLoads(bytes).status().message()); }

// ASCII in UTF-16 or UTF-32.
std::string Widened(const std::string& ascii, int unit, bool little_endian) {
  std::string bytes(ascii.size() * unit, '\0');
  for (size_t i = 0; i < ascii.size(); ++i) bytes[i * unit + (little_endian ? 0 : unit - 1)] = ascii[i];
  return bytes;
}

TEST(LoadsFile, ReadsPlainCsvAndJson) {
  const Loads clean = {{1200, 0, 3.5, 40}, {5, 6, 7, 8}};
  for (const std::string& text : {
           "1200,0,3.5,40\n5,6,7,8"s,
           kByteOrderMark + "1200,0,3.5,40\r\n5,6,7,8\r\n",
           "1200,0,3.5,40\r5,6,7,8\r"s,
           "\n \t\n1200,0,3.5,40\r\r\n\n5,6,7,8\n\n"s,
           " 1.2e3 , 0.0,\"3.5\",40\n5,6,7,8\n"s,
           kByteOrderMark + "a,b,c,d\n1200,0,3.5,40\n5,6,7,8\n",
           "\"V1\",\"V2\",\"V3\",\"V4\"\n1200,0,3.5,40\n5,6,7,8\n"s,
           "专家 00,专家 01,专家 02,专家 03\n1200,0,3.5,40\n5,6,7,8\n"s,
           R"({"logical_count": [[0, 0, 0, 0], [1200.0, 0, 3.5, 40], [5, 6, 7, 8]]})"s,
           kByteOrderMark + "\r\n" + R"({"logical_count": [[1200, 0, 3.5, 40], [5, 6, 7, 8]]})" + "\r\n",
           R"({"logical_count": [[[1000, 0, 3, 40], [5, 0, 7, 4]], [[200, 0, 0.5, 0], [0, 6, 0, 4]]]})"s,
       }) {
    const StatusOr<LoadsFile> file = ParseLoads(text);
    ASSERT_TRUE(file.ok()) << text << "\n" << file.status();
    EXPECT_EQ(file->loads, clean) << text;
  }
}

TEST(LoadsFile, KeepsLayersWithNoLoadUnlessTheyAreDense) {
  EXPECT_THAT(ParseLoads("0,0\n1,2")->moe_layers, ElementsAre(true, true));
  EXPECT_THAT(ParseLoads(R"({"logical_count": [[0, 0], [1, 2]]})")->moe_layers, ElementsAre(false, true));
  EXPECT_THAT(ParseLoads(R"({"logical_count": [[0, 0]]})")->moe_layers, ElementsAre(true));
}

// With so few tokens, a row or a column often counts up by chance.
TEST(LoadsFile, ReadsBackWhateverTheEngineCounts) {
  std::mt19937 random(1);
  int look_numbered = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    Loads loads(1 + random() % 4, std::vector<double>(4));
    const int routes = trial % 2 == 0 ? 6 : static_cast<int>(random() % 9);
    for (std::vector<double>& layer : loads) {
      for (int route = 0; route < routes; ++route) ++layer[random() % layer.size()];
    }
    look_numbered += loads.size() > 1 && loads[0] == std::vector<double>{0, 1, 2, 3};
    const StatusOr<LoadsFile> file = ParseLoads(FormatLoadsCsv(loads));
    ASSERT_TRUE(file.ok()) << FormatLoadsCsv(loads) << file.status();
    ASSERT_EQ(file->loads, loads);
  }
  EXPECT_GT(look_numbered, 0);
  const Loads extremes = {{0.1, 1e30, 9007199254740991.0, 1e-300}};
  EXPECT_EQ(ParseLoads(FormatLoadsCsv(extremes))->loads, extremes);
}

TEST(LoadsFile, ReadsACountingRowUnderAHeader) {
  EXPECT_EQ(ParseLoads("e0,e1,e2,e3\n0,1,2,3\n9,9,9,9\n")->loads, (Loads{{0, 1, 2, 3}, {9, 9, 9, 9}}));
}

TEST(LoadsFile, NamesTheCauseAndTheCure) {
  struct Case {
    std::string text;
    std::string cause;
    std::string cure;
  };
  for (const auto& [text, cause, cure] : std::vector<Case>{
           {"", "no row of numbers", "one for each MoE layer"},
           {"a,b\n", "no row of numbers", "one for each MoE layer"},
           {"5,2,3\r\n\r\n4,5\r\n", "line 3 has 2 columns, but line 1 has 3", "one column for each expert"},
           {"Loads of run 3\n5,2\n", "line 2 has 2 columns, but line 1 has 1", "delete any title"},
           {"5,,3\n", "line 1, column 2 is empty", "write 0"},
           {"5,2\n,\n4,1\n", "line 2, column 1 is empty", "rows of empty cells"},
           {"e0,e1,\n4,1,\n", "line 1, column 3 is empty", "trailing commas"},
           {"5,2\n4,-1\n", "line 2, column 2: \"-1\"", "from 0"},
           {"5,1e999\n", "column 2", "from 0"},
           {"nan,nan\n4,1\n", "line 1, column 1", "write numbers"},
           {"#N/A,#N/A\n4,1\n", "\"#N/A\" after \"#N/A\"", "e0,e1,e2"},
           {"5,x,9\n4,1,2\n", "line 1, column 2", "write numbers"},
           {"l5,7,9\n4,1,2\n", "line 1, column 1", "row labels"},
           {"1200;3,5\n7;1,5\n", "\"1200;3\"", "commas between"},
           {"1200\t3\n7\t1\n", "line 1, column 1", "commas between"},
           {"\"1,200\",3\n\"7,000\",1\n", "line 1, column 1", "such as 1200"},
           {"e0,e1,e10,e2\n5,2,3,9\n", "\"e10\" after \"e1\"", "in order"},
           {"layer,expert,count\n0,0,5\n0,1,7\n", "\"layer\"", "delete any other column"},
           {"0,1,2,3\n5,2,3,9\n", "line 1 counts up", "header=False"},
           {"0,5\n1,7\n2,3\n3,9\n", "column 1 counts up", "index=False"},
           {"\xFF\xFE" + Widened("5,2\n", 2, true), "not UTF-8", "iconv"},
           {Widened("5,2\n", 2, false), "not UTF-8", "iconv"},
           {Widened(R"({"logical_count": [[1]]})", 4, true), "not UTF-8", "iconv"},
           {"caf\xE9,th\xE9\n5,2\n", "not UTF-8", "iconv"},
           {"PK\x03\x04\x14\0\0\0"s, "not UTF-8", "export a workbook"},
           {"[[1, 2]]", "logical_count", "a list of layers"},
           {R"({"logical_count": [[1, 2], [3]]})", "layer 1", "a count for each expert"},
           {R"({"logical_count": [[1, null]]})", "layer 0, expert 1", "not a count"},
       }) {
    EXPECT_THAT(Refusal(text), AllOf(HasSubstr(cause), HasSubstr(cure))) << text;
  }
}

// A table as a spreadsheet or a data frame might save it.
struct Table {
  std::vector<std::vector<std::string>> rows;
  std::string delimiter = ",";
};

void AddHeader(Table& table, const std::string& prefix) {
  std::vector<std::string> names(table.rows[0].size());
  for (size_t expert = 0; expert < names.size(); ++expert) names[expert] = absl::StrCat(prefix, expert);
  table.rows.insert(table.rows.begin(), names);
}

// `heading` is for the first row if the table has a header.
void AddFirstColumn(Table& table, const char* heading, const std::string& prefix) {
  int number = 0;
  for (std::vector<std::string>& row : table.rows) {
    const bool in_header = heading != nullptr && &row == &table.rows.front();
    row.insert(row.begin(), in_header ? heading : absl::StrCat(prefix, number++));
  }
}

const std::map<std::string, std::function<void(Table&)>> kDecorations = {
    {"semicolons", [](Table& table) { table.delimiter = ";"; }},
    {"tabs", [](Table& table) { table.delimiter = "\t"; }},
    {"spaces", [](Table& table) { table.delimiter = " "; }},
    {"decimal commas",
     [](Table& table) {
       table.delimiter = ";";
       for (auto& row : table.rows) row.back() += ",5";
     }},
    {"quoted thousands",
     [](Table& table) {
       for (auto& row : table.rows) row.back() = "\"" + row.back() + ",000\"";
     }},
    {"title", [](Table& table) { table.rows.insert(table.rows.begin(), {"Loads"}); }},
    {"two headers", [](Table& table) { AddHeader(table, "e"), AddHeader(table, "expert "); }},
    {"header of numbers", [](Table& table) { AddHeader(table, ""); }},
    {"data frame", [](Table& table) { AddHeader(table, ""), AddFirstColumn(table, "", ""); }},
    {"row numbers", [](Table& table) { AddFirstColumn(table, nullptr, ""); }},
    {"row numbers under a name", [](Table& table) { AddHeader(table, "e"), AddFirstColumn(table, "id", ""); }},
    {"row names", [](Table& table) { AddFirstColumn(table, nullptr, "layer "); }},
    {"columns sorted as text",
     [](Table& table) {
       AddHeader(table, "e");
       std::ranges::sort(table.rows.front());
     }},
    {"column of totals",
     [](Table& table) {
       AddHeader(table, "e");
       for (auto& row : table.rows) row.emplace_back(&row == &table.rows.front() ? "All" : "99999");
     }},
    {"row of totals",
     [](Table& table) {
       table.rows.push_back(table.rows.back());
       table.rows.back().front() = "Total";
     }},
};

std::string Saved(const Table& table, std::mt19937& random) {
  const std::string ending = std::vector{"\n", "\r\n", "\r"}[random() % 3];
  std::string text = random() % 2 == 0 ? kByteOrderMark : "";
  for (const auto& row : table.rows) {
    text += (random() % 4 == 0 ? ending : "") + absl::StrJoin(row, table.delimiter) + ending;
  }
  return random() % 2 == 0 ? text : text.substr(0, text.size() - ending.size());
}

TEST(LoadsFile, ReadsRandomPlainTablesAndRefusesDecoratedOnes) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 40; ++trial) {
    Loads loads(4 + random() % 8, std::vector<double>(11 + random() % 20));
    Table plain;
    for (std::vector<double>& layer : loads) {
      plain.rows.emplace_back();
      for (double& load : layer) plain.rows.back().push_back(absl::StrCat(load = static_cast<double>(random() % 1000)));
    }
    for (const auto& [name, decorate] : kDecorations) {
      Table table = plain;
      decorate(table);
      const std::string text = Saved(table, random);
      ASSERT_FALSE(ParseLoads(text).ok()) << name << ":\n" << text;
    }
    if (trial % 2 == 0) AddHeader(plain, "expert_");
    const std::string text = Saved(plain, random);
    const StatusOr<LoadsFile> file = ParseLoads(text);
    ASSERT_TRUE(file.ok()) << text << file.status();
    ASSERT_EQ(file->loads, loads) << text;
  }
}

}  // namespace
}  // namespace moiety
