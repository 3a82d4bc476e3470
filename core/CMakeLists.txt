find_package(spdlog REQUIRED)
moiety_library(core SOURCES *.cc
  PUBLIC absl::cleanup absl::flat_hash_map absl::flat_hash_set absl::status absl::statusor absl::str_format
         absl::strings nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE spdlog::spdlog)
# Every loaded or pushed value passes through these loops, which GCC 12 vectorises only at -O3.
set_source_files_properties(dtype.cc quantise.cc PROPERTIES COMPILE_OPTIONS -O3)
