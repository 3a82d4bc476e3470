# The compilers and libraries of the engine, for a machine without root. See docs/clusters.md.
name: moiety
channels:
  - conda-forge
  - nodefaults
dependencies:
  - c-compiler
  - cxx-compiler
  - cmake>=3.25
  - make
  - ninja
  - pkg-config
  - cli11
  - libabseil
  - libgrpc
  - libhwy
  - libmicrohttpd
  - libprotobuf
  - nlohmann_json
  - openmpi
  - prometheus-cpp
  - re2
  - spdlog
  - xxhash
  - zlib
  - python=3.12
