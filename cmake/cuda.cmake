# Sets MOIETY_HAS_CUDA, and where it is true enables the language and defines NCCL::nccl.
set(MOIETY_HAS_CUDA OFF)
if(NOT MOIETY_CUDA)
  return()
endif()

macro(do_without_cuda reason)
  if(NOT MOIETY_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "CUDA was asked for, but ${reason}")
  endif()
  message(NOTICE "Building for the CPU only: ${reason}")
  return()
endmacro()

if(NOT CMAKE_CUDA_COMPILER AND DEFINED ENV{CUDACXX})
  set(nvcc $ENV{CUDACXX})
elseif(CMAKE_CUDA_COMPILER)
  set(nvcc ${CMAKE_CUDA_COMPILER})
else()
  find_program(nvcc nvcc PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES bin NO_CACHE)
endif()
if(NOT nvcc)
  do_without_cuda("nvcc was not found; put it on PATH or set CUDA_HOME")
endif()
execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE banner)
if(NOT banner MATCHES "release ([0-9]+\\.[0-9]+)" OR CMAKE_MATCH_1 VERSION_LESS 13.0)
  do_without_cuda("${nvcc} is not from CUDA 13 or later")
endif()

file(REAL_PATH ${nvcc} toolkit)
cmake_path(GET toolkit PARENT_PATH toolkit)
cmake_path(GET toolkit PARENT_PATH toolkit)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ENV NCCL_HOME ${toolkit} PATH_SUFFIXES include)
find_library(NCCL_LIBRARY nccl HINTS ENV NCCL_HOME ${toolkit} PATH_SUFFIXES lib lib64)
if(NOT NCCL_INCLUDE_DIR OR NOT NCCL_LIBRARY)
  do_without_cuda("NCCL was not found; install it or set NCCL_HOME")
endif()

set(MOIETY_HAS_CUDA ON)
set(CMAKE_CUDA_COMPILER ${nvcc} CACHE FILEPATH "The CUDA compiler")
set(CMAKE_CUDA_ARCHITECTURES OFF) # Each tier of kernels names its own, below.
set(CMAKE_CUDA_STANDARD 20)
enable_language(CUDA)
# CMake learnt this flag only in 3.25.2.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
find_package(CUDAToolkit REQUIRED)

add_library(NCCL::nccl SHARED IMPORTED)
set_target_properties(NCCL::nccl PROPERTIES
  IMPORTED_LOCATION ${NCCL_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${NCCL_INCLUDE_DIR})

# The tiers of kernels, which kernels/cuda/tier.h describes.
set(MOIETY_TIERS sm90)
set(MOIETY_sm90_OPTIONS -gencode=arch=compute_90a,code=sm_90a)

# moiety_tier_sources(TARGET TIER pattern...) compiles those sources into TARGET for that tier, if the build has it.
function(moiety_tier_sources target tier)
  if(NOT tier IN_LIST MOIETY_TIERS)
    return()
  endif()
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  add_library(${target}_${tier} OBJECT ${sources})
  target_compile_definitions(${target}_${tier} PRIVATE MOIETY_TIER=${tier} MOIETY_HOPPER=$<STREQUAL:${tier},sm90>)
  target_compile_options(${target}_${tier} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${MOIETY_${tier}_OPTIONS}>")
  target_link_libraries(${target}_${tier} PRIVATE moiety_core CUDA::toolkit)
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:${target}_${tier}>)
endfunction()
