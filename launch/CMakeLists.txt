find_package(CLI11 REQUIRED)
find_library(GRPC_REFLECTION grpc++_reflection HINTS ${GRPC_LIBRARY_DIRS} REQUIRED)

moiety_library(launch SOURCES *.cc PUBLIC moiety_batch moiety_bench moiety_check moiety_inspect moiety_metrics
  PRIVATE CLI11::CLI11 ${GRPC_REFLECTION})
target_compile_definitions(moiety_launch PRIVATE MOIETY_VERSION="${PROJECT_VERSION}")
# Slow to optimise, and run once.
set_source_files_properties(command_line.cc PROPERTIES COMPILE_OPTIONS -O0)

add_executable(moiety main/main.cc)
target_link_libraries(moiety PRIVATE moiety_launch)
target_link_options(moiety PRIVATE LINKER:--as-needed)
