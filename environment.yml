# Everything that builds and runs the engine, for a machine without root. See docs/installing.md.
name: moiety
channels:
  - conda-forge
  - nodefaults
dependencies:
  - c-compiler
  - cxx-compiler
  - ccache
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
  - pip
  # The oldest release that builds the engine, and so the one that most drivers can run.
  - cuda-version=13.0
  - cuda-nvcc
  - libcublas-dev
  - nccl
variables:
  MOIETY_NO_INSTALL: "1" # Keeps `make` from asking apt for the same libraries.
