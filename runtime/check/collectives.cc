#include "runtime/check/collectives.h"

#include "core/text.h"
#include "runtime/check/known_data.h"

namespace moiety {
namespace {

constexpr int64_t kSmallBytes = 16 << 10;
constexpr int64_t kLargeGpuBytes = 32 << 20;
constexpr int64_t kLargeCpuBytes = 4 << 20;

class CollectiveTrials {
 public:
  CollectiveTrials(const CheckContext& context, Communicator& group, const std::string& name, void* memory)
      : context_(context), group_(group), name_(name), memory_(memory) {}

  void AllReduce(int64_t bytes) const {
    const DType dtype = context_.backend.activation_dtype();
    const View values = View::Dense(memory_, dtype, 1, bytes / SizeOf(dtype));
    const auto prepare = [&](uint64_t seed) {
      return KnownData::Terms(dtype, KeyOf(seed, group_.rank()), 1).Write(values, context_.device());
    };
    const auto verify = [&](uint64_t seed) {
      return KnownData::Terms(dtype, KeyOf(seed, 0), group_.size()).Expect(values, context_.device(), "the sum");
    };
    RunTrial(context_, {Title("All-reduce", bytes), PathFor(bytes), 2 * SentBytes(bytes), prepare,
                        [&] { group_.Sum(values); }, verify});
  }

  void AllGather(int64_t bytes) const {
    const View all = View::Dense(memory_, DType::kI32, group_.size(), bytes / group_.size() / SizeOf(DType::kI32));
    const auto prepare = [&](uint64_t seed) {
      return KnownData::Bytes(KeyOf(seed, group_.rank())).Write(all.Rows(group_.rank(), 1), context_.device());
    };
    const auto verify = [&](uint64_t seed) {
      Status outcome;
      for (int peer = 0; peer < group_.size(); ++peer) {
        const std::string source = absl::StrCat("rank ", FirstRank() + peer);
        outcome.Update(KnownData::Bytes(KeyOf(seed, peer)).Expect(all.Rows(peer, 1), context_.device(), source));
      }
      return outcome;
    };
    RunTrial(context_, {Title("All-gather", bytes), PathFor(all.Rows(0, 1).bytes()), SentBytes(bytes), prepare,
                        [&] {
                          group_.AllGather({&all, 1});
                        },
                        verify});
  }

 private:
  // A group is a run of consecutive ranks.
  int FirstRank() const { return context_.world.rank() - group_.rank(); }
  uint64_t KeyOf(uint64_t seed, int member) const { return seed + FirstRank() + member; }
  // Of a small collective only the time matters.
  int64_t SentBytes(int64_t bytes) const {
    return bytes == kSmallBytes ? 0 : bytes / group_.size() * (group_.size() - 1);
  }
  std::string Title(const char* operation, int64_t bytes) const {
    return absl::StrCat(operation, " of ", BytesText(bytes), ", ", name_);
  }
  std::string PathFor(int64_t bytes) const { return group_.UsesPeerMemory(bytes) ? "peer memory" : context_.library(); }

  const CheckContext& context_;
  Communicator& group_;
  const std::string& name_;
  void* memory_;
};

}  // namespace

Status CheckCollectives(const CheckContext& context, Communicator& group, const std::string& name) {
  const int64_t large = context.device().is_gpu() ? kLargeGpuBytes : kLargeCpuBytes;
  ASSIGN_OR_RETURN(const Buffer memory, context.Allocate(large));
  const CollectiveTrials trials(context, group, name, memory.get());
  for (const int64_t bytes : {kSmallBytes, large}) trials.AllReduce(bytes);
  for (const int64_t bytes : {kSmallBytes, large}) trials.AllGather(bytes);
  return OkStatus();
}

}  // namespace moiety
