#include "runtime/balance/balancer.h"

#include <absl/strings/str_format.h>

#include <atomic>
#include <chrono>
#include <future>
#include <limits>
#include <optional>
#include <thread>

#include "core/log.h"
#include "eplb/planner.h"
#include "runtime/balance/expert_memory.h"
#include "runtime/balance/flags.h"
#include "runtime/balance/groups.h"
#include "runtime/balance/load_reader.h"
#include "runtime/balance/plan_runner.h"

namespace moiety {
namespace {

using Clock = std::chrono::steady_clock;

// Plans stop at 1% of imbalance. Removing that last per cent takes more moves than all the rest, and the next batch
// would undo it.
constexpr PlanSettings kScheduled = {.target = 1.01, .least_gain = 0.01};
// A plan that a user asks for trusts the loads even if they come from few tokens.
constexpr PlanSettings kOnDemand = {.target = 1.01, .least_gain = 0.01, .sure_gain = 0.01};

// An idle engine has no steps to pace a move. It sends the next part after this long instead, so that --eplb-move-bytes
// still limits what the move takes from a trainer on the same GPUs.
constexpr auto kIdleMoveInterval = std::chrono::milliseconds(1);

struct Plan {
  Placement placement;
  RebalanceResult figures;
};

Plan MakePlan(const Loads& loads, const Placement& current, const PlanSettings& settings) {
  Plan plan{ImprovePlacement(loads, current, settings)};
  plan.figures = {CountMoves(current, plan.placement), Imbalance(loads, current), Imbalance(loads, plan.placement)};
  return plan;
}

// A waiting call of Rebalance. It is answered when the first plan that started after it has been carried out.
struct Caller {
  std::shared_ptr<std::optional<StatusOr<RebalanceResult>>> answer;
  int64_t moved_before = 0;
  int64_t steps_before = 0;  // Its plan must know the loads of these steps.
  bool planned = false;
  Clock::time_point since = Clock::now();
};

// Lasts from the first freeze that holds up a layer's move until that layer switches.
struct Stall {
  Clock::time_point since = Clock::now();
  bool logged = false;
};

int64_t FlagOr(int64_t flag, int64_t otherwise) { return flag > 0 ? flag : otherwise; }

Status NotEnabled() {
  return absl::FailedPreconditionError("expert loads are not counted; start the engine with --enable-eplb");
}

// One cycle reads the loads, plans on another thread, and moves the experts. Only the step thread touches the state.
class LeadBalancer final : public Balancer {
 public:
  LeadBalancer(Worker& worker, Engine& engine, const PlanSettings& grouping)
      : worker_(worker),
        engine_(engine),
        context_(engine.context()),
        live_(worker.parameters().placement()),
        grouping_(grouping),
        enabled_(worker.options().enable_eplb),
        interval_(FlagOr(worker.options().eplb_step_interval, kDefaultEplbStepInterval)),
        step_bytes_(MoveBytesPerStep(worker.options(), worker.parameters())),
        reader_(context_.executor(), live_, FlagOr(worker.options().eplb_window_size, kDefaultEplbWindowSize)),
        next_plan_(interval_) {
    if (!enabled_) return;
    engine.AddHook([this](StepContext&) {
      // After an error, some ranks may have switched a layer and others not, so the job cannot go on.
      if (const Status status = Tick(); !status.ok()) {
        worker_.world().Abort(absl::StrCat("expert balancing failed: ", status.message()));
      }
      return false;
    });
    engine.AddSleepHook([this](SleepLevel) {
      if (runner_) runner_->RestartLayer();  // Move buffers in peer memory outlast no sleep.
    });
  }

  void Freeze() override {
    ++freezes_;
    if (runner_) runner_->RestartLayer();
  }

  void Thaw() override { MOIETY_CHECK(--freezes_ >= 0); }

  Status Finish() override {
    if (!enabled_ || context_.weights().asleep()) return OkStatus();
    RETURN_IF_ERROR(reader_.CatchUp(context_.steps()));
    if (!InCycle() && reader_.steps_read() >= next_plan_) StartPlan(kScheduled);
    if (plan_.valid()) TakePlan();
    if (runner_ && freezes_ > 0) return absl::FailedPreconditionError("an open push of base weights holds up the move");
    while (runner_) RETURN_IF_ERROR(Move(/*wait=*/true));
    return OkStatus();
  }

  int64_t experts_moved() const override { return experts_moved_; }

  StatusOr<RebalanceResult> Rebalance() override {
    if (!enabled_) return NotEnabled();
    const auto answer = std::make_shared<std::optional<StatusOr<RebalanceResult>>>();
    engine_.Post([this, answer](StepContext&) { callers_.push_back({answer, experts_moved_, context_.steps()}); });
    RETURN_IF_ERROR(engine_.Await([&answer](StepContext&) { return answer->has_value(); }));
    return answer->value_or(RebalanceResult{});
  }

  StatusOr<LoadsSnapshot> CurrentLoads() override {
    if (!enabled_) return NotEnabled();
    LoadsSnapshot snapshot;
    RETURN_IF_ERROR(engine_.Call([&](StepContext&) {
      RETURN_IF_ERROR(reader_.CatchUp(context_.steps()));
      snapshot = {reader_.window().Sum(), reader_.window().steps()};
      snapshot.imbalance = Imbalance(snapshot.loads, live_);
      return OkStatus();
    }));
    return snapshot;
  }

  StatusOr<Placement> CurrentMap() override {
    if (worker_.limits().moe_layers == 0) return absl::FailedPreconditionError("this model has no experts");
    if (!worker_.options().enable_expert_parallel) {
      return absl::FailedPreconditionError("without --enable-expert-parallel every rank holds a slice of every expert");
    }
    Placement placement;
    RETURN_IF_ERROR(engine_.Call([&](StepContext&) {
      placement = live_;
      return OkStatus();
    }));
    return placement;
  }

 private:
  bool InCycle() const { return plan_.valid() || runner_.has_value(); }

  Status Tick() {
    const int64_t steps = context_.steps();
    const bool stepped = steps != std::exchange(steps_at_last_tick_, steps);
    if (context_.weights().asleep()) {
      AnswerIf([](const Caller&) { return true; },
               absl::FailedPreconditionError("the weights are asleep; call wake_up before rebalance"));
      return OkStatus();
    }
    const int64_t wanted = callers_.empty() ? next_plan_ : std::min(next_plan_, callers_.front().steps_before);
    RETURN_IF_ERROR(reader_.Update(steps, InCycle() ? std::numeric_limits<int64_t>::max() : wanted));
    if (!InCycle() && reader_.steps_read() >= wanted) {
      for (Caller& caller : callers_) caller.planned = reader_.steps_read() >= caller.steps_before;
      StartPlan(!callers_.empty() && callers_.front().planned ? kOnDemand : kScheduled);
    }
    if (IsReady(plan_)) TakePlan();
    if (!runner_) return OkStatus();
    if (freezes_ > 0) {
      ReportStall();
      return OkStatus();
    }
    // A scheduler that drafts also passes turns without a step, while it waits for the last one's tokens.
    const bool idle = !stepped && (context_.drained() || !context_.stepping());
    if (!stepped && !idle) return OkStatus();
    if (stepped || Clock::now() >= next_idle_move_) {
      // An idle engine waits for each part of a move. Otherwise the parts would pile up in the device's queue, ahead of
      // the next request.
      RETURN_IF_ERROR(Move(/*wait=*/idle));
      next_idle_move_ = Clock::now() + kIdleMoveInterval;
    }
    if (runner_) engine_.WakeAt(next_idle_move_);
    return OkStatus();
  }

  void StartPlan(PlanSettings settings) {
    settings.nodes = grouping_.nodes;
    settings.groups = grouping_.groups;
    settings.shared_experts = grouping_.shared_experts;
    next_plan_ = reader_.steps_read() + interval_;
    std::promise<Plan> plan;
    plan_ = plan.get_future();
    planner_ = std::jthread([&engine = engine_, plan = std::move(plan), loads = reader_.window().Sum(), current = live_,
                             settings]() mutable {
      plan.set_value(MakePlan(loads, current, settings));
      engine.Wake();
    });
  }

  void TakePlan() {
    Plan plan = plan_.get();
    figures_ = plan.figures;
    if (figures_.experts_moved == 0) return EndCycle();
    runner_.emplace(worker_, context_.executor(), std::move(plan.placement), step_bytes_);
    LogInfo(absl::StrFormat("Moving %d experts: imbalance %.3f to %.3f over the last %d steps", figures_.experts_moved,
                            figures_.imbalance_before, figures_.imbalance_after, reader_.window().steps()));
  }

  Status Move(bool wait) {
    MOIETY_CHECK(runner_.has_value());
    ASSIGN_OR_RETURN(const int64_t switched, runner_->Advance(wait));
    experts_moved_ += switched;
    if (switched > 0) stall_.reset();
    if (runner_->done()) EndCycle();
    return OkStatus();
  }

  void EndCycle() {
    StatusOr<RebalanceResult> result = figures_;
    if (runner_ && !runner_->refusal().ok()) {
      LogWarning(runner_->refusal().message());
      result = runner_->refusal();
    }
    runner_.reset();
    AnswerIf([](const Caller& caller) { return caller.planned; }, result);
    if (!callers_.empty()) engine_.Wake();
  }

  // Tells the log, and the callers of Rebalance, when freezes have held up a move for longer than --rank-timeout.
  void ReportStall() {
    const double timeout = worker_.world().timeout_seconds();
    const auto patience = std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(timeout));
    const Clock::time_point deadline = Clock::now() - patience;
    if (!stall_) stall_.emplace();
    if (stall_->since > deadline) return engine_.WakeAt(stall_->since + patience);
    const std::string message =
        absl::StrCat("an open push of base weights has held up the move of experts for ", timeout,
                     " s (--rank-timeout); the move goes on once the push commits or aborts");
    if (!std::exchange(stall_->logged, true)) LogWarning(message);
    AnswerIf([&](const Caller& caller) { return caller.since <= deadline; }, absl::DeadlineExceededError(message));
    if (!callers_.empty()) engine_.WakeAt(callers_.front().since + patience);
  }

  template <typename Chosen>
  void AnswerIf(Chosen chosen, StatusOr<RebalanceResult> result) {
    for (const Caller& caller : callers_) {
      if (!chosen(caller)) continue;
      if (result.ok()) result->experts_moved = experts_moved_ - caller.moved_before;
      *caller.answer = result;
    }
    std::erase_if(callers_, chosen);
  }

  Worker& worker_;
  Engine& engine_;
  StepContext& context_;
  const Placement& live_;
  const PlanSettings grouping_;
  const bool enabled_;
  const int64_t interval_;
  const int64_t step_bytes_;
  LoadReader reader_;
  int64_t next_plan_;  // The next scheduled plan starts once the window includes this step.
  int64_t steps_at_last_tick_ = 0;
  Clock::time_point next_idle_move_;
  std::future<Plan> plan_;
  std::jthread planner_;
  std::optional<PlanRunner> runner_;
  RebalanceResult figures_;  // Of the latest plan.
  std::vector<Caller> callers_;
  std::atomic<int64_t> experts_moved_ = 0;
  int freezes_ = 0;
  std::optional<Stall> stall_;
};

}  // namespace

StatusOr<std::unique_ptr<Balancer>> Balancer::Create(Worker& worker, Engine& engine) {
  ASSIGN_OR_RETURN(const PlanSettings grouping, GroupSettings(worker));
  return std::make_unique<LeadBalancer>(worker, engine, grouping);
}

}  // namespace moiety
