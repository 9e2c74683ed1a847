// The inner loops of quant_gemm_kernel: a warp multiplies one weight tile into its sums. T is a
// Tiling.
#pragma once

#include "hopper.cuh"
#include "quant_gemm_layout.cuh"

namespace tandem {

// Loads two steps of eight tokens.
template <int Tokens>
__device__ void load_tokens(uint32_t (&x)[4], const Bf16x8* tile, int eight, int step) {
  const int lane = threadIdx.x % 32, token = (8 * eight + lane % 8) % Tokens;
  ldmatrix<false>(x, tile + tile_index<Tokens>(token, 2 * step + lane / 8));
}

template <class T>
__device__ void accumulate(typename T::Sums& sums, Dequantizer<T::kBits> dequantize,
                           const Bf16x8* tile) {
#pragma unroll
  for (int step = 0; step < kQuantGroupSize / 16; step += 2) {
    uint32_t a[2][2][4], x[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) dequantize(a[i / 2][i % 2], step + i / 2, i % 2);
#pragma unroll
    for (int eight = 0; eight < (T::kTokens + 7) / 8; ++eight) {
      load_tokens<T::kTokens>(x, tile, eight, step);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        mma(sums[i % 2][eight], a[i / 2][i % 2], x[i / 2 * 2], x[i / 2 * 2 + 1]);
      }
    }
  }
}

// At 4 bits dequantizing is hardly faster than memory. A few tokens have fewer sums than the tile
// has weights, so the bias and the scale are applied to the sums instead.
template <class T>
__device__ void accumulate_biased(typename T::Sums& sums, Dequantizer<4> dequantize,
                                  const Bf16x8* tile) {
  constexpr uint32_t kBias = Dequantizer<4>::kBias;
#pragma unroll
  for (int eight = 0; eight < (T::kTokens + 7) / 8; ++eight) {
    float biased[2][4] = {}, excess[4] = {};
    uint32_t x[4];
#pragma unroll
    for (int step = 0; step < kQuantGroupSize / 16; ++step) {
      if (step % 2 == 0) load_tokens<T::kTokens>(x, tile, eight, step);
      const uint32_t b0 = x[step % 2 * 2], b1 = x[step % 2 * 2 + 1];
      mma(excess, {kBias, kBias, kBias, kBias}, b0, b1);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto pair = [&](int i) { return dequantize.biased(step, half, i); };
        mma(biased[half], {pair(0), pair(1), pair(2), pair(3)}, b0, b1);
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int half = i / 4, own = i % 4;
      sums[half][eight][own] += (biased[half][own] - excess[own]) * dequantize.scale(half, own / 2);
    }
  }
}

// Dequantizes each step while the tensor cores work on the one before. The last is left running.
template <class T>
__device__ void start_accumulating(typename T::Sums& sums, Dequantizer<T::kBits> dequantize,
                                   const Bf16x8* tile) {
  const uint64_t x = smem_descriptor<T::kTokens>(tile);
#pragma unroll
  for (int step = 0; step < kQuantGroupSize / 16; ++step) {
    uint32_t a[2][4];
    dequantize(a[0], step, 0), dequantize(a[1], step, 1);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    wgmma<false>(sums[0], a[0], x + 2 * step, true);
    wgmma<false>(sums[1], a[1], x + 2 * step, true);
    wgmma_commit();
    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
  }
}

// Leaves the first warp with the total, added in a fixed order.
template <class T>
__device__ void reduce_across_warps(typename T::Sums& sums, float4* shared) {
  constexpr int kEights = (T::kTokens + 7) / 8, kThreads = 32 * T::kWarps;
  static_assert(kThreads * sizeof sums <= sizeof(typename T::Ring));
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
    for (int warp = 1; warp < T::kWarps; ++warp) {
      const float4 more = shared[i * kThreads + 32 * warp + threadIdx.x];
      own[0] += more.x, own[1] += more.y, own[2] += more.z, own[3] += more.w;
    }
  }
}

}  // namespace tandem
