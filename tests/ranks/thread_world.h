// A job whose ranks are threads of the test process, so that code for several ranks can be tested without a launcher.
#pragma once

#include <functional>
#include <vector>

#include "parallel/world.h"

namespace moiety {

using RankMain = std::function<void(World& world)>;

// Runs `main` on one thread for each entry of `host_leaders` (see World::host_leaders), and returns when all are done.
// The test fails if a message was sent and never received. A rank that waits a minute for a message ends the process
// and names the sender, so `main` should use EXPECT and not ASSERT: a rank that returns early leaves the others
// waiting.
void RunOnThreads(const std::vector<int>& host_leaders, const RankMain& main);

// The same for `ranks` ranks on one host.
void RunOnThreads(int ranks, const RankMain& main);

}  // namespace moiety
