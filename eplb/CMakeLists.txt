moiety_library(eplb SOURCES *.cc PUBLIC moiety_core)
