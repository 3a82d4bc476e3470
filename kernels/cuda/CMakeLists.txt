moiety_library(cuda
  SOURCES arena.cc context.cc device.cc gpus.cc tensor_map.cc transfer.cc virtual_memory.cc twelve_bits/*.cc
  PUBLIC moiety_core PRIVATE CUDA::cublasLt CUDA::cudart_static)
set(common backend.cc compress.cu draft.cu elementwise.cu embed.cu exchange.cu launch.cu move_rows.cu norm.cu sample*.cu
  score.cu streams.cu attention/*.cu recurrent/*.cu gemm/*.cc gemm/[gmprs]*.cu)
moiety_tier_sources(moiety_cuda sm90 ${common} gemm/tiled_*.cu sm90/*.cu)
# The kernels that convert weights need nothing of Hopper's, so those of the portable tier serve every GPU.
moiety_tier_sources(moiety_cuda portable ${common} portable/*.cu importer.cu twelve_bits/convert.cu)
set_source_files_properties(gpus.cc PROPERTIES COMPILE_DEFINITIONS "${MOIETY_HAS_SM90}")
