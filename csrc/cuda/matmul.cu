// Matmul through cuBLASLt. It thinks in columns, so out = x * weight^T is asked for as
// out^T = weight * x^T. Weights keep the checkpoint's layout.
#include <cublasLt.h>

#include <map>
#include <mutex>
#include <tuple>

#include "launch.cuh"

namespace tandem {
namespace {

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    throw std::runtime_error(std::string("cuBLASLt: ") + cublasLtGetStatusString(status));
  }
}

struct Recipe {
  cublasLtMatmulDesc_t operation;
  cublasLtMatrixLayout_t weight, x, out;
  cublasLtMatmulAlgo_t algorithm;

  template <class T>
  void set(cublasLtMatmulDescAttributes_t attribute, T value) {
    check(cublasLtMatmulDescSetAttribute(operation, attribute, &value, sizeof value));
  }
};

Recipe make_recipe(cublasLtHandle_t handle, Matrix weight, const Bf16* bias, bool out_is_float,
                   int tokens, size_t workspace_bytes) {
  const int rows = weight.rows, columns = weight.columns;
  Recipe r;
  check(cublasLtMatmulDescCreate(&r.operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  r.set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  if (bias) {
    r.set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    r.set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
  }
  check(cublasLtMatrixLayoutCreate(&r.weight, CUDA_R_16BF, columns, rows, columns));
  check(cublasLtMatrixLayoutCreate(&r.x, CUDA_R_16BF, columns, tokens, columns));
  check(cublasLtMatrixLayoutCreate(&r.out, out_is_float ? CUDA_R_32F : CUDA_R_16BF, rows, tokens,
                                   rows));

  cublasLtMatmulPreference_t preference;
  check(cublasLtMatmulPreferenceCreate(&preference));
  check(cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                             &workspace_bytes, sizeof workspace_bytes));
  // Partial sums stay in float32.
  const uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
  check(cublasLtMatmulPreferenceSetAttribute(
      preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &reductions, sizeof reductions));
  cublasLtMatmulHeuristicResult_t best;
  int found = 0;
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
      handle, r.operation, r.weight, r.x, r.out, r.out, preference, 1, &best, &found);
  cublasLtMatmulPreferenceDestroy(preference);
  check(found ? status : CUBLAS_STATUS_NOT_SUPPORTED);
  r.algorithm = best.algo;
  return r;
}

struct Library {
  std::mutex mutex;
  cublasLtHandle_t handle;
  // At most one recipe per weight shape and token count, kept for the life of the process.
  std::map<std::tuple<int, int, int, bool, bool>, Recipe> recipes;

  Library() { check(cublasLtCreate(&handle)); }
};

}  // namespace

int row_multiple() { return 1; }

void matmul(const Bf16* x, Matrix weight, const Bf16* bias, void* out, bool out_is_float,
            int tokens, Workspace workspace) {
  static Library library;
  const std::lock_guard<std::mutex> lock(library.mutex);
  const std::tuple key{weight.rows, weight.columns, tokens, bias != nullptr, out_is_float};
  if (!library.recipes.count(key)) {
    library.recipes[key] =
        make_recipe(library.handle, weight, bias, out_is_float, tokens, workspace.bytes);
  }
  Recipe& r = library.recipes[key];
  if (bias) r.set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
  const float one = 1, zero = 0;
  check(cublasLtMatmul(library.handle, r.operation, &one, weight.data, r.weight, x, r.x, &zero, out,
                       r.out, out, r.out, &r.algorithm, workspace.data, workspace.bytes,
                       cudaStreamPerThread));
}

}  // namespace tandem
