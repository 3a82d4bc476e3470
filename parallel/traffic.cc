#include "parallel/traffic.h"

namespace moiety {
namespace {

class CountingCommunicator final : public Communicator {
 public:
  CountingCommunicator(std::unique_ptr<Communicator> inner, int ranks_per_host, Traffic& traffic)
      : inner_(std::move(inner)), ranks_per_host_(ranks_per_host), traffic_(traffic) {}

  int rank() const override { return inner_->rank(); }
  int size() const override { return inner_->size(); }

  void Sum(View values) override {
    NoteSlices(2 * values.bytes());
    inner_->Sum(values);
  }
  void AllGather(std::span<const View> all) override {
    int64_t bytes = 0;
    for (const View& view : all) bytes += view.bytes();
    NoteSlices(bytes);
    inner_->AllGather(all);
  }
  void Exchange(std::span<const Message> sends, std::span<const Message> receives) override {
    NoteMessages(sends);
    inner_->Exchange(sends, receives);
  }
  void StartExchange(std::span<const Message> sends, std::span<const Message> receives) override {
    NoteMessages(sends);
    inner_->StartExchange(sends, receives);
  }
  void FinishExchange() override { inner_->FinishExchange(); }

 private:
  // Every member gets an equal slice of `bytes`.
  void NoteSlices(int64_t bytes) { Note(bytes * (size() - 1) / size(), bytes * (size() - ranks_per_host_) / size()); }

  void NoteMessages(std::span<const Message> sends) {
    int64_t bytes = 0;
    int64_t between_hosts = 0;
    for (const auto& [peer, data] : sends) {
      bytes += peer != rank() ? data.bytes() : 0;
      between_hosts += peer / ranks_per_host_ != rank() / ranks_per_host_ ? data.bytes() : 0;
    }
    Note(bytes, between_hosts);
  }

  void Note(int64_t bytes, int64_t between_hosts) {
    traffic_.collectives += bytes > 0 ? 1 : 0;
    traffic_.sent_bytes += bytes;
    traffic_.sent_bytes_between_hosts += between_hosts;
  }

  std::unique_ptr<Communicator> inner_;
  int ranks_per_host_;
  Traffic& traffic_;
};

}  // namespace

std::unique_ptr<Communicator> CountTraffic(std::unique_ptr<Communicator> inner, int ranks_per_host, Traffic& traffic) {
  return std::make_unique<CountingCommunicator>(std::move(inner), ranks_per_host, traffic);
}

}  // namespace moiety
