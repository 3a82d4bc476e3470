// Runs large dense BF16 products without adapters through cuBLASLt, and remembers its choice of kernel for each shape.
#pragma once

#include <cublasLt.h>

#include <array>
#include <map>
#include <memory>

#include "kernels/cuda/common/gemm/product.h"

namespace moiety::cuda::MOIETY_TIER {

class Blas {
 public:
  // Records a failure in the context if the library does not start.
  explicit Blas(Context& context);
  Blas(const Blas&) = delete;
  Blas& operator=(const Blas&) = delete;
  ~Blas();

  // Queues a dense product that has no adapters and satisfies Aligned(). Returns false, with nothing queued, if the
  // library has no kernel for it.
  bool Multiply(const Product& product);

 private:
  struct Plan;

  std::unique_ptr<Plan> MakePlan(const Product& product);
  bool Check(cublasStatus_t status);

  Context& context_;
  cublasLtHandle_t handle_ = nullptr;
  std::map<std::array<int64_t, 7>, std::unique_ptr<Plan>> plans_;
};

}  // namespace moiety::cuda::MOIETY_TIER
