// The entry point of this folder: the CUDA back end's Linear, Route and Experts, with their LoRA adapters. gemm.cc
// chooses the kernels for each call, and product.h lists them.
#pragma once

#include <memory>

#include "kernels/backend.h"

namespace moiety::cuda {
class Context;
class Gpu;
}  // namespace moiety::cuda

namespace moiety::cuda::MOIETY_TIER {

class Gemm {
 public:
  // `context` and `gpu` must outlive the result, and that GPU must be the current one.
  static StatusOr<std::unique_ptr<Gemm>> Create(Context& context, const Gpu& gpu, const BackendOptions& options);
  virtual ~Gemm() = default;

  virtual void Linear(const LinearArgs& args) = 0;
  virtual void Route(const RouteArgs& args) = 0;
  virtual void Experts(const ExpertsArgs& args) = 0;
};

}  // namespace moiety::cuda::MOIETY_TIER
