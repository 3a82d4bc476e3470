// Tells whether two paths name the same file, so that a command does not overwrite its own input.
#pragma once

#include <sys/stat.h>

#include <string>

namespace moiety {

// Whether both paths lead to one ordinary file, through links too.
inline bool SameFile(const std::string& a, const std::string& b) {
  struct stat first = {};
  struct stat second = {};
  return stat(a.c_str(), &first) == 0 && stat(b.c_str(), &second) == 0 && S_ISREG(first.st_mode) &&
         first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

}  // namespace moiety
