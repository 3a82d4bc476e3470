#include "launch/run.h"

int main(int argc, char** argv) { return moiety::Run({argv + 1, argv + argc}); }
