// Carries background commands (runtime/engine/command.h) from rank 0 to every rank, and their replies back.
//
// They travel as point-to-point messages between threads of their own, so no step waits for them and they wait for no
// step. Each command gets a new thread on each rank.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <future>
#include <list>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "parallel/world.h"
#include "runtime/engine/command_table.h"

namespace moiety {

// The threads on which one rank runs background commands. Any thread may call Start.
class CommandThreads {
 public:
  // If the host has no thread to spare, `work` runs before this returns.
  void Start(std::function<void()> work);
  void WaitForAll();

 private:
  std::mutex mutex_;
  std::list<std::future<void>> running_;
};

// Rank 0's side. Destroying it waits for the commands under way, then makes ServeBackgroundCommands return on the other
// ranks.
class BackgroundDispatcher {
 public:
  using Completion = std::function<void(const StatusOr<std::vector<std::string>>&)>;

  BackgroundDispatcher(World& world, const CommandTable& commands);
  BackgroundDispatcher(const BackgroundDispatcher&) = delete;
  BackgroundDispatcher& operator=(const BackgroundDispatcher&) = delete;
  ~BackgroundDispatcher();

  // Any thread. `done` is called on another thread, once every rank has replied.
  void Start(const char* name, std::string request, Completion done);

 private:
  struct OpenCommand {
    std::vector<EncodedReply> replies;
    int ranks_to_reply = 0;
    Completion done;
  };

  void SendToOtherRanks(const std::string& message);
  void ReceiveReplies();
  void Record(uint64_t number, int rank, EncodedReply reply);

  World& world_;
  const CommandTable& commands_;

  std::mutex mutex_;  // Guards this block.
  std::condition_variable changed_;
  std::map<uint64_t, OpenCommand> open_;
  uint64_t last_number_ = 0;
  int64_t messages_due_ = 0;  // Replies that other ranks have yet to send.
  bool stopping_ = false;

  CommandThreads threads_;
  std::thread receiver_;
};

// The side of the other ranks. Runs commands until rank 0's dispatcher is destroyed.
void ServeBackgroundCommands(World& world, const CommandTable& commands);

}  // namespace moiety
