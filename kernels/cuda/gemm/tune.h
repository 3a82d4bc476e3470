#pragma once
#include <cstdlib>
namespace moiety::cuda {
inline int Tune(const char* name, int otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::atoi(value) : otherwise;
}
}  // namespace moiety::cuda
