// Describes a Product to cuBLASLt, asks its heuristic for a kernel, and launches that.
#include "kernels/cuda/common/gemm/blas.h"

#include <string>

namespace moiety::cuda::MOIETY_TIER {
namespace {

constexpr uint64_t kWorkspaceBytes = 32 << 20;
constexpr size_t kMostPlans = 4096;
constexpr uint32_t kAlignment = 16;

template <typename T>
cublasStatus_t Set(cublasLtMatmulDescOpaque_t& operation, cublasLtMatmulDescAttributes_t name, T value) {
  return cublasLtMatmulDescSetAttribute(&operation, name, static_cast<const void*>(&value), sizeof(value));
}

template <typename T>
cublasStatus_t Set(cublasLtMatmulPreferenceOpaque_t& wishes, cublasLtMatmulPreferenceAttributes_t name, T value) {
  return cublasLtMatmulPreferenceSetAttribute(&wishes, name, &value, sizeof(value));
}

}  // namespace

// The descriptors and the chosen kernel for one shape. The library's matrices are column-major, so it computes y^T = W
// x^T.
struct Blas::Plan {
  cublasLtMatmulDescOpaque_t operation;
  cublasLtMatrixLayoutOpaque_t weight;
  cublasLtMatrixLayoutOpaque_t x;
  cublasLtMatrixLayoutOpaque_t y;
  cublasLtMatmulHeuristicResult_t choice;
  int choices;
};

Blas::Blas(Context& context) : context_(context) { Check(cublasLtCreate(&handle_)); }

Blas::~Blas() {
  if (handle_ != nullptr) cublasLtDestroy(handle_);
}

bool Blas::Check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) context_.Fail(std::string("cuBLASLt: ") + cublasLtGetStatusString(status));
  return status == CUBLAS_STATUS_SUCCESS;
}

std::unique_ptr<Blas::Plan> Blas::MakePlan(const Product& p) {
  auto plan = std::make_unique<Plan>();
  Check(cublasLtMatmulDescInit(&plan->operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  Check(Set(plan->operation, CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T));
  if (p.bias != nullptr) {
    Check(Set(plan->operation, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS));
    Check(Set(plan->operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, p.bias));
  }
  Check(cublasLtMatrixLayoutInit(&plan->weight, CUDA_R_16BF, p.in, p.out, p.in));
  Check(cublasLtMatrixLayoutInit(&plan->x, CUDA_R_16BF, p.in, p.rows.count, p.x_stride));
  Check(cublasLtMatrixLayoutInit(&plan->y, p.y_f32 ? CUDA_R_32F : CUDA_R_16BF, p.out, p.rows.count, p.y_stride));

  cublasLtMatmulPreferenceOpaque_t wishes;
  Check(cublasLtMatmulPreferenceInit(&wishes));
  Check(Set(wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceBytes));
  // Partial sums stay in F32 and are added in a fixed order.
  Check(Set<uint32_t>(wishes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
  for (const auto name : {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    Check(Set(wishes, name, kAlignment));
  }
  const cublasStatus_t status =
      cublasLtMatmulAlgoGetHeuristic(handle_, &plan->operation, &plan->weight, &plan->x, &plan->y, &plan->y, &wishes, 1,
                                     &plan->choice, &plan->choices);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED || !Check(status)) plan->choices = 0;
  return plan;
}

bool Blas::Multiply(const Product& p) {
  if (!RowsAligned(p.y, p.y_stride) || p.out % 8 != 0) return false;
  if (p.bias != nullptr && (p.y_f32 || !RowsAligned(p.bias, 0))) return false;
  if (plans_.size() >= kMostPlans) plans_.clear();
  std::unique_ptr<Plan>& plan =
      plans_[{p.rows.count, p.in, p.out, p.x_stride, p.y_stride, p.y_f32 ? 1 : 0, p.bias != nullptr ? 1 : 0}];
  if (plan == nullptr) plan = MakePlan(p);
  if (plan->choices == 0) return false;

  Scratch scratch(context_);
  void* workspace = scratch.Take<char>(kWorkspaceBytes);
  if (p.bias != nullptr) Check(Set(plan->operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, p.bias));
  if (!context_.ok()) return true;
  const float one = 1;
  const float zero = 0;
  Check(cublasLtMatmul(handle_, &plan->operation, &one, p.weight, &plan->weight, p.x, &plan->x, &zero, p.y, &plan->y,
                       p.y, &plan->y, &plan->choice.algo, workspace, kWorkspaceBytes, context_.stream()));
  return true;
}

}  // namespace moiety::cuda::MOIETY_TIER
