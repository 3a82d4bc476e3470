pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)

moiety_library(model SOURCES weights/*.cc layers/*.cc models/*.cc PUBLIC moiety_eplb moiety_parallel)
moiety_library(engine SOURCES engine/*.cc PUBLIC moiety_core PRIVATE PkgConfig::XXHASH)
moiety_library(worker SOURCES worker/*.cc PUBLIC moiety_engine moiety_model)
moiety_library(adapters SOURCES adapters/*.cc PUBLIC moiety_lora moiety_worker)
moiety_library(balance SOURCES balance/*.cc PUBLIC moiety_adapters)
moiety_library(sync SOURCES sync/*.cc PUBLIC moiety_balance PRIVATE PkgConfig::XXHASH)
moiety_library(server SOURCES server/*.cc PUBLIC moiety_proto moiety_sync PRIVATE PkgConfig::XXHASH)
