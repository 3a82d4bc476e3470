// Rank commands: typed calls that rank 0 makes on every rank, itself included.
//
// To add one, declare a constant of one of the two types below, give it a handler on every rank (CommandTable::Add),
// and call it through the Executor. Requests and replies are any types that core/wire.h encodes.
#pragma once

#include <type_traits>
#include <vector>

#include "core/status.h"

namespace moiety {

// Runs on each rank's main thread, between the same two steps everywhere. The handler may queue device work and use
// collectives. Generation waits for it, so it should be brief.
template <typename Request, typename Reply = void>
struct StepCommand {
  const char* name;
};

// Runs on a thread of its own on each rank while steps go on, and may take any time. The handler must not queue device
// work or use collectives. Background commands are not ordered against steps or against each other.
template <typename Request, typename Reply = void>
struct BackgroundCommand {
  const char* name;
};

// The request of a command that takes no arguments.
struct NoRequest {};

// What a command returns on rank 0: each rank's reply in rank order, or the error of the first rank that failed.
// A command without a reply returns just a Status.
template <typename Reply>
using CommandResult = std::conditional_t<std::is_void_v<Reply>, Status, StatusOr<std::vector<Reply>>>;

}  // namespace moiety
