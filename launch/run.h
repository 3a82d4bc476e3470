// The body of `main`, on every rank: parses the command line, starts MPI if the command needs it, and runs the command.
#pragma once

#include <string>
#include <vector>

namespace moiety {

// Takes the arguments after the program's name, and returns the exit status.
int Run(const std::vector<std::string>& arguments);

}  // namespace moiety
