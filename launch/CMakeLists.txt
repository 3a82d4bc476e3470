include(GNUInstallDirs)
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
# CUDA, NCCL and libraries from conda or modules lie where the loader does not look.
set_target_properties(moiety PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS moiety)
install(DIRECTORY slurm DESTINATION ${CMAKE_INSTALL_DATADIR}/moiety)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/docs/ DESTINATION ${CMAKE_INSTALL_DOCDIR})
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE DESTINATION ${CMAKE_INSTALL_DOCDIR} RENAME copyright)

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "Moiety maintainers")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Runtime for mixture-of-experts models with LoRA and live weight sync")
set(CPACK_PACKAGE_DESCRIPTION "The engine and its Slurm scripts. The Python client is installed with pip.")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_DEPENDS openmpi-bin)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
include(CPack)
