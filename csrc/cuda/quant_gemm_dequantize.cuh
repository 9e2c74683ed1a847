// Turns the codes of a stage in shared memory into operands for the tensor cores.
#pragma once

#include "quant_gemm_layout.cuh"
#include "tiles.cuh"

namespace tandem {

// Of the lane's four rows.
__device__ inline float4 load_fp8_scales(const uint4* groups, const WeightLayout& layout) {
  return layout.groups ? reinterpret_cast<const float4*>(groups)[threadIdx.x % 32 / 4]
                       : float4{1, 1, 1, 1};
}

// A lane's view of W, a StageWeights. A stage has four steps, each for 32 bytes of inputs.
template <class W>
class Dequantizer {
 public:
  __device__ Dequantizer(const Bf16x8* tiles, const typename W::Groups& groups,
                         const WeightLayout& layout) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kVecs; ++i) ldmatrix<false>(words_[i], tiles + 32 * i + lane);
#pragma unroll
    for (int i = 0; i < W::kMaxGroups; ++i) {
      const int own = 8 * (kTileInputs / W::kMaxGroups * i >> layout.group_shift) + lane / 4;
      if constexpr (W::kElement == Element::kFp4) {
        const uint2 four = reinterpret_cast<const uint2*>(groups)[own];
        groups_[i] = {four.x, four.x, four.y, four.y};
      } else if constexpr (W::kElement == Element::kFp8) {
        reinterpret_cast<float4&>(groups_[i]) = load_fp8_scales(groups, layout);
      } else {
        groups_[i] = groups[own];
      }
    }
  }

  // The weights as the operand `a` of `mma`. FP8 ones that meet FP8 inputs are not scaled.
  __device__ void operator()(uint32_t (&a)[4], int step, int half) const {
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      if constexpr (W::kFp8Inputs) {
        a[pair] = words_[step / 2 * 4 + pair % 2 * 2 + half][step % 2 * 2 + pair / 2];
      } else if constexpr (W::kBits == 16) {
        a[pair] = word_of(step, half, pair);
      } else {
        const Pair weights = scaled(step, half, pair);
        a[pair] = reinterpret_cast<const uint32_t&>(weights);
      }
    }
  }

  __device__ float fp8_scale(int row) const { return __uint_as_float(pick(groups_[0], row)); }

 private:
  using Pair = __nv_bfloat162;
  static constexpr int kVecs = W::kTiles * W::kBits / 2;

  __device__ Pair scaled(int step, int half, int pair) const {
    const int row = 2 * half + pair % 2;
    const uint32_t word = word_of(step, half, pair);
    const Pair group = as_pair(pick(groups_[step * W::kMaxGroups / 4], row));
    if constexpr (W::kElement == Element::kFp8) {
      const uint32_t signs = (pair / 2 ? word : word << 8) & 0x80008000;
      const uint32_t sizes = (pair / 2 ? word >> 4 : word << 4) & 0x07f007f0;
      return __hmul2(as_pair(signs | sizes), __float2bfloat162_rn(fp8_scale(row) * 0x1p120f));
    } else if constexpr (W::kElement == Element::kFp4) {
      const Pair tiny = as_pair(unpack_fp4(word, pair));
      return __hmul2(tiny, row % 2 ? __high2bfloat162(group) : __low2bfloat162(group));
    } else {
      // Up to 255, a bfloat16 is in proportion to its bits.
      const uint32_t codes = W::kBits == 8 ? __byte_perm(word, 0, pair / 2 ? 0x4341 : 0x4240)
                                           : word >> pair / 2 * 8 & 0x000f000f << pair % 2 * 4;
      return __hfma2(as_pair(codes), __low2bfloat162(group), __high2bfloat162(group));
    }
  }

  __device__ uint32_t word_of(int step, int half, int pair) const {
    const int index = first_bit(W::kBits, step, half, pair, 0) / 32;
    return words_[index / 4][index % 4];
  }

  static __device__ uint32_t pick(const uint4 four, int i) {
    return i == 0 ? four.x : i == 1 ? four.y : i == 2 ? four.z : four.w;
  }
  static __device__ Pair as_pair(uint32_t x) { return reinterpret_cast<Pair&>(x); }

  uint32_t words_[kVecs][4];
  uint4 groups_[W::kMaxGroups];
};

}  // namespace tandem
