// What code on rank 0's step thread may do to the engine between two steps.
#pragma once

#include <cstdint>
#include <string>

#include "runtime/engine/weights_state.h"

namespace moiety {

class Executor;

// What a commit does to requests that have started. Requests that have not started always take the new version.
enum class RunningPolicy {
  kFinish,     // They finish on the old version.
  kKeep,       // They go on with the new version and their old KV cache, and add nothing more to the prefix cache.
  kRecompute,  // They go on with the new version, once it has recomputed their KV cache.
  kAbort,
};

// A step may still be in flight during any of these calls. Its tokens keep the versions that it was planned with.
class StepContext {
 public:
  virtual ~StepContext() = default;

  // For rank commands only: the engine itself launches and collects steps.
  virtual Executor& executor() = 0;
  // The number of steps launched so far.
  virtual int64_t steps() const = 0;
  // Waits for the steps in flight and delivers their tokens.
  virtual void FinishSteps() = 0;
  // The engine is not paused or asleep, and its weights are whole.
  virtual bool stepping() const = 0;

  // While admission is held, no request starts, and those that have started go on. Holds nest.
  virtual void HoldAdmission(bool hold) = 0;
  // Every request that has started has finished, and no step is in flight.
  virtual bool drained() const = 0;

  // Call this once AdapterDirectory::Acquire(name) returns the new version. If the name has been unloaded instead,
  // kAbort ends all its requests, and any other policy lets them finish.
  virtual void AdapterChanged(const std::string& name, RunningPolicy running) = 0;

  virtual const WeightsState& weights() const = 0;
  virtual int64_t base_version() const = 0;
  // Starts at 1 and grows with every commit. Unlike the user's version number, it is never used twice.
  virtual uint64_t base_id() const = 0;
  // Finishes the steps in flight, and launches no more until CommitBase. The caller holds Engine::ExcludeBaseReaders.
  virtual void BeginOverwrite(BaseCoverage push) = 0;
  // The overwrite has succeeded on every rank. Includes BaseChanged.
  virtual void CommitBase(BaseCoverage push, int64_t version, RunningPolicy running) = 0;
  // Unfinished requests fail, and new ones are refused until a whole push is committed.
  virtual void FailOverwrite(const Status& cause) = 0;
  // Labels later tokens with `version` and empties the prefix cache. kFinish requires drained().
  virtual void BaseChanged(int64_t version, RunningPolicy running) = 0;
};

}  // namespace moiety
