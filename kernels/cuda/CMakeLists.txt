moiety_library(cuda
  SOURCES arena.cc context.cc device.cc gpus.cc tensor_map.cc transfer.cc virtual_memory.cc twelve_bits/*.cc
  PUBLIC moiety_core PRIVATE CUDA::cublasLt CUDA::cudart_static)
moiety_tier_sources(moiety_cuda sm90 backend.cc *.cu attention/*.cu gemm/*.c[cu] recurrent/*.cu twelve_bits/*.cu sm90/*.cu)
