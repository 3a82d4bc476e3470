// Runs the fuzzers' seeds and past findings without a fuzzer.
#include <gtest/gtest.h>

#include <filesystem>

#include "core/files.h"
#include "tests/fuzz/readers/readers.h"

namespace moiety::fuzz {
namespace {

TEST(Readers, AcceptTheirSeeds) {
  for (const Reader& reader : AllReaders()) {
    const std::vector<std::string> seeds = reader.seeds();
    EXPECT_FALSE(seeds.empty()) << reader.name;
    for (const std::string& seed : seeds) EXPECT_TRUE(reader.read(seed)) << reader.name << " refuses:\n" << seed;
  }
}

TEST(Readers, AcceptOrRefuseEachKeptInputAsItsNameSays) {
  int inputs = 0;
  for (const Reader& reader : AllReaders()) {
    std::error_code none;
    for (const auto& file : std::filesystem::directory_iterator(MOIETY_FUZZ_FOLDER "/inputs/" + reader.name, none)) {
      const bool good = !file.path().filename().string().starts_with("refused-");
      EXPECT_EQ(reader.read(ReadFile(file.path()).value()), good) << file.path();
      ++inputs;
    }
  }
  EXPECT_GT(inputs, 0);
}

}  // namespace
}  // namespace moiety::fuzz
