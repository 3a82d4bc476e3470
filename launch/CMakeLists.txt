find_package(CLI11 REQUIRED)
moiety_library(launch SOURCES *.cc PUBLIC moiety_bench moiety_server PRIVATE CLI11::CLI11)
