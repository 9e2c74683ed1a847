// The matrix products of gated_delta_scan.cu: four warps' operands in registers, times a tile of
// 64 rows in shared memory. Hopper runs them in the background, and other GPUs at once.
#pragma once

#include "gated_delta_chunks.cuh"
#if TANDEM_ARCH == 90
#include "hopper.cuh"
#endif

namespace tandem {

// A warp's 16 rows of 16 * Steps values, which are float16 or else bfloat16.
template <int Steps, bool IsHalf = false>
struct Operand {
  uint32_t at[Steps][4];

  // Rounds sums. change(tile of 8 columns, half of the rows, pair) may alter each pair first.
  template <class Change>
  __device__ Operand(const float (&c)[2 * Steps][4], Change change) {
#pragma unroll
    for (int i = 0; i < 4 * Steps; ++i) {
      const float* pair = &c[i / 2][i % 2 * 2];
      const float2 x = change(i / 2, i % 2, float2{pair[0], pair[1]});
      at[i / 4][i % 4] = IsHalf ? pack_half2(x.x, x.y) : pack_bf16x2(x.x, x.y);
    }
#if TANDEM_ARCH == 90
    fence_registers(at);
#endif
  }

  __device__ explicit Operand(const float (&c)[2 * Steps][4])
      : Operand(c, [](int, int, float2 x) { return x; }) {}
};

#if TANDEM_ARCH == 90

// Like `wgmma`, for float16.
template <bool BHasRowsOfN>
__device__ inline void wgmma_half(float (&c)[8][4], const uint32_t (&a)[4], uint64_t b,
                                  bool is_added) {
  TANDEM_WGMMA_OF("64k16.f32.f16.f16", TANDEM_FIRST_32, "{%32,%33,%34,%35}", ", %38", 36, 37,
                  TANDEM_IN_REGISTERS, TANDEM_32(0));
}

// Starts c = a b^T, or with `IsPlain` c = a b. It may be added to c.
template <bool IsPlain = false, int Vecs, int Steps, bool IsHalf>
__device__ inline void multiply(float (&c)[Vecs][4], const Operand<Steps, IsHalf>& a,
                                const Bf16x8* b, bool is_added) {
  const uint64_t descriptor = smem_descriptor<kChunk>(b);
  wgmma_fence(c);
#pragma unroll
  for (int s = 0; s < Steps; ++s) {
    const int skipped = IsPlain ? tile_index<kChunk>(16 * s, 0) : tile_index<kChunk>(0, 2 * s);
    if constexpr (IsHalf) {
      wgmma_half<IsPlain>(c, a.at[s], descriptor + skipped, is_added || s > 0);
    } else {
      wgmma<IsPlain>(c, a.at[s], descriptor + skipped, is_added || s > 0);
    }
  }
  wgmma_commit();
}

// Until `c` is complete, and at most `Pending` later products are not.
template <int Pending, int Vecs>
__device__ inline void wait_for(float (&c)[Vecs][4]) {
  wgmma_wait<Pending>(c);
}

#else

template <bool IsPlain = false, int Vecs, int Steps, bool IsHalf>
__device__ inline void multiply(float (&c)[Vecs][4], const Operand<Steps, IsHalf>& a,
                                const Bf16x8* b, bool is_added) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 4 * Vecs; ++i) c[i / 4][i % 4] = is_added ? c[i / 4][i % 4] : 0;
#pragma unroll
  for (int i = 0; i < Steps * Vecs / 2; ++i) {
    const int s = i / (Vecs / 2), n = i % (Vecs / 2);
    const int row = 16 * (IsPlain ? s : n) + lane % 16, vec = 2 * (IsPlain ? n : s) + lane / 16;
    uint32_t m[4];
    ldmatrix<IsPlain>(m, b + tile_index<kChunk>(row, vec));
    mma_of<IsHalf>(c[2 * n], a.at[s], m[0], m[IsPlain ? 1 : 2]);
    mma_of<IsHalf>(c[2 * n + 1], a.at[s], m[IsPlain ? 2 : 1], m[3]);
  }
}

template <int Pending, int Vecs>
__device__ inline void wait_for(float (&)[Vecs][4]) {}

#endif

}  // namespace tandem
