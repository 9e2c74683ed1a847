// Matmul through cuBLASLt, or skinny_gemm.cu and narrow_gemm.cu for a few tokens. cuBLASLt is
// column-major, so out = x * weight^T is asked for as out^T = weight * x^T. Weights keep the
// checkpoint's layout.
#include <cublasLt.h>

#include <cmath>
#include <map>
#include <mutex>
#include <tuple>
#include <vector>

#include "launch.cuh"
#include "skinny_gemm.cuh"

namespace tandem {
namespace {

using Algorithm = cublasLtMatmulAlgo_t;

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    throw std::runtime_error(std::string("cuBLASLt: ") + cublasLtGetStatusString(status));
  }
}

cublasLtHandle_t handle() {
  static const cublasLtHandle_t instance = [] {
    cublasLtHandle_t handle;
    check(cublasLtCreate(&handle));
    return handle;
  }();
  return instance;
}

// A GEMM's cuBLASLt descriptors, and the algorithm chosen for it.
class GemmPlan {
 public:
  GemmPlan(const GemmParams& p, int tokens) {
    const int rows = p.weight.rows, columns = p.weight.columns;
    check(cublasLtMatmulDescCreate(&operation_, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    if (p.bias) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, p.bias);
    }
    check(cublasLtMatrixLayoutCreate(&weight_, CUDA_R_16BF, columns, rows, columns));
    check(cublasLtMatrixLayoutCreate(&x_, CUDA_R_16BF, columns, tokens, columns));
    const cudaDataType type = p.out_is_float ? CUDA_R_32F : CUDA_R_16BF;
    check(cublasLtMatrixLayoutCreate(&out_, type, rows, tokens, rows));
  }
  GemmPlan(const GemmPlan&) = delete;
  ~GemmPlan() {
    for (const auto layout : {weight_, x_, out_}) cublasLtMatrixLayoutDestroy(layout);
    cublasLtMatmulDescDestroy(operation_);
  }

  // The algorithms that cuBLASLt's heuristic suggests, best first.
  std::vector<Algorithm> heuristic_algorithms(int limit, Workspace workspace) const {
    cublasLtMatmulPreference_t preference;
    check(cublasLtMatmulPreferenceCreate(&preference));
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check(cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof value));
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace.bytes);
    // If a sum is split at all, its parts stay in float32.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
           uint32_t(workspace.deterministic ? CUBLASLT_REDUCTION_SCHEME_NONE
                                            : CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
    std::vector<cublasLtMatmulHeuristicResult_t> results(limit);
    int found = 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        handle(), operation_, weight_, x_, out_, out_, preference, limit, results.data(), &found);
    cublasLtMatmulPreferenceDestroy(preference);
    check(found ? status : CUBLAS_STATUS_NOT_SUPPORTED);
    std::vector<Algorithm> algorithms;
    for (int i = 0; i < found; ++i) algorithms.push_back(results[i].algo);
    return algorithms;
  }

  bool allows(const Algorithm& algorithm, Workspace workspace) const {
    cublasLtMatmulHeuristicResult_t result;
    return cublasLtMatmulAlgoCheck(handle(), operation_, weight_, x_, out_, out_, &algorithm,
                                   &result) == CUBLAS_STATUS_SUCCESS &&
           result.workspaceSize <= workspace.bytes;
  }

  void run(const GemmParams& p, const Algorithm& algorithm, Workspace workspace) {
    if (p.bias) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, p.bias);
    const float one = 1, zero = 0;
    check(cublasLtMatmul(handle(), operation_, &one, p.weight.data, weight_, p.x.data, x_, &zero,
                         p.out, out_, p.out, out_, &algorithm, workspace.data, workspace.bytes,
                         current_stream));
  }

  Algorithm chosen;

 private:
  template <class T>
  void set(cublasLtMatmulDescAttributes_t attribute, T value) {
    check(cublasLtMatmulDescSetAttribute(operation_, attribute, &value, sizeof value));
  }

  cublasLtMatmulDesc_t operation_;
  cublasLtMatrixLayout_t weight_, x_, out_;
};

// In a real step the weights are not in L2, so reading the workspace evicts them before a timing.
__global__ void flush_l2_kernel(uint4* data) {
  wait_for_prior_kernels();
  const uint4 word = data[int64_t{blockIdx.x} * blockDim.x + threadIdx.x];
  if (word.x == 1 && word.y == 2) data->x = word.z + word.w;  // or the read would be left out
}

float time_ms(GemmPlan& plan, const GemmParams& p, const Algorithm& algorithm, Workspace w) {
  constexpr int kRuns = 3;
  cudaEvent_t events[kRuns][2];
  for (auto& [start, end] : events) {
    tandem::check(cudaEventCreate(&start));
    tandem::check(cudaEventCreate(&end));
    launch(flush_l2_kernel, w.bytes / sizeof(uint4) / 256, 256, static_cast<uint4*>(w.data));
    tandem::check(cudaEventRecord(start, current_stream));
    plan.run(p, algorithm, w);
    tandem::check(cudaEventRecord(end, current_stream));
  }
  tandem::check(cudaStreamSynchronize(current_stream));
  float best = INFINITY, time;
  for (auto& [start, end] : events) {
    tandem::check(cudaEventElapsedTime(&time, start, end));
    best = std::min(best, time);
    cudaEventDestroy(start), cudaEventDestroy(end);
  }
  return best;
}

// The usual sizes of decode graphs are autotuned on first use. For them the heuristic's first
// choice is often not the fastest, and may be beaten by one that it suggests for a larger batch.
Algorithm choose(GemmPlan& plan, const GemmParams& p, Workspace workspace) {
  const int tokens = p.x.rows;
  if (tokens > 256 || tokens % 8) return plan.heuristic_algorithms(1, workspace)[0];
  std::vector<Algorithm> candidates = plan.heuristic_algorithms(8, workspace);
  for (const Algorithm& other :
       GemmPlan(p, ceil_div(tokens + 1, 64) * 64).heuristic_algorithms(4, workspace)) {
    if (plan.allows(other, workspace)) candidates.push_back(other);
  }
  Algorithm best = candidates[0];
  float to_beat = INFINITY;
  for (const Algorithm& candidate : candidates) {
    const float time = time_ms(plan, p, candidate, workspace);
    if (time < to_beat) best = candidate, to_beat = 0.98f * time;
  }
  return best;
}

}  // namespace

int row_multiple() { return 1; }

void matmul(const Bf16* x, Matrix weight, const Bf16* bias, void* out, bool out_is_float,
            int tokens, Workspace workspace) {
  const GemmParams p{{x, tokens, weight.columns}, weight, bias, out, out_is_float};
  if (!workspace.deterministic && is_narrow(p)) return narrow_gemm(p);
  if (try_plain_gemm(p, workspace.deterministic)) return;
  // Without split-K, cuBLASLt is slow up to 32 tokens, and with a number of outputs that is no
  // multiple of 8 it falls back on kernels that sum in another order.
  const bool is_skinny = workspace.deterministic ? tokens <= 32 || weight.rows % 8 : tokens <= 16;
  // A router has so few outputs that cuBLASLt's start, which cannot overlap, is most of its time.
  if (is_skinny || (weight.rows <= 256 && tokens <= 128)) return skinny_gemm(p);

  // One plan for each weight shape and token count, kept for the life of the process.
  static auto& plans = *new std::map<std::tuple<int, int, int, bool, bool, bool>, GemmPlan>;
  static std::mutex mutex;
  const std::lock_guard<std::mutex> lock(mutex);
  const auto [entry, is_new] = plans.try_emplace(
      {weight.rows, weight.columns, tokens, bias != nullptr, out_is_float, workspace.deterministic},
      p, tokens);
  GemmPlan& plan = entry->second;
  if (is_new) plan.chosen = choose(plan, p, workspace);
  plan.run(p, plan.chosen, workspace);
}

}  // namespace tandem
