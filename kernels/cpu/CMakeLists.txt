find_package(hwy REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
moiety_library(cpu SOURCES *.cc PUBLIC moiety_core PRIVATE hwy::hwy OpenMP::OpenMP_CXX)
