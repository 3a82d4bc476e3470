# Checks the layering of the sources under the working directory: a folder includes only from those listed before it.
cmake_minimum_required(VERSION 3.25)

set(layers
  core proto kernels parallel eplb lora
  runtime/options runtime/weights runtime/layers runtime/models
  runtime/engine runtime/worker runtime/adapters runtime/balance runtime/sync runtime/policy runtime/rank
  runtime/server runtime/metrics runtime/batch runtime/inspect runtime/check
  bench launch)

file(GLOB parts RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} runtime/*)
foreach(part IN LISTS parts)
  if(IS_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/${part} AND NOT part IN_LIST layers)
    message(SEND_ERROR "${part} has no place in the order of folders; add it to ${CMAKE_CURRENT_LIST_FILE}")
  endif()
endforeach()

set(later ${layers} tests)
foreach(folder IN LISTS layers)
  list(REMOVE_ITEM later ${folder})
  list(JOIN later "|" forbidden)
  file(GLOB_RECURSE sources ${folder}/*.h ${folder}/*.cc ${folder}/*.cu ${folder}/*.cuh)
  foreach(source IN LISTS sources)
    file(STRINGS ${source} found REGEX "^#include \"(${forbidden})/")
    if(found)
      message(SEND_ERROR "${source} includes from a folder that comes after its own: ${found}")
    endif()
  endforeach()
endforeach()
