// The worker is what every rank has of the engine: its device, its share of the model, its KV cache and its step
// runner.
#pragma once

#include <memory>

#include "kernels/backend.h"
#include "parallel/communicator.h"
#include "parallel/world.h"
#include "runtime/engine/command_table.h"
#include "runtime/engine/executor.h"
#include "runtime/layers/expert_tables.h"
#include "runtime/options/options.h"
#include "runtime/weights/parameter_table.h"

namespace moiety {

class PeerMemory;
struct ServedConfig;

// A rank starts with Load, then whatever reserves device memory or binds adapters to layers, then Start. Load and Start
// are collective, and return the same status on every rank.
class Worker {
 public:
  // Binds a device, connects the ranks and loads the weights.
  static StatusOr<std::unique_ptr<Worker>> Load(const EngineOptions& options, World& world);
  virtual ~Worker() = default;

  // Runs the largest possible step, gives the memory that is left to the KV cache, and captures CUDA graphs.
  virtual Status Start() = 0;

  virtual const EngineOptions& options() const = 0;
  virtual const ServedConfig& served_config() const = 0;
  // The page counts and `max_model_len` are final only after Start.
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

  // Add handlers before Lead or Follow.
  virtual CommandTable& commands() = 0;

  // Rank 0 calls Lead, and drives all ranks through the executor. The other ranks call Follow, which returns when that
  // executor is destroyed.
  virtual std::unique_ptr<Executor> Lead() = 0;
  virtual void Follow() = 0;

  // See parallel/hosts.h.
  virtual int ranks_per_host() const = 0;
  // Collective. Gives each rank a buffer that the others of its host can use, or returns null if they cannot. The
  // worker owns it, and has it sleep and wake with the memory of `tag`. Its contents outlast no sleep.
  virtual StatusOr<PeerMemory*> ShareMemory(int64_t bytes, MemoryTag tag) = 0;
};

}  // namespace moiety
