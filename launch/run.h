// The program, on every rank.
#pragma once

#include <string>
#include <vector>

namespace moiety {

// Takes the arguments after the program's name, and returns the exit status.
int Run(const std::vector<std::string>& arguments);

}  // namespace moiety
