# What `make install` and the Debian package hold.
include(GNUInstallDirs)

# CUDA, NCCL and libraries from conda or modules lie where the loader does not look.
set_target_properties(moiety PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS moiety)
# The launcher of the MPI that the engine links, whichever `mpirun` is on PATH.
set(launcher ${MPIEXEC_EXECUTABLE})
if(NOT launcher MATCHES "/mpi(exec|run)[^/]*$") # With a cluster's modules, CMake may find srun or nothing.
  set(launcher mpirun)
endif()
file(CONFIGURE OUTPUT moiety-mpirun CONTENT "#!/bin/sh\nexec '${launcher}' \"$@\"\n")
install(PROGRAMS ${CMAKE_CURRENT_BINARY_DIR}/moiety-mpirun TYPE BIN)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/launch/slurm DESTINATION ${CMAKE_INSTALL_DATADIR}/moiety)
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
