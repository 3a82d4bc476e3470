// The benchmarks behind `moiety bench`. Each returns its figures on rank 0.
#pragma once

#include "bench/bench.h"
#include "core/json.h"
#include "kernels/backend.h"

namespace moiety {

// {"device": its name, "copy_bytes_per_second": bytes read plus written by a large copy on it}
StatusOr<Json> MeasureCeilings(Backend& backend);

// The median time of `runs` replays of the work, which must have run once before.
StatusOr<double> MedianSeconds(Device& device, int runs, const std::function<void()>& work);

// Fails if a timed layer's outputs are further from the CPU back end's than BF16 explains.
Status CheckAgainstCpu(const char* layer, std::span<const float> timed, std::span<const float> cpu);

StatusOr<Json> BenchAttention(const BenchOptions& bench, const EngineOptions& options, World& world);
StatusOr<Json> BenchDecode(const BenchOptions& bench, const EngineOptions& options, World& world);
StatusOr<Json> BenchDrafts(const BenchOptions& bench, const EngineOptions& options, World& world);
StatusOr<Json> BenchExperts(const BenchOptions& bench, const EngineOptions& options, World& world);
StatusOr<Json> BenchRecurrence(const BenchOptions& bench, const EngineOptions& options, World& world);

}  // namespace moiety
