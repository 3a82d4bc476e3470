# Sets MOIETY_HAS_CUDA, and where it is true enables the language and defines NCCL::nccl.
set(MOIETY_HAS_CUDA OFF)
if(NOT MOIETY_CUDA)
  return()
endif()

include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  if(NOT MOIETY_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "CUDA was asked for, but nvcc was not found; put it on PATH or set CUDACXX")
  endif()
  message(STATUS "No CUDA toolkit found: building for the CPU only")
  return()
endif()

set(MOIETY_HAS_CUDA ON)
set(CMAKE_CUDA_ARCHITECTURES 90a-real)
set(CMAKE_CUDA_STANDARD 20)
enable_language(CUDA)
# CMake learnt this flag only in 3.25.2.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
find_package(CUDAToolkit 12.8 REQUIRED)

find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV NCCL_HOME PATH_SUFFIXES include)
find_library(NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR} ENV NCCL_HOME PATH_SUFFIXES lib)
if(NOT NCCL_INCLUDE_DIR OR NOT NCCL_LIBRARY)
  message(FATAL_ERROR "CUDA was found but NCCL was not; install it, set NCCL_HOME, or build with CUDA=0")
endif()
add_library(NCCL::nccl SHARED IMPORTED)
set_target_properties(NCCL::nccl PROPERTIES
  IMPORTED_LOCATION ${NCCL_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${NCCL_INCLUDE_DIR})
