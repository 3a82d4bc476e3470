// Runs the tests of this folder on several ranks. Started alone, the program runs them on threads. Started by mpirun,
// it runs them on its MPI ranks, so the same assertions hold both implementations of World to one contract.
#pragma once

#include <vector>

#include "tests/ranks/thread_world.h"

namespace moiety {

// The process's own World: the MPI job, or a job of one rank without a launcher.
World& ProcessWorld();

// The numbers of ranks to test: several, or under mpirun only the job's.
std::vector<int> JobSizes();

// `ranks` is one of JobSizes().
void RunJob(int ranks, const RankMain& main);

}  // namespace moiety
