moiety_library(bench SOURCES *.cc PUBLIC moiety_balance)
