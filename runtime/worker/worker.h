// One rank's model, caches and step runner.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "kernels/backend.h"
#include "parallel/communicator.h"
#include "parallel/world.h"
#include "runtime/engine/executor.h"
#include "runtime/layers/expert_tables.h"
#include "runtime/options/options.h"
#include "runtime/weights/parameter_table.h"

namespace moiety {

// Runs on the main thread of every rank, so it may use collectives. It holds up the next step: long work belongs on
// another thread, with a second command to ask after it.
using Command = std::function<StatusOr<std::string>(const std::string& argument)>;

// Start-up is Load, then whatever reserves memory or binds LoRA targets, then Start. Load and Start are collective,
// and return the same status on every rank.
class Worker {
 public:
  // Binds a device, connects the ranks and loads the weights.
  static StatusOr<std::unique_ptr<Worker>> Load(const EngineOptions& options, World& world);
  virtual ~Worker() = default;

  // Runs the largest step, sizes the KV cache from what is left, and captures graphs.
  virtual Status Start() = 0;

  virtual const EngineOptions& options() const = 0;
  // The pools and `max_model_len` are final after Start.
  virtual const EngineLimits& limits() const = 0;
  virtual World& world() = 0;
  virtual Backend& backend() = 0;
  virtual Communicator& all_ranks() = 0;
  virtual ParameterTable& parameters() = 0;
  virtual ExpertTables& expert_tables() = 0;
  // The float type of weights and adapter factors.
  virtual DType weight_dtype() const = 0;
  // Collective: the memory that every rank can still take within its share of its device.
  virtual int64_t SpareBytes() = 0;

  virtual void AddCommand(const std::string& name, Command command) = 0;

  // Rank 0 drives the ranks through the executor, and lets them go by destroying it. The others call Follow, which
  // returns then.
  virtual std::unique_ptr<Executor> Lead() = 0;
  virtual void Follow() = 0;
};

}  // namespace moiety
