#include "runtime/balance/balancer.h"

#include <absl/strings/str_format.h>

#include <atomic>
#include <chrono>
#include <future>
#include <optional>

#include "core/log.h"
#include "eplb/planner.h"
#include "runtime/balance/flags.h"
#include "runtime/balance/groups.h"
#include "runtime/balance/load_reader.h"
#include "runtime/balance/plan_runner.h"

namespace moiety {
namespace {

using Clock = std::chrono::steady_clock;

// The last per cent costs more moves than all the rest, and the next batch undoes it.
constexpr PlanSettings kScheduled = {.target = 1.01, .least_gain = 0.01};
// Whoever asks vouches for the counts, however few.
constexpr PlanSettings kOnDemand = {.target = 1.01, .least_gain = 0.01, .sure_gain = 0.01};

struct Plan {
  Placement placement;
  RebalanceResult figures;
};

Plan MakePlan(const Loads& loads, const Placement& current, const PlanSettings& settings) {
  Plan plan{ImprovePlacement(loads, current, settings)};
  plan.figures = {CountMoves(current, plan.placement), Imbalance(loads, current), Imbalance(loads, plan.placement)};
  return plan;
}

// A call of Rebalance. It is served by the first plan that starts after it.
struct Caller {
  std::shared_ptr<std::promise<StatusOr<RebalanceResult>>> answer;
  int64_t moved_before = 0;
  bool planned = false;
  Clock::time_point since = Clock::now();
};

// From the first freeze that holds up a layer until that layer switches.
struct Stall {
  Clock::time_point since = Clock::now();
  bool logged = false;
};

int64_t Given(int64_t flag, int64_t otherwise) { return flag > 0 ? flag : otherwise; }

Status NotEnabled() {
  return absl::FailedPreconditionError("expert loads are not counted; start the engine with --enable-eplb");
}

Status Stopped() { return absl::UnavailableError("the engine is shutting down"); }

// A cycle is: read loads, plan on another thread, move. All state belongs to the step thread.
class LeadBalancer final : public Balancer {
 public:
  LeadBalancer(Worker& worker, Engine& engine, const PlanSettings& grouping)
      : worker_(worker),
        engine_(engine),
        context_(engine.context()),
        live_(worker.parameters().placement()),
        grouping_(grouping),
        enabled_(worker.options().enable_eplb),
        interval_(Given(worker.options().eplb_step_interval, kDefaultEplbStepInterval)),
        step_bytes_(Given(worker.options().eplb_move_bytes, kDefaultEplbMoveBytes)),
        reader_(context_.executor(), worker.limits().groups, live_,
                Given(worker.options().eplb_window_size, kDefaultEplbWindowSize)),
        next_plan_(interval_) {
    if (!enabled_) return;
    engine.AddHook([this](StepContext&) {
      // Some ranks may have switched a layer and others not.
      if (const Status status = Tick(); !status.ok()) {
        worker_.world().Abort(absl::StrCat("expert balancing failed: ", status.message()));
      }
      return !context_.weights_asleep() && (InCycle() || reader_.busy() || !callers_.empty());
    });
    // Level 2 loses the move buffer, but not the draft head, whose experts may be half way through it.
    engine.AddSleepGuard([this](StepContext&, int level) {
      if (runner_ && level == 2) runner_->RestartLayer();
      return OkStatus();
    });
  }

  void Freeze() override {
    ++freezes_;
    if (runner_) runner_->RestartLayer();
  }

  void Thaw() override { MOIETY_CHECK(--freezes_ >= 0); }

  Status Finish() override {
    if (!enabled_ || context_.weights_asleep()) return OkStatus();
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
    const auto answer = std::make_shared<std::promise<StatusOr<RebalanceResult>>>();
    auto result = answer->get_future();
    engine_.Post([this, answer](StepContext&) { callers_.push_back({answer, experts_moved_}); });
    // An engine that stops runs no more hooks, and refuses tasks.
    while (engine_.Post([](StepContext&) {})) {
      if (result.wait_for(std::chrono::milliseconds(100)) == std::future_status::ready) return result.get();
    }
    return Stopped();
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
    const bool idle = steps == std::exchange(steps_at_last_tick_, steps);
    if (context_.weights_asleep()) {
      AnswerIf([](const Caller&) { return true; },
               absl::FailedPreconditionError("the weights are asleep; call wake_up before rebalance"));
      return OkStatus();
    }
    if (!InCycle() && !callers_.empty()) {
      RETURN_IF_ERROR(reader_.CatchUp(steps));
      for (Caller& caller : callers_) caller.planned = true;
      StartPlan(kOnDemand);
    }
    RETURN_IF_ERROR(reader_.Poll(steps, /*wanted=*/!InCycle() && steps >= next_plan_));
    if (!InCycle() && reader_.steps_read() >= next_plan_) StartPlan(kScheduled);
    if (plan_.valid() && plan_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) TakePlan();
    if (!runner_) return OkStatus();
    // With no steps to pace them, moves would pile up in the queue ahead of the next request.
    if (freezes_ == 0) return Move(/*wait=*/idle);
    ReportStall();
    return OkStatus();
  }

  void StartPlan(PlanSettings settings) {
    settings.nodes = grouping_.nodes;
    settings.groups = grouping_.groups;
    settings.shared_experts = grouping_.shared_experts;
    next_plan_ = reader_.steps_read() + interval_;
    plan_ = std::async(std::launch::async, MakePlan, reader_.window().Sum(), live_, settings);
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
    runner_.reset();
    AnswerIf([](const Caller& caller) { return caller.planned; }, figures_);
  }

  // A rank or device that stalls ends the job. What is left is a freeze that lasts, or keeps coming back.
  void ReportStall() {
    const double timeout = worker_.world().timeout_seconds();
    const auto deadline = Clock::now() - std::chrono::duration<double>(timeout);
    if (!stall_) stall_.emplace();
    if (stall_->since > deadline) return;
    const std::string message =
        absl::StrCat("an open push of base weights has held up the move of experts for ", timeout,
                     " s (--rank-timeout); the move goes on once the push commits or aborts");
    if (!std::exchange(stall_->logged, true)) LogWarning(message);
    AnswerIf([&](const Caller& caller) { return caller.since <= deadline; }, absl::DeadlineExceededError(message));
  }

  template <typename Chosen>
  void AnswerIf(Chosen chosen, StatusOr<RebalanceResult> result) {
    for (const Caller& caller : callers_) {
      if (!chosen(caller)) continue;
      if (result.ok()) result->experts_moved = experts_moved_ - caller.moved_before;
      caller.answer->set_value(result);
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
  int64_t next_plan_;  // In steps read.
  int64_t steps_at_last_tick_ = 0;
  std::future<Plan> plan_;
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
