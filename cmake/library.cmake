add_library(moiety_options INTERFACE)
target_include_directories(moiety_options INTERFACE ${PROJECT_SOURCE_DIR})
target_compile_options(moiety_options INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xcompiler=-Wall>")
if(MOIETY_WERROR)
  target_compile_options(moiety_options INTERFACE
    "$<$<COMPILE_LANGUAGE:CXX>:-Werror>" "$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>")
endif()

# moiety_library(NAME SOURCES pattern... [PUBLIC library...] [PRIVATE library...]) defines moiety_NAME.
function(moiety_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  file(GLOB sources CONFIGURE_DEPENDS ${ARG_SOURCES})
  add_library(moiety_${name} STATIC ${sources})
  target_link_libraries(moiety_${name} PUBLIC moiety_options ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
endfunction()
