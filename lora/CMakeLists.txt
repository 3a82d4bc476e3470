pkg_check_modules(RE2 REQUIRED IMPORTED_TARGET re2)
moiety_library(lora SOURCES *.cc PUBLIC moiety_eplb moiety_parallel PRIVATE PkgConfig::RE2)
