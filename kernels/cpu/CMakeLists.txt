find_package(hwy REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
moiety_library(cpu SOURCES *.cc PUBLIC moiety_core PRIVATE absl::function_ref hwy::hwy OpenMP::OpenMP_CXX)
# AVX-512, AVX2, NEON and a portable fallback remain. The kernels need vectors whose length the compiler knows.
target_compile_definitions(moiety_cpu PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_RVV)")
