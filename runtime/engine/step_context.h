// What code on the step thread may do between two steps.
#pragma once

#include <cstdint>
#include <string>

#include "runtime/engine/executor.h"

namespace moiety {

// What a commit does to requests that have started. Those that have not always take the new version.
enum class RunningPolicy {
  kFinish,     // They end on the old version.
  kKeep,       // They go on with the new one and their cache, and publish no more pages. Prefills start again.
  kRecompute,  // They go on with the new one and a new cache.
  kAbort,
};

// A step may still be in flight. Its tokens keep the versions that it was planned with.
class StepContext {
 public:
  virtual ~StepContext() = default;

  // For Call alone: the engine launches and collects.
  virtual Executor& executor() = 0;
  // Launched so far.
  virtual int64_t steps() const = 0;
  // Waits for the steps in flight and delivers their tokens.
  virtual void Settle() = 0;

  // After AdapterDirectory::Acquire(name) has begun to return the new version. If the name is gone instead, kAbort
  // ends all its requests, and any other policy lets them finish.
  virtual void AdapterChanged(const std::string& name, RunningPolicy running) = 0;
  // After the weights have changed. Empties the prefix cache. kFinish needs drained().
  virtual void BaseChanged(int64_t version, RunningPolicy running) = 0;
  virtual int64_t base_version() const = 0;

  // While held, no request starts; those that have started go on. Holds nest.
  virtual void HoldAdmission(bool hold) = 0;
  // No request has started and not finished, and no step is in flight. Not reached while stepping() is false.
  virtual bool drained() const = 0;
  // While suspended, nothing is in flight and new requests queue. Suspensions nest, apart from the user's pause.
  virtual void SuspendSteps(bool suspend) = 0;
  // Not paused, suspended, asleep or without weights.
  virtual bool stepping() const = 0;

  // The base weights cannot be trusted: unfinished requests fail with `reason`, and new ones are refused. Sleep at
  // level 2 refuses too, but unfinished requests then wait, to be recomputed.
  virtual void RefuseGeneration(const std::string& reason) = 0;
  // After a push of all base weights.
  virtual void AllowGeneration() = 0;
  virtual bool generation_refused() const = 0;
  // Weights and adapter slots have no device memory, so no command may touch them.
  virtual bool weights_asleep() const = 0;
};

}  // namespace moiety
