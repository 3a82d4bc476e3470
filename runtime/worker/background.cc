#include "runtime/worker/background.h"

#include <atomic>
#include <memory>
#include <utility>

#include "core/parallel_for.h"
#include "core/wire.h"
#include "runtime/engine/executor.h"

namespace moiety {
namespace {

// A large message is sent only once its receiver has noticed it, so several are sent at a time.
constexpr int kSendingThreads = 16;
// Commands are numbered from 1.
constexpr uint64_t kStopNumber = 0;

struct BackgroundOrder {
  uint64_t number = 0;
  std::string name;
  std::string request;
};

struct BackgroundReply {
  uint64_t number = 0;
  EncodedReply reply;
};

// A push can ask for more memory than the host has, and that must fail the push and not the job.
EncodedReply RunOrder(const CommandTable& commands, const BackgroundOrder& order) {
  EncodedReply reply;
  const Status ran = CatchExhaustion([&] {
    reply = commands.Run(order.name, order.request);
    return OkStatus();
  });
  return ran.ok() ? std::move(reply) : EncodedReply{ran.code(), std::string(ran.message())};
}

}  // namespace

void CommandThreads::Start(std::function<void()> work) {
  // The thread takes `work` out of here, so that its captures are freed when it ends and not with the future.
  const auto shared = std::make_shared<std::function<void()>>(std::move(work));
  const auto run = [shared] { std::exchange(*shared, nullptr)(); };
  const Status started = CatchExhaustion([&] {
    std::list<std::future<void>> added(1);
    added.front() = std::async(std::launch::async, run);
    const std::lock_guard lock(mutex_);
    running_.remove_if(IsReady<void>);
    running_.splice(running_.end(), added);
    return OkStatus();
  });
  if (!started.ok()) run();
}

void CommandThreads::WaitForAll() {
  const std::lock_guard lock(mutex_);
  for (const std::future<void>& thread : running_) thread.wait();
}

BackgroundDispatcher::BackgroundDispatcher(World& world, const CommandTable& commands)
    : world_(world), commands_(commands), receiver_([this] { ReceiveReplies(); }) {}

BackgroundDispatcher::~BackgroundDispatcher() {
  threads_.WaitForAll();
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  receiver_.join();
  SendToOtherRanks(wire::Encode(BackgroundOrder{.number = kStopNumber}));
}

void BackgroundDispatcher::Start(const char* name, std::string request, Completion done) {
  BackgroundOrder order{.name = name, .request = std::move(request)};
  {
    const std::lock_guard lock(mutex_);
    order.number = ++last_number_;
    open_[order.number] = {std::vector<EncodedReply>(world_.size()), world_.size(), std::move(done)};
    messages_due_ += world_.size() - 1;
  }
  threads_.Start([this, order = std::move(order)] {
    if (world_.size() > 1) {
      changed_.notify_one();
      SendToOtherRanks(wire::Encode(order));
    }
    Record(order.number, 0, RunOrder(commands_, order));
  });
}

void BackgroundDispatcher::SendToOtherRanks(const std::string& message) {
  std::vector<uint8_t> sent(world_.size() - 1);
  const auto send = [&](int /*thread*/, int64_t index) {
    if (std::exchange(sent[index], 1) == 0) world_.Send(static_cast<int>(index) + 1, message);
    return OkStatus();
  };
  if (ParallelFor(std::ssize(sent), {kSendingThreads}, send).ok()) return;
  // The host is out of threads, but every rank must still get the message.
  for (int64_t index = 0; index < std::ssize(sent); ++index) send(0, index).IgnoreError();
}

void BackgroundDispatcher::ReceiveReplies() {
  while (true) {
    {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [this] { return messages_due_ > 0 || stopping_; });
      if (messages_due_ == 0) return;
      --messages_due_;
    }
    const RankMessage message = world_.Receive();
    auto [number, reply] = wire::Decode<BackgroundReply>(message.bytes);
    Record(number, message.from, std::move(reply));
  }
}

void BackgroundDispatcher::Record(uint64_t number, int rank, EncodedReply reply) {
  std::unique_lock lock(mutex_);
  OpenCommand& open = open_.at(number);
  open.replies[rank] = std::move(reply);
  if (--open.ranks_to_reply > 0) return;
  OpenCommand complete = std::move(open);
  open_.erase(number);
  lock.unlock();
  complete.done(CombineReplies(std::move(complete.replies)));
}

void ServeBackgroundCommands(World& world, const CommandTable& commands) {
  // A command may build on any that has replied. Rank 0 orders them, but only through MPI; this counter gives their
  // threads the same order in C++'s memory model, which is what ThreadSanitizer checks.
  std::atomic<uint64_t> replies = 0;
  CommandThreads threads;
  while (true) {
    auto order = wire::Decode<BackgroundOrder>(world.Receive().bytes);
    if (order.number == kStopNumber) break;
    threads.Start([&world, &commands, &replies, order = std::move(order)] {
      static_cast<void>(replies.load(std::memory_order_acquire));
      const std::string reply = wire::Encode(BackgroundReply{order.number, RunOrder(commands, order)});
      replies.fetch_add(1, std::memory_order_release);
      world.Send(0, reply);
    });
  }
  threads.WaitForAll();
}

}  // namespace moiety
