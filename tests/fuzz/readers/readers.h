// The readers of files and pushes, each as a function of bytes. A reader may refuse anything, but whatever it accepts
// must keep its promises; a broken one ends the process.
#pragma once

#include <string>
#include <vector>

namespace moiety::fuzz {

struct Reader {
  std::string name;
  bool (*read)(const std::string& input);  // Whether the input was accepted.
  std::vector<std::string> (*seeds)();     // Inputs that must be.
};

Reader SafetensorsReader();
Reader ExpertMapReader();
Reader LoadsReader();
Reader AdapterReader();
Reader PushReader();

inline std::vector<Reader> AllReaders() {
  return {SafetensorsReader(), ExpertMapReader(), LoadsReader(), AdapterReader(), PushReader()};
}

}  // namespace moiety::fuzz
