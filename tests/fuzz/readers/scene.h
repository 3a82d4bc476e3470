// One rank of a tiny model, for adapters and pushes to arrive at. They are written as lines of words, which survive
// mutation better than a binary form.
#pragma once

#include <memory>
#include <sstream>
#include <string>
#include <vector>

#include "runtime/models/describe.h"

namespace moiety::fuzz {

struct Scene {
  EngineOptions options;
  std::unique_ptr<Device> device;
  ModelDescription model;  // Allocated, and all zeros between inputs.
};

// "MODEL LAYOUT" for each folder of tests/fuzz/models, and each layout that suits it.
std::vector<std::string> SceneNames();
// Null for any other name.
Scene* FindScene(const std::string& name);

// "NAME DTYPE SIZE...". An unknown type is F32.
HostTensor ReadTensor(std::istream& words);
std::string TensorLine(const std::string& name, DType dtype, const Shape& shape);

// `pattern` over and over. An empty one gives values that are finite in every type.
std::string Repeat(const std::string& pattern, int64_t bytes);

}  // namespace moiety::fuzz
