moiety_library(cuda SOURCES *.cc twelve_bits/*.cc PUBLIC moiety_core PRIVATE CUDA::cublasLt CUDA::cudart_static)
set_source_files_properties(gpus.cc PROPERTIES COMPILE_DEFINITIONS "${MOIETY_HAS_SM90}")

set(common common/*.c[cu] common/*/*.c[cu])
moiety_tier_sources(moiety_cuda sm90 ${common} sm90/*.c[cu])
# The kernels that convert weights need nothing of Hopper's, so those of the portable tier serve every GPU.
moiety_tier_sources(moiety_cuda portable ${common} portable/*.cu importer.cu twelve_bits/*.cu)
