// The inner loops of quant_gemm_kernel: a warp multiplies one stage into its sums.
#pragma once

#include "quant_gemm_dequantize.cuh"
#include "quant_gemm_tiles.cuh"

namespace tandem {

// Loads two steps of eight tokens.
template <int Tokens>
__device__ void load_tokens(uint32_t (&x)[4], const Bf16x8* tile, int eight, int step) {
  const int lane = threadIdx.x % 32, token = 8 * eight + lane % 8;
  ldmatrix<false>(x, tile + tile_index<Tokens>(token, 2 * step + lane / 8));
}

template <int Tokens, class W>
__device__ void accumulate(Sums<Tokens>& sums, const Dequantizer<W>& dequantize,
                           const Bf16x8* tile) {
#pragma unroll
  for (int step = 0; step < 4; step += 2) {
    uint32_t a[2][2][4], x[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) dequantize(a[i / 2][i % 2], step + i / 2, i % 2);
#pragma unroll
    for (int eight = 0; eight < Tokens / 8; ++eight) {
      load_tokens<Tokens>(x, tile, eight, step);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        mma(sums[i % 2][eight], a[i / 2][i % 2], x[i / 2 * 2], x[i / 2 * 2 + 1]);
      }
    }
  }
}

// For Ada's FP8 tensor cores.
template <int Tokens, class W>
__device__ void accumulate_fp8(Sums<Tokens>& sums, const Dequantizer<W>& dequantize,
                               const Bf16x8* tile) {
  uint32_t a[4][2][4], x[4];
#pragma unroll
  for (int i = 0; i < 8; ++i) dequantize(a[i / 2][i % 2], i / 2, i % 2);
#pragma unroll
  for (int eight = 0; eight < Tokens / 8; ++eight) {
    float unscaled[2][4] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int step = i / 2;
      if (i % 4 == 0) load_tokens<Tokens>(x, tile, eight, step);
      mma_fp8(unscaled[i % 2], a[step][i % 2], x[step % 2 * 2], x[step % 2 * 2 + 1]);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float& sum = sums[i / 4][eight][i % 4];
      sum = fmaf(unscaled[i / 4][i % 4], dequantize.fp8_scale(i / 2), sum);
    }
  }
}

// Leaves the first warp with the total, added in a fixed order.
template <int Tokens, int Warps>
__device__ void reduce_across_warps(Sums<Tokens>& sums, float4* shared) {
  constexpr int kEights = Tokens / 8, kThreads = 32 * Warps;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 2 * kEights; ++i) {
    const float (&own)[4] = sums[i % 2][i / 2];
    shared[i * kThreads + threadIdx.x] = {own[0], own[1], own[2], own[3]};
  }
  __syncthreads();
  if (threadIdx.x >= 32) return;
#pragma unroll
  for (int i = 0; i < 2 * kEights; ++i) {
    float (&own)[4] = sums[i % 2][i / 2];
    for (int warp = 1; warp < Warps; ++warp) {
      const float4 more = shared[i * kThreads + 32 * warp + threadIdx.x];
      own[0] += more.x, own[1] += more.y, own[2] += more.z, own[3] += more.w;
    }
  }
}

}  // namespace tandem
