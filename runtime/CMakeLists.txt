pkg_check_modules(MICROHTTPD REQUIRED IMPORTED_TARGET libmicrohttpd)
pkg_check_modules(PROMETHEUS REQUIRED IMPORTED_TARGET prometheus-cpp-core)
pkg_check_modules(RE2 REQUIRED IMPORTED_TARGET re2)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)

moiety_library(model SOURCES weights/*.cc layers/*.cc models/*.cc PUBLIC moiety_eplb moiety_parallel
  PRIVATE PkgConfig::RE2)
moiety_library(engine SOURCES engine/*.cc PUBLIC moiety_core PRIVATE moiety_proto PkgConfig::XXHASH)
moiety_library(worker SOURCES worker/*.cc PUBLIC moiety_engine moiety_model)
moiety_library(adapters SOURCES adapters/*.cc PUBLIC moiety_lora moiety_worker)
moiety_library(balance SOURCES balance/*.cc PUBLIC moiety_adapters)
moiety_library(sync SOURCES sync/*.cc PUBLIC moiety_balance PRIVATE PkgConfig::XXHASH)
moiety_library(policy SOURCES policy/*.cc PUBLIC moiety_sync)
moiety_library(server SOURCES server/*.cc PUBLIC moiety_proto moiety_policy PRIVATE PkgConfig::XXHASH)
moiety_library(rank SOURCES rank/*.cc PUBLIC moiety_sync)
moiety_library(metrics SOURCES metrics/*.cc PUBLIC moiety_rank moiety_server
  PRIVATE PkgConfig::MICROHTTPD PkgConfig::PROMETHEUS)
moiety_library(batch SOURCES batch/*.cc PUBLIC moiety_adapters PRIVATE moiety_proto PkgConfig::XXHASH)
moiety_library(inspect SOURCES inspect/*.cc PUBLIC moiety_adapters)
