// Matmul with few outputs and few tokens, where all that counts is latency.
//
// A thread block takes 8 outputs for 8 tokens, and its warps take turns along the inputs. They load
// their first weights straight into registers while earlier kernels still run.
#include "skinny_gemm.cuh"
#include "smem_carveout.cuh"
#include "tiles.cuh"

namespace tandem {
namespace {

constexpr int kWarps = 16, kStride = 4 * kWarps;  // in vecs; four lanes share a row
constexpr int kAtOnce = 5;                        // vecs of a lane that are in flight

struct Row {
  const uint4* vecs;
  int size;

  // Past the last row it repeats that one, which spoils only sums that are not written.
  __device__ Row(Matrix m, int index)
      : vecs(reinterpret_cast<const uint4*>(m.data + int64_t{min(index, m.rows - 1)} * m.columns)),
        size(m.columns / 8) {}

  __device__ void load(uint4 (&out)[kAtOnce], int first) const {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      out[i] = first + i * kStride < size ? vecs[first + i * kStride] : uint4{};
    }
  }
};

__global__ void __launch_bounds__(32 * kWarps, 2) narrow_gemm_kernel(const GemmParams p) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, own = 4 * warp + lane % 4;
  const Row output(p.weight, 8 * blockIdx.x + lane / 4), token(p.x, 8 * blockIdx.y + lane / 4);
  uint4 weights[kAtOnce], x[kAtOnce];
  output.load(weights, own);
  for (int vec = own + kAtOnce * kStride; vec < output.size; vec += kStride) {
    prefetch_to_l2(output.vecs + vec);
  }
  wait_for_prior_kernels();
  float sums[4] = {};
  for (int first = 0; first < output.size; first += kAtOnce * kStride) {
    if (first) output.load(weights, first + own);
    token.load(x, first + own);
    // Both operands have the inputs in the same order, so it need not be the mma's own.
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      mma(sums, {x[i].x, 0, x[i].y, 0}, weights[i].x, weights[i].y);
      mma(sums, {x[i].z, 0, x[i].w, 0}, weights[i].z, weights[i].w);
    }
  }
  __shared__ float all[kWarps][64];  // [warps, tokens * outputs]
  all[warp][2 * lane] = sums[0], all[warp][2 * lane + 1] = sums[1];
  __syncthreads();
  const int row = 8 * blockIdx.y + threadIdx.x / 8, column = 8 * blockIdx.x + threadIdx.x % 8;
  if (threadIdx.x >= 64 || row >= p.x.rows || column >= p.weight.rows) return;
  float sum = 0;
  for (const auto& of_warp : all) sum += of_warp[threadIdx.x];
  static_cast<float*>(p.out)[row * p.weight.rows + column] = sum;
}

dim3 grid_of(const GemmParams& p) {
  return dim3(ceil_div(p.weight.rows, 8), ceil_div(p.x.rows, 8));
}

}  // namespace

bool is_narrow(const GemmParams& p) {
  return p.out_is_float && !p.bias && grid_of(p).x * grid_of(p).y <= 2 * num_sms();
}

void narrow_gemm(const GemmParams& p) {
  require_multiple_of_8(p.weight.columns);
  leave_smem_for_others<narrow_gemm_kernel>();
  launch(narrow_gemm_kernel, grid_of(p), 32 * kWarps, p);
}

}  // namespace tandem
