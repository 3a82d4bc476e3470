moiety_library(parallel SOURCES *.cc PUBLIC moiety_kernels PRIVATE MPI::MPI_CXX)
if(MOIETY_HAS_CUDA)
  target_sources(moiety_parallel PRIVATE cuda/nccl_communicator.cc cuda/peer_communicator.cc
    cuda/gpu_peer_memory.cc cuda/peer_links.cc)
  moiety_tier_sources(moiety_parallel sm90 cuda/*.cu)
  target_compile_definitions(moiety_parallel PRIVATE MOIETY_HAS_CUDA)
  target_link_libraries(moiety_parallel PRIVATE NCCL::nccl CUDA::cudart_static)
endif()
