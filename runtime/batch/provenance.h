// What computed a batch job's results: the weights, the config, the adapter and the flags that change results. Every
// result line records it as `computed_by`, so that --resume never completes one model's output with another's samples.
//
// Flags that only reorder floating-point sums (the layout, the device, batch sizes, drafting) are left out, so that a
// job can be resumed on other hardware.
#pragma once

#include <map>
#include <string>

#include "core/json.h"
#include "core/status.h"
#include "runtime/engine/request.h"
#include "runtime/worker/worker.h"

namespace moiety {

class Provenance {
 public:
  // Hashes the files that `worker` has loaded. It is collective, with the same status on every rank, but only rank 0's
  // result is complete. The worker must outlive it, and must have started before the methods below are called.
  static StatusOr<Provenance> Gather(Worker& worker);

  // The `computed_by` of a request's results.
  Json Of(const Request& request) const { return Describe(request.adapter, !request.max_tokens); }
  // StatusResponse.started_with, which engine.proto describes.
  std::map<std::string, std::string> StartedWith() const;
  // An error that names the difference, unless this job would give the same `computed_by` to that result's request.
  Status CheckSame(const Json& computed_by) const;

 private:
  explicit Provenance(const Worker& worker) : worker_(&worker) {}

  Status DescribeConfigAndAdapters();
  // A request without max_tokens runs to the end of the context, so the context's length is part of what computed it.
  Json Describe(const std::string& adapter, bool fills_context) const;

  const Worker* worker_;
  Json shared_;                                        // The entries that every result has.
  std::map<std::string, std::string> adapter_hashes_;  // By name.
};

}  // namespace moiety
