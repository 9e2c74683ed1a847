// The two halves of a folded RMSNorm (see FoldedNorm). All kernels use these, so that a token has
// the same bits whichever of them runs.
#pragma once

#include "launch.cuh"

namespace tandem {

constexpr int kSquaresVecs = kSquaresColumns / 8;

__device__ inline void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// One instruction for each value.
__device__ inline F32x8 to_floats(Bf16x8 vec) {
  const uint4 words = bit_cast<uint4>(vec);
  const uint32_t pairs[] = {words.x, words.y, words.z, words.w};
  F32x8 out;
  for (int j = 0; j < 8; ++j) {
    out.at[j] = __uint_as_float(j % 2 ? pairs[j / 2] & 0xffff0000 : pairs[j / 2] << 16);
  }
  return out;
}

// Adds `delta` to a vec of the residual, and stores that and its product with the norm's weights.
// Returns its sum of squares. A group's vecs are then added up as by `warp_sum<kSquaresVecs>`.
__device__ inline float fold_vec(const FoldedNorm& fold, int64_t at, F32x8 x, Bf16x8 delta,
                                 Bf16x8 weights, bool has_delta = true) {
  float squares = 0;
  const F32x8 added = to_floats(delta);
  F32x8 weighted = to_floats(weights);
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    x.at[j] += added.at[j];
    squares = fmaf(x.at[j], x.at[j], squares);
    weighted.at[j] = x.at[j] * (weighted.at[j] + fold.norm.offset);
  }
  if (has_delta) as_vecs(fold.norm.residual)[at] = x;
  as_vecs(fold.out)[at] = to_act(weighted);
  return squares;
}

// Four neighbouring lanes work out one token's scale. All lanes of a warp must call it.
__device__ inline float token_scale(const TokenScales& scales, int64_t token) {
  if (!scales.squares) return 1;
  constexpr int kAtOnce = 16;
  const int groups = ceil_div(scales.width, kSquaresColumns);
  const float* own = scales.squares + token * groups;
  float sum = 0;
#pragma unroll 1
  for (int first = threadIdx.x % 4; first < groups; first += 4 * kAtOnce) {
    float parts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) parts[i] = first + 4 * i < groups ? own[first + 4 * i] : 0;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) sum += parts[i];
  }
  return rsqrtf(fmaf(warp_sum<4>(sum), scales.inverse_width, scales.eps));
}

// The same by one thread.
__device__ inline float thread_token_scale(const TokenScales& scales, int64_t token) {
  if (!scales.squares) return 1;
  constexpr int kAtOnce = 32;
  const int groups = ceil_div(scales.width, kSquaresColumns);
  const float* own = scales.squares + token * groups;
  float sums[4] = {};
#pragma unroll 1
  for (int first = 0; first < groups; first += kAtOnce) {
    float parts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) parts[i] = first + i < groups ? own[first + i] : 0;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) sums[i % 4] += parts[i];
  }
  const float sum = (sums[0] + sums[2]) + (sums[1] + sums[3]);
  return rsqrtf(fmaf(sum, scales.inverse_width, scales.eps));
}

// The same for a thread block with one token. All its threads must call it, once.
__device__ inline float block_token_scale(const TokenScales& scales, int64_t token) {
  if (!scales.squares) return 1;
  __shared__ float shared;
  if (threadIdx.x < 32) {
    const float scale = token_scale(scales, token);
    if (threadIdx.x == 0) shared = scale;
  }
  __syncthreads();
  return shared;
}

template <bool IsSwiglu>
__device__ Bf16x8 gate_vec(const GatedActivation& activation, float scale, Bf16x8 gate, Bf16x8 up) {
  F32x8 out = to_floats(gate);
  const F32x8 ups = to_floats(up);
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    const float g = __fmul_rn(out.at[j], scale), u = __fmul_rn(ups.at[j], scale);
    out.at[j] = IsSwiglu ? swiglu_of(g, u) : gated(activation, g, u);
  }
  return to_act(out);
}

}  // namespace tandem
