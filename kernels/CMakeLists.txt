add_subdirectory(cpu)
if(MOIETY_HAS_CUDA)
  add_subdirectory(cuda)
else()
  moiety_library(cuda SOURCES no_cuda.cc PUBLIC moiety_core)
endif()

add_library(moiety_kernels INTERFACE)
target_link_libraries(moiety_kernels INTERFACE moiety_cpu moiety_cuda)
