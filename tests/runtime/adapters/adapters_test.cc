#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <list>
#include <set>

#include "kernels/backend.h"
#include "runtime/adapters/registry.h"
#include "runtime/adapters/slot_pool.h"
#include "runtime/engine/command_table.h"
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
    ASSERT_TRUE(pool_->Fill(slot).ok());
    ASSERT_TRUE(pool_->EndLoad(slot, /*filled=*/true).ok());
  }

  // Everything that kernels would read for the slot's experts.
  std::vector<float> Contents(int slot) const {
    std::vector<float> values;
    const auto append = [&values](const void* data, int64_t count) {
      if (data != nullptr)
        values.insert(values.end(), static_cast<const float*>(data), static_cast<const float*>(data) + count);
    };
    for (const LoraTarget& target : targets_) {
      const size_t count = target.base.routed() ? kExpertSlots * target.base.parts.size() : 0;
      for (const LoraFactors& record : std::span(target.binding.table + slot * count, count)) {
        values.push_back(record.scale);
        append(record.a, record.a_rows * target.base.parts[0].in);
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
          .Match(live.model(), 2, R"(, "lora_bias": true, "target_modules": ["3.up_proj"])"),
      toy::Tensors(4).Dense("lm_head", toy::kVocabulary, toy::kHidden, 1).Match(live.model(), 1)};
  std::vector<std::shared_ptr<Adapter>> resident(3);
  for (int round = 0; round < 60; ++round) {
    const int slot = static_cast<int>(random() % 3);
    resident[slot] = adapters[random() % adapters.size()];
    live.pool().BeginLoad(slot, resident[slot]);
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
      if (resident[i]) {
        fresh.pool().BeginLoad(i, resident[i]);
        fresh.Finish(i);
      }
      ASSERT_EQ(live.Contents(i), fresh.Contents(i)) << "round " << round << ", slot " << i;
    }
  }
}

// Stands for all ranks. Its background commands complete in any order, when the test lets them.
class Ranks : public Executor {
 public:
  static constexpr int kSlots = 3;

  Ranks() {
    commands_.Add(kBeginSlotLoads, [this](const std::vector<SlotLoad>& loads) {
      for (const SlotLoad& load : loads) {
        EXPECT_TRUE(kept.contains(load.id) && !asleep && claims[load.slot] == 0 && !loading[load.slot]);
        contents[load.slot] = load.id;
        loading[load.slot] = true;
      }
      return OkStatus();
    });
    commands_.Add(kFillSlot, [this](int32_t slot) {
      EXPECT_TRUE(loading[slot] && !asleep);
      return fill_status;
    });
    commands_.Add(kEndSlotLoad, [this](SlotLoadEnd end) {
      EXPECT_TRUE(std::exchange(loading[end.slot], false) && !asleep);
      return OkStatus();
    });
    commands_.Add(kRefillSlots, [](NoRequest) { return OkStatus(); });
    commands_.Add(kForgetAdapter, [this](uint64_t id) {
      EXPECT_EQ(kept.erase(id), 1);
      return OkStatus();
    });
  }

  void Launch(const StepPlan&) override {}
  StepResult Collect() override { return {}; }

  // Completes each open background command with a probability of 1 in `odds`.
  void Complete(int odds) {
    open_.remove_if([&](const std::function<void()>& complete) {
      if (random_() % odds != 0) return false;
      complete();
      return true;
    });
  }

  std::set<uint64_t> kept;
  std::array<uint64_t, kSlots> contents = {};
  std::array<int, kSlots> claims = {};
  std::array<bool, kSlots> loading = {};
  bool asleep = false;
  bool complete_at_once = false;
  Status fill_status;

 private:
  EncodedReplies CallEncoded(const char* name, std::string request) override {
    return CombineReplies({commands_.Run(name, request)});
  }
  void StartEncoded(const char* name, std::string request, Completion done) override {
    open_.emplace_back([=, this] { done(CallEncoded(name, request)); });
    if (complete_at_once) Complete(1);
  }

  CommandTable commands_;
  std::list<std::function<void()>> open_;
  std::mt19937 random_;
};

class Registry : public ::testing::Test {
 protected:
  struct Request {
    uint64_t id = 0;
    int slot = -1;
  };

  void Push(const std::string& name, bool commit = true) {
    const uint64_t id = registry_.NewId();
    ranks_.kept.insert(id);
    registry_.Adopt(id, {});
    EXPECT_TRUE(!commit || registry_.Commit(name, id, static_cast<int64_t>(id)).ok());
    registry_.Release(id);
  }

  // What the engine does for a step.
  void Step(bool asleep = false) {
    ranks_.asleep = asleep;
    ranks_.Complete(3);
    registry_.Update(asleep);
    for (Request& request : requests_) {
      if (asleep) break;
      if (request.slot < 0) {
        request.slot = registry_.ClaimSlot(request.id)->slot;
        if (request.slot >= 0) ++ranks_.claims[request.slot];
      }
      ASSERT_TRUE(request.slot < 0 || (ranks_.contents[request.slot] == request.id && !ranks_.loading[request.slot]));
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
  AdapterRegistry registry_{ranks_, Ranks::kSlots, {}};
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
      ranks_.Complete(1);
      ranks_.complete_at_once = true;
      registry_.PrepareSleep(SleepLevel::kDiscardWeights);
      ranks_.complete_at_once = false;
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
  ranks_.Complete(1);
  EXPECT_THAT(ranks_.kept, ::testing::IsEmpty());
}

TEST_F(Registry, AFailedLoadFailsItsRequestAndIsTriedAgain) {
  ranks_.complete_at_once = true;
  ranks_.fill_status = absl::InternalError("no memory");
  Push("a");
  const uint64_t id = registry_.Acquire("a")->id;
  Step();
  Step();
  EXPECT_THAT(std::string(registry_.ClaimSlot(id).status().message()), ::testing::HasSubstr("no memory"));
  ranks_.fill_status = OkStatus();
  requests_.push_back({id});
  for (int step = 0; step < 6; ++step) Step();
  EXPECT_GE(requests_[0].slot, 0);
}

}  // namespace
}  // namespace moiety
