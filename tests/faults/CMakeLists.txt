add_executable(moiety_faulty ${PROJECT_SOURCE_DIR}/launch/main/main.cc faults.cc)
target_link_libraries(moiety_faulty PRIVATE moiety_launch MPI::MPI_CXX)
set(wrapped MPI_Isend MPI_Iallreduce
  _ZNK6moiety12CommandTable3RunERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEES8_)
if(MOIETY_HAS_CUDA)
  list(APPEND wrapped ncclAllReduce ncclCommInitRank ncclCommGetAsyncError
    _ZN6moiety4cuda13VirtualMemory9MapSharedENS_5RangeEi)
  target_compile_definitions(moiety_faulty PRIVATE MOIETY_HAS_CUDA)
  target_link_libraries(moiety_faulty PRIVATE NCCL::nccl CUDA::cudart_static)
endif()
list(TRANSFORM wrapped PREPEND LINKER:--wrap=)
target_link_options(moiety_faulty PRIVATE LINKER:--as-needed ${wrapped})
