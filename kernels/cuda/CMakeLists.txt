moiety_library(cuda SOURCES *.cc *.cu */*.cc */*.cu PUBLIC moiety_core PRIVATE CUDA::cublasLt CUDA::cudart_static)
