#include "parallel/traffic.h"

namespace moiety {
namespace {

class CountingCommunicator final : public Communicator {
 public:
  CountingCommunicator(std::unique_ptr<Communicator> inner, Traffic& traffic)
      : inner_(std::move(inner)), traffic_(traffic) {}

  int rank() const override { return inner_->rank(); }
  int size() const override { return inner_->size(); }

  void Sum(View values) override {
    Note(2 * OthersShare({&values, 1}));
    inner_->Sum(values);
  }
  void AllGather(std::span<const View> all) override {
    Note(OthersShare(all));
    inner_->AllGather(all);
  }
  void ReduceScatter(View all, View out) override {
    Note(OthersShare({&all, 1}));
    inner_->ReduceScatter(all, out);
  }
  void AllToAll(std::span<const View> sends, std::span<const View> receives) override {
    Note(OthersShare(sends));
    inner_->AllToAll(sends, receives);
  }
  void Exchange(std::span<const Message> sends, std::span<const Message> receives) override {
    int64_t bytes = 0;
    for (const Message& message : sends) bytes += message.peer == rank() ? 0 : message.data.bytes();
    Note(bytes);
    inner_->Exchange(sends, receives);
  }

 private:
  int64_t OthersShare(std::span<const View> views) const {
    int64_t bytes = 0;
    for (const View& view : views) bytes += view.bytes();
    return bytes * (size() - 1) / size();
  }

  void Note(int64_t bytes) {
    traffic_.collectives += bytes > 0 ? 1 : 0;
    traffic_.sent_bytes += bytes;
  }

  std::unique_ptr<Communicator> inner_;
  Traffic& traffic_;
};

}  // namespace

std::unique_ptr<Communicator> CountTraffic(std::unique_ptr<Communicator> inner, Traffic& traffic) {
  return std::make_unique<CountingCommunicator>(std::move(inner), traffic);
}

}  // namespace moiety
