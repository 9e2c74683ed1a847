// Matmul for a few tokens, which is bound by how fast the weights stream in.
//
// A thread block takes 32 outputs. Its first eight warps load their weights and the tokens into
// shared memory, 256 inputs at a time, and prefetch the first weights while earlier kernels still
// run.
//
// Each other warp sums 16 outputs for 8 tokens over all the inputs in order. cuBLASLt does the same
// without split-K, so the two give the same bits.
#include "skinny_gemm.cuh"
#include "tiles.cuh"

namespace tandem {
namespace {

constexpr int kOutputs = 32, kInputs = 256, kLoaders = 8;
// Two blocks, or this kernel and the next, share an SM. Most GPUs allow a block only 99 KB.
constexpr int kSharedBytes = (TANDEM_ARCH == 90 ? 100 : 99) << 10;

template <int Tokens>
struct Shape {
  static constexpr int kThreads = 32 * (kLoaders + Tokens / 4);
  static constexpr int kRows = kOutputs + Tokens;  // of a tile: weights, then tokens
  static constexpr int kTileVecs = kRows * kInputs / 8;
  static constexpr int kStages = kSharedBytes / (kTileVecs * sizeof(Bf16x8));
};

__device__ Matrix rows_from(Matrix all, int first) {
  return {all.data + int64_t{first} * all.columns, all.rows - first, all.columns};
}

// As `copy_async`. L2 evicts these first, and so keeps activations and code.
__device__ void copy_weights_async(void* target, const void* source, bool wanted) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0; "
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, policy; }"
      :
      : "r"(shared_address(target)), "l"(source), "r"(wanted ? 16 : 0)
      : "memory");
}

// Starts copying `Count` rows of `from` into a tile, from its row `at` on. A lane takes a vec.
// Rows that `from` lacks stay as they are, and so spoil only sums that are not written.
template <class S, int Count>
__device__ void fetch(Bf16x8* tile, int at, Matrix from, int first_column) {
  if (first_column >= from.columns) return;
  const int warp = threadIdx.x / 32, vec = threadIdx.x % 32, column = first_column + 8 * vec;
  const bool exists = column < from.columns;
  Bf16x8* target = tile + tile_index<S::kRows>(at + warp, vec);
#pragma unroll
  for (int row = 0; row < Count; row += kLoaders) {
    const Bf16* source = from.data + ((row + warp) * from.columns + (exists ? column : 0));
    if (row + warp >= from.rows) continue;
    at ? copy_async(target + 8 * row, source, exists)
       : copy_weights_async(target + 8 * row, source, exists);
  }
}

template <class S>
__device__ void accumulate(float (&sums)[4], const Bf16x8* tile, int output, int token) {
  const int lane = threadIdx.x % 32;
  uint32_t weights[kInputs / 16][4], x[kInputs / 32][4];
#pragma unroll
  for (int k = 0; k < kInputs / 16; ++k) {
    const int own_token = kOutputs + token + lane % 8, own_output = output + lane % 16;
    if (k % 2 == 0) {
      ldmatrix<false>(x[k / 2], tile + tile_index<S::kRows>(own_token, 2 * k + lane / 8));
    }
    ldmatrix<false>(weights[k], tile + tile_index<S::kRows>(own_output, 2 * k + lane / 16));
    mma(sums, weights[k], x[k / 2][k % 2 * 2], x[k / 2][k % 2 * 2 + 1]);
  }
}

template <int Tokens>
__global__ void __launch_bounds__(Shape<Tokens>::kThreads, 2)
    skinny_gemm_kernel(const GemmParams p) {
  using S = Shape<Tokens>;
  extern __shared__ Bf16x8 shared[];
  const int first = blockIdx.x * kOutputs, warp = threadIdx.x / 32 - kLoaders;
  const int first_token = blockIdx.y * Tokens;
  const int lane = threadIdx.x % 32, output = warp % 2 * 16, token = warp / 2 * 8;
  const bool loads = warp < 0;
  const Matrix weights = rows_from(p.weight, first), x = rows_from(p.x, first_token);
  const auto tile = [&](int chunk) { return shared + chunk % S::kStages * S::kTileVecs; };
  const auto fetch_weights = [&](int chunk) {
    fetch<S, kOutputs>(tile(chunk), 0, weights, chunk * kInputs);
  };
  const auto fetch_tokens = [&](int chunk) {
    fetch<S, Tokens>(tile(chunk), kOutputs, x, chunk * kInputs);
    commit_copy_group();
  };
  for (int chunk = 0; loads && chunk < S::kStages - 1; ++chunk) fetch_weights(chunk);
  wait_for_prior_kernels();
  for (int chunk = 0; loads && chunk < S::kStages - 1; ++chunk) fetch_tokens(chunk);

  float sums[4] = {};
  for (int chunk = 0; chunk * kInputs < weights.columns; ++chunk) {
    wait_copy_groups<S::kStages - 2>();
    __syncthreads();  // this chunk has landed, and the one before is summed
    if (loads) {
      fetch_weights(chunk + S::kStages - 1);
      fetch_tokens(chunk + S::kStages - 1);
    } else {
      accumulate<S>(sums, tile(chunk), output, token);
    }
  }
  if (loads) return;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = first + output + lane / 4 + i / 2 * 8;
    const int64_t own_token = first_token + token + lane % 4 * 2 + i % 2;
    const int64_t at = own_token * p.weight.rows + row;
    if (row >= p.weight.rows || own_token >= p.x.rows) continue;
    if (p.out_is_float) {
      static_cast<float*>(p.out)[at] = sums[i];
    } else {
      static_cast<Bf16*>(p.out)[at] = to_act(p.bias ? sums[i] + to_float(p.bias[row]) : sums[i]);
    }
  }
}

template <int Tokens>
void run(const GemmParams& p) {
  using S = Shape<Tokens>;
  constexpr int kBytes = S::kStages * S::kTileVecs * sizeof(Bf16x8);
  const dim3 grid(ceil_div(p.weight.rows, kOutputs), ceil_div(p.x.rows, Tokens));
  launch_with_large_smem<skinny_gemm_kernel<Tokens>, kBytes>(grid, S::kThreads, p);
}

}  // namespace

void skinny_gemm(const GemmParams& p) {
  require_multiple_of_8(p.weight.columns);
  p.x.rows <= 8 ? run<8>(p) : p.x.rows <= 16 ? run<16>(p) : run<32>(p);
}

}  // namespace tandem
