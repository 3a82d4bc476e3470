#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <set>

#include "core/wire.h"
#include "kernels/backend.h"
#include "runtime/adapters/registry.h"
#include "runtime/adapters/slot_pool.h"
#include "tests/lora/toy_model.h"

namespace moiety {
namespace {

constexpr int kShared = 2;
constexpr int kExpertSlots = 5;

// Rank 1 of 2 under expert parallelism and mix placement.
class Rank {
 public:
  Rank(Device& device, const std::vector<int32_t>& slots)
      : placement_{toy::kExperts + kShared, 2 * kExpertSlots, 2, {slots}} {
    const SlotPlan plan =
        *PlanSlots({.max_loras = 3, .serving = true}, {}, model_, sharding_, [](int64_t, bool) { return true; });
    pool_ = *SlotPool::Create(plan, targets_, placement_, sharding_, device, 2);
  }

  const ModelTargets& model() const { return model_; }
  SlotPool& pool() { return *pool_; }

  void Move(const std::vector<int32_t>& slots) {
    placement_.layers[0] = slots;
    ASSERT_TRUE(pool_->RefreshExperts(0).ok());
  }
  void Finish(int slot) {
    pool_->Wait();
    ASSERT_FALSE(pool_->Poll(slot).value());
  }

  // Everything that kernels would read for the slot's experts.
  std::vector<float> Contents(int slot) const {
    std::vector<float> values;
    const auto append = [&values](const void* data, int64_t count) {
      if (data != nullptr)
        values.insert(values.end(), static_cast<const float*>(data), static_cast<const float*>(data) + count);
    };
    for (const LoraTarget& target : targets_) {
      const size_t count = target.moe_layer >= 0 ? kExpertSlots * target.parts.size() : 0;
      for (const LoraFactors& record : std::span(target.binding.table + slot * count, count)) {
        values.push_back(record.scale);
        append(record.a, record.a_rows * target.parts[0].in);
        append(record.b, int64_t{record.b_rows} * record.rank);
        append(record.bias, record.b_rows);
      }
    }
    return values;
  }

 private:
  Sharding sharding_ = {{1, 2, 1, true}, true, DType::kF32, kExpertSlots};
  std::deque<LoraTarget> targets_ = toy::Targets(sharding_.topology, kShared);
  ModelTargets model_ = {targets_, false};
  Placement placement_;
  std::unique_ptr<SlotPool> pool_;
};

TEST(SlotPool, MovesDuringLoadsAndSleepEndLikeAFreshLoad) {
  const auto backend = MakeCpuBackend({});
  std::mt19937 random(3);
  std::vector<int32_t> slots = {0, 1, 2, 3, 4, 5, 6, 7, 6, 0};
  Rank live(backend->device(), slots);
  const std::string sparse = std::string(toy::kExpertsPath) + ".3.up_proj";
  const std::vector<std::shared_ptr<Adapter>> adapters = {
      toy::Tensors(1).Fused(3, 3).SharedMlp(kShared, 3, false).Match(live.model(), 3),
      toy::Tensors(2).SharedOuter(9).Match(live.model(), 9),
      toy::Tensors(3)
          .Dense(sparse, toy::kWidth, toy::kHidden, 2, true)
          .Match(live.model(), 2, R"(, "lora_bias": true)"),
      toy::Tensors(4).Dense("lm_head", toy::kVocabulary, toy::kHidden, 1).Match(live.model(), 1)};
  std::vector<std::shared_ptr<Adapter>> resident(3);
  for (int round = 0; round < 60; ++round) {
    const int slot = static_cast<int>(random() % 3);
    resident[slot] = adapters[random() % adapters.size()];
    live.pool().Load(slot, resident[slot]);
    for (int move = 0; move < 4; ++move) {
      if (move == 2) live.Finish(slot);
      std::swap(slots[random() % slots.size()], slots[random() % slots.size()]);
      live.Move(slots);
    }
    if (round % 10 == 9) {
      ASSERT_TRUE(backend->device().Sleep(MemoryTag::kWeights, false).ok());
      ASSERT_TRUE(backend->device().Wake(MemoryTag::kWeights).ok());
      ASSERT_TRUE(live.pool().Refill().ok());
    }
    Rank fresh(backend->device(), slots);
    for (int i = 0; i < 3; ++i) {
      if (resident[i]) fresh.pool().Load(i, resident[i]);
      fresh.Finish(i);
      ASSERT_EQ(live.Contents(i), fresh.Contents(i)) << "round " << round << ", slot " << i;
    }
  }
}

// Two ranks whose loads take a random number of polls.
class Ranks : public Executor {
 public:
  static constexpr int kSlots = 3;

  void Launch(const StepPlan&) override {}
  StepResult Collect() override { return {}; }
  StatusOr<std::vector<std::string>> Call(const std::string& command, const std::string& argument) override {
    if (command == kAdapterSleepCommand) polls_left = {};
    if (command != kAdapterSlotsCommand) {
      asleep = command == kAdapterSleepCommand;
      return std::vector<std::string>(2);
    }
    const auto orders = wire::Decode<SlotOrders>(argument);
    for (const SlotLoad& load : orders.loads) {
      EXPECT_TRUE(cached.contains(load.id) && !asleep && claims[load.slot] == 0 && !Loading(load.slot));
      contents[load.slot] = load.id;
      for (auto& left : polls_left) left[load.slot] = static_cast<int>(random() % 4);
    }
    for (const uint64_t id : orders.drops) EXPECT_EQ(cached.erase(id), 1);
    std::vector<std::string> replies;
    for (auto& rank : polls_left) {
      std::vector<SlotReport> reports;
      for (int& left : rank) reports.push_back({(left = std::max(left - 1, 0)) > 0, error});
      replies.push_back(wire::Encode(reports));
    }
    return replies;
  }
  bool Loading(int64_t slot) const { return polls_left[0][slot] + polls_left[1][slot] > 0; }

  std::mt19937 random;
  std::set<uint64_t> cached;
  std::array<uint64_t, kSlots> contents = {};
  std::array<int, kSlots> claims = {};
  std::array<std::array<int, kSlots>, 2> polls_left = {};
  bool asleep = false;
  std::string error;
};

class Registry : public ::testing::Test {
 protected:
  struct Request {
    uint64_t id = 0;
    int slot = -1;
  };

  void Push(const std::string& name, bool commit = true) {
    const uint64_t id = registry_.NewId();
    ranks_.cached.insert(id);
    registry_.Adopt(id);
    EXPECT_TRUE(!commit || registry_.Commit(name, id, static_cast<int64_t>(id)).ok());
    registry_.Release(id);
  }

  // What the engine does for a step.
  void Step(bool asleep = false) {
    registry_.Update(ranks_, asleep);
    for (Request& request : requests_) {
      if (asleep) break;
      if (request.slot < 0) {
        request.slot = registry_.ClaimSlot(request.id)->slot;
        if (request.slot >= 0) ++ranks_.claims[request.slot];
      }
      ASSERT_TRUE(request.slot < 0 || (ranks_.contents[request.slot] == request.id && !ranks_.Loading(request.slot)));
    }
  }

  void End(size_t index) {
    const Request request = requests_[index];
    requests_.erase(requests_.begin() + static_cast<int64_t>(index));
    if (request.slot >= 0) {
      --ranks_.claims[request.slot];
      registry_.ReleaseSlot(request.id);
    }
    registry_.Release(request.id);
  }

  Ranks ranks_;
  AdapterRegistry registry_{Ranks::kSlots, 0, [](uint64_t) { return LoraStages::kAll; }};
  std::vector<Request> requests_;
};

TEST_F(Registry, NoSlotInUseIsRewrittenEveryRequestIsServedAndNothingLeaks) {
  std::mt19937 random(7);
  const auto name = [&random] { return std::to_string(random() % 6); };
  for (int round = 0; round < 20000 && !HasFailure(); ++round) {
    const auto action = random() % 20;
    if (action < 2) Push(name(), random() % 4 != 0);
    if (action == 2) registry_.Unload(name()).IgnoreError();
    if (action == 3) registry_.Copy(name(), name()).IgnoreError();
    if (action == 4) registry_.Pin(name(), random() % 2 == 0).IgnoreError();
    if (action >= 5 && action < 9) {
      if (const auto version = registry_.Acquire(name()); version.ok()) requests_.push_back({version->id});
    }
    if (action >= 9 && action < 13 && !requests_.empty()) End(random() % requests_.size());
    if (action >= 13) Step();
    if (round % 97 == 0) {
      registry_.BeforeSleep(ranks_, 2);
      Push(name());
      Step(/*asleep=*/true);
      Step();
    }
  }
  for (int steps = 0; !requests_.empty(); ++steps) {
    ASSERT_LT(steps, 2000);
    Step();
    for (size_t i = requests_.size(); i-- > 0;) {
      if (requests_[i].slot >= 0) End(i);
    }
  }
  for (const AdapterListing& listing : registry_.List()) EXPECT_TRUE(registry_.Unload(listing.name).ok());
  while (registry_.Update(ranks_, false)) {
  }
  EXPECT_THAT(ranks_.cached, ::testing::IsEmpty());
}

TEST_F(Registry, AFailedLoadFailsItsRequestAndIsTriedAgain) {
  ranks_.error = "no memory";
  Push("a");
  const uint64_t id = registry_.Acquire("a")->id;
  while (registry_.Update(ranks_, false)) {
  }
  EXPECT_THAT(std::string(registry_.ClaimSlot(id).status().message()), ::testing::HasSubstr("no memory"));
  ranks_.error.clear();
  requests_.push_back({id});
  for (int step = 0; step < 6; ++step) Step();
  EXPECT_GE(requests_[0].slot, 0);
}

}  // namespace
}  // namespace moiety
