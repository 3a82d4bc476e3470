// usage: MOIETY_READER=NAME fuzzer [-FLAG=VALUE...] (CORPUS_FOLDER... | INPUT_FILE...)
#include <cstdint>
#include <cstdlib>
#include <filesystem>

#include "core/files.h"
#include "tests/fuzz/readers/readers.h"

namespace {

moiety::fuzz::Reader chosen;

}  // namespace

// Writes the reader's seeds into the first folder.
extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  const char* name = std::getenv("MOIETY_READER");
  for (const moiety::fuzz::Reader& reader : moiety::fuzz::AllReaders()) {
    if (name != nullptr && reader.name == name) chosen = reader;
  }
  MOIETY_CHECK(chosen.read != nullptr, "MOIETY_READER must name a reader of tests/fuzz/readers/readers.h");
  for (int i = 1; i < *count; ++i) {
    if (!std::filesystem::is_directory((*arguments)[i])) continue;
    int number = 0;
    for (const std::string& seed : chosen.seeds()) {
      const absl::Status written = moiety::WriteFileAtomically(absl::StrCat((*arguments)[i], "/seed-", number++), seed);
      MOIETY_CHECK(written.ok(), written.message());
    }
    break;
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  chosen.read({data, data + size});
  return 0;
}
