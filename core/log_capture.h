// Lets `moiety check` list the warnings that the engine's own start-up code gives.
#pragma once

#include <string>
#include <vector>

namespace moiety {

// From now on, warnings are kept as well as logged.
void CaptureWarnings();
// Returns those that were kept since the last call.
std::vector<std::string> TakeWarnings();

}  // namespace moiety
