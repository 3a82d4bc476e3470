#include "tests/ranks/thread_world.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <tuple>
#include <utility>

#include "parallel/communicator.h"

namespace moiety {
namespace {

constexpr int kTimeoutSeconds = 60;

// Messages are matched in order within a channel, as MPI does for a communicator and a tag.
constexpr int kBroadcastChannel = 0;
constexpr int kGatherChannel = 1;
constexpr int kDirectChannel = 2;  // World::Send. All senders share one queue, and a message starts with its sender.
constexpr int kFirstCommunicatorChannel = 3;

constexpr int kAnyRank = -1;

// The messages between all ranks that have been sent and not yet received. Sending never blocks.
class Mailboxes {
 public:
  explicit Mailboxes(int ranks) : arrived_(ranks) {}

  void Send(int channel, int from, int to, std::string message) {
    const std::lock_guard lock(mutex_);
    queues_[{channel, from, to}].push_back(std::move(message));
    arrived_[to].notify_all();
  }

  std::string Receive(int channel, int from, int to) {
    std::unique_lock lock(mutex_);
    std::deque<std::string>& queue = queues_[{channel, from, to}];
    const bool came =
        arrived_[to].wait_for(lock, std::chrono::seconds(kTimeoutSeconds), [&] { return !queue.empty(); });
    MOIETY_CHECK(came, "rank ", to, " got no message from rank ", from, " on channel ", channel);
    std::string message = std::move(queue.front());
    queue.pop_front();
    return message;
  }

  void ExpectEmpty() const {
    for (const auto& [key, queue] : queues_) {
      const auto [channel, from, to] = key;
      EXPECT_TRUE(queue.empty()) << "rank " << to << " left a message from rank " << from << " on channel " << channel;
    }
  }

 private:
  std::mutex mutex_;
  std::vector<std::condition_variable> arrived_;  // By receiving rank.
  std::map<std::tuple<int, int, int>, std::deque<std::string>> queues_;
};

// Every collective is built from Exchange, which checks that the sender and the receiver agree on a message's size.
class ThreadCommunicator final : public Communicator {
 public:
  ThreadCommunicator(Mailboxes& mail, int channel, std::vector<int> members, int world_rank)
      : mail_(mail),
        channel_(channel),
        members_(std::move(members)),
        rank_(static_cast<int>(std::ranges::find(members_, world_rank) - members_.begin())) {}

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(members_.size()); }

  void Sum(View values) override {
    AddTerms([&](int /*peer*/) { return values; }, values);
  }

  void AllGather(std::span<const View> all) override {
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (const View& view : all) {
      for (int peer = 0; peer < size(); ++peer) {
        sends.push_back({peer, Slice(view, rank_)});
        receives.push_back({peer, Slice(view, peer)});
      }
    }
    Exchange(sends, receives);
  }

  void Exchange(std::span<const Message> sends, std::span<const Message> receives) override {
    for (const auto& [peer, data] : sends) {
      MOIETY_CHECK(data.dense());
      mail_.Send(channel_, members_[rank_], members_[peer], {data.as<char>(), data.as<char>() + data.bytes()});
    }
    for (const auto& [peer, data] : receives) {
      const std::string bytes = mail_.Receive(channel_, members_[peer], members_[rank_]);
      MOIETY_CHECK(data.dense() && std::ssize(bytes) == data.bytes(), "rank ", members_[rank_], " expected ",
                   data.bytes(), " bytes from rank ", members_[peer], ", and got ", bytes.size());
      std::ranges::copy(bytes, data.as<char>());
    }
  }

 private:
  View Slice(View all, int peer) const { return all.Shaped(size(), all.elements() / size()).Rows(peer, 1); }

  // Sends `term_for(peer)` to each peer, and writes the sum of what arrives to `out`. It adds from the last rank to the
  // first, so that code which relies on rank order without asking for ordered sums fails its tests.
  template <typename TermFor>
  void AddTerms(TermFor term_for, View out) {
    MOIETY_CHECK(out.dtype == DType::kF32 && out.dense());
    const int64_t count = out.elements();
    if (count == 0) return;
    std::vector<float> terms(size() * count);
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (int peer = 0; peer < size(); ++peer) {
      sends.push_back({peer, term_for(peer)});
      receives.push_back({peer, View::Dense(&terms[peer * count], DType::kF32, 1, count)});
    }
    Exchange(sends, receives);
    for (int64_t i = 0; i < count; ++i) {
      float sum = 0;
      for (int peer = size() - 1; peer >= 0; --peer) sum += terms[peer * count + i];
      out.as<float>()[i] = sum;
    }
  }

  Mailboxes& mail_;
  int channel_;
  std::vector<int> members_;
  int rank_;
};

class ThreadWorld final : public World {
 public:
  ThreadWorld(Mailboxes& mail, int rank, std::vector<int> host_leaders)
      : mail_(mail), rank_(rank), host_leaders_(std::move(host_leaders)) {}

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(host_leaders_.size()); }
  const std::vector<int>& host_leaders() const override { return host_leaders_; }
  double timeout_seconds() const override { return kTimeoutSeconds; }

  void Broadcast(std::string& message) override {
    if (rank_ != 0) {
      message = mail_.Receive(kBroadcastChannel, 0, rank_);
      return;
    }
    for (int to = 1; to < size(); ++to) mail_.Send(kBroadcastChannel, 0, to, message);
  }

  void Send(int to, const std::string& message) override {
    MOIETY_CHECK(to != rank_ && to >= 0 && to < size(), "rank ", rank_, " cannot send to rank ", to);
    mail_.Send(kDirectChannel, kAnyRank, to, static_cast<char>(rank_) + message);
  }

  RankMessage Receive() override {
    const std::string message = mail_.Receive(kDirectChannel, kAnyRank, rank_);
    return {static_cast<unsigned char>(message.front()), message.substr(1)};
  }

  std::unique_ptr<Communicator> ConnectCpus(const std::vector<int>& members) override {
    return std::make_unique<ThreadCommunicator>(mail_, next_channel_++, members, rank_);
  }

 private:
  std::vector<std::string> GatherOnRankZero(const std::string& message, bool /*has_deadline*/) override {
    mail_.Send(kGatherChannel, rank_, 0, message);
    std::vector<std::string> messages(rank_ == 0 ? size() : 0);
    for (int from = 0; from < std::ssize(messages); ++from) messages[from] = mail_.Receive(kGatherChannel, from, 0);
    return messages;
  }

  void EndOtherRanks() override {}  // They are threads, and end with this process.

  Mailboxes& mail_;
  int rank_;
  std::vector<int> host_leaders_;
  int next_channel_ = kFirstCommunicatorChannel;
};

}  // namespace

void RunOnThreads(const std::vector<int>& host_leaders, const RankMain& main) {
  const int ranks = static_cast<int>(host_leaders.size());
  Mailboxes mail(ranks);
  std::vector<std::thread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      SCOPED_TRACE(absl::StrCat("rank ", rank, " of ", ranks));
      ThreadWorld world(mail, rank, host_leaders);
      main(world);
    });
  }
  for (std::thread& thread : threads) thread.join();
  mail.ExpectEmpty();
}

void RunOnThreads(int ranks, const RankMain& main) { RunOnThreads(std::vector(ranks, 0), main); }

}  // namespace moiety
