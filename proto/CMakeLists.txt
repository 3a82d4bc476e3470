find_package(Protobuf REQUIRED)
find_program(GRPC_CPP_PLUGIN grpc_cpp_plugin REQUIRED)
pkg_check_modules(GRPC REQUIRED IMPORTED_TARGET grpc++)

file(GLOB definitions CONFIGURE_DEPENDS moiety/v1/*.proto)
set(generated)
foreach(definition IN LISTS definitions)
  cmake_path(GET definition STEM stem)
  set(base ${CMAKE_CURRENT_BINARY_DIR}/moiety/v1/${stem})
  add_custom_command(OUTPUT ${base}.pb.cc ${base}.pb.h ${base}.grpc.pb.cc ${base}.grpc.pb.h
    COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=. --grpc_out=.
            --plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN} ${definition}
    DEPENDS ${definitions})
  list(APPEND generated ${base}.pb.cc ${base}.grpc.pb.cc)
endforeach()

add_library(moiety_proto STATIC ${generated})
target_compile_options(moiety_proto PRIVATE -O1)
target_include_directories(moiety_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(moiety_proto PUBLIC PkgConfig::GRPC protobuf::libprotobuf)
