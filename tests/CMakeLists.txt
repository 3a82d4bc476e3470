find_package(GTest REQUIRED)

# moiety_test(FOLDER library...) builds FOLDER/*.cc as one program, named after the folder's last part.
function(moiety_test folder)
  cmake_path(GET folder FILENAME name)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cc)
  add_executable(${name}_test ${sources})
  target_compile_options(${name}_test PRIVATE -O1)
  target_link_libraries(${name}_test PRIVATE ${ARGN} GTest::gmock GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name}_test)
endfunction()

# Ranks that are threads of the test process.
moiety_library(test_ranks SOURCES ranks/*.cc PUBLIC moiety_parallel GTest::gtest)

moiety_test(core moiety_core)
moiety_test(kernels moiety_kernels)
moiety_test(parallel moiety_test_ranks)
set(mpirun ${MPIEXEC_EXECUTABLE} --allow-run-as-root --oversubscribe --bind-to none)
add_test(NAME parallel_on_two_ranks
  COMMAND ${mpirun} -n 2 $<TARGET_FILE:parallel_test> --gtest_filter=AssignGpuAndCores.*)
add_test(NAME parallel_on_four_ranks
  COMMAND ${mpirun} -n 4 $<TARGET_FILE:parallel_test> --gtest_filter=World.*:Communicator.*:TokenExchange.*)
moiety_test(eplb moiety_eplb)
moiety_test(lora moiety_lora)
moiety_test(runtime/weights moiety_model)
moiety_test(runtime/models moiety_model)
moiety_test(runtime/engine moiety_engine)
moiety_test(runtime/commands moiety_worker moiety_test_ranks)
moiety_test(runtime/adapters moiety_adapters)
moiety_test(runtime/sync moiety_sync)
moiety_test(runtime/rank moiety_rank moiety_test_ranks)
moiety_test(runtime/server moiety_server)
moiety_test(runtime/check moiety_check)
moiety_test(bench moiety_bench moiety_rank moiety_test_ranks)
target_sources(bench_test PRIVATE runtime/rank/tiny_job.cc)
add_subdirectory(faults)
add_subdirectory(fuzz)
moiety_test(fuzz moiety_readers)
