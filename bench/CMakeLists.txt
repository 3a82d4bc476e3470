moiety_library(bench SOURCES *.cc PUBLIC moiety_balance)

if(TARGET CUDA::cupti)
  add_library(moiety_timeline MODULE timeline/timeline.cc)
  target_link_libraries(moiety_timeline PRIVATE moiety_options CUDA::cupti)
  set_target_properties(moiety_timeline PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
endif()
