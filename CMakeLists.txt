cmake_minimum_required(VERSION 3.25)
project(moiety VERSION 0.1.0 LANGUAGES C CXX)

set(MOIETY_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF or AUTO (wherever a toolkit is found)")
option(MOIETY_TESTS "Build the C++ tests" ON)
option(MOIETY_FUZZ "Build only the fuzzer, with Clang" OFF)
option(MOIETY_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE})
endif()

include(cmake/cuda.cmake)
include(cmake/library.cmake)

set(MPI_CXX_SKIP_MPICXX ON)
find_package(absl REQUIRED)
find_package(MPI REQUIRED COMPONENTS CXX)
find_package(nlohmann_json REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)

if(MOIETY_FUZZ)
  add_subdirectory(core)
  add_subdirectory(tests/fuzz)
  return()
endif()

foreach(folder core proto kernels parallel eplb lora runtime bench launch packaging)
  add_subdirectory(${folder})
endforeach()
add_custom_target(check_sources
  COMMAND ${CMAKE_COMMAND} -P cmake/check_includes.cmake
  COMMAND ${CMAKE_COMMAND} -P cmake/check_types.cmake
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} VERBATIM)
add_dependencies(moiety check_sources)

if(MOIETY_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
