// Turns the codes of a stage in shared memory into operands for the tensor cores. Conversion
// instructions are slow, so the codes' bits are moved into those of a bfloat16 instead.
#pragma once

#include "quant_gemm_layout.cuh"

namespace tandem {

// A lane's view of W, a StageWeights. A stage has four steps, each for 32 bytes of inputs.
template <class W>
class Dequantizer {
 public:
  __device__ Dequantizer(const typename W::Codes& codes, const typename W::Groups& groups,
                         const WeightLayout& layout)
      : shared_(codes) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; !kIsOperand && i < kVecs; ++i) codes_[i] = codes[i][lane];
#pragma unroll
    for (int i = 0; i < W::kMaxGroups; ++i) {
      const int own = 8 * (kTileInputs / W::kMaxGroups * i >> layout.group_shift) + lane / 4;
      if constexpr (W::kElement == Element::kFp4) {
        const uint2 four = reinterpret_cast<const uint2*>(groups)[own];
        groups_[i] = {four.x, four.x, four.y, four.y};
      } else if (W::kElement == Element::kFp8 && !layout.groups) {
        groups_[i] = {kOne, kOne, kOne, kOne};
      } else {
        groups_[i] = groups[own];
      }
    }
  }

  // The weights as the operand `a` of `mma`. FP8 ones that meet FP8 inputs are not scaled.
  __device__ void operator()(uint32_t (&a)[4], int step, int half) const {
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      if constexpr (kIsOperand) {
        a[pair] = pick(shared_[2 * step + half][threadIdx.x % 32], pair);
      } else {
        const Pair weights = scaled(step, half, pair);
        a[pair] = reinterpret_cast<const uint32_t&>(weights);
      }
    }
  }

  // A pair of 4-bit codes as bfloat16, each plus 128. They go into its mantissa, where one step is
  // worth 1.
  __device__ uint32_t biased(int step, int half, int pair) const {
    return mask_into(codes(step, half, pair), 0x000f000f, k128);
  }

  // What one of the lane's rows stores for the step's group. At FP4 it is with its neighbour's.
  __device__ uint32_t group(int step, int row) const {
    return pick(groups_[step * W::kMaxGroups / 4], row);
  }

  __device__ float fp8_scale(int row) const { return __uint_as_float(group(0, row)); }

 private:
  using Pair = __nv_bfloat162;
  static constexpr uint32_t k128 = 0x43004300, k136 = 0x43084308, kTwoTo126 = 0x7e807e80;
  static constexpr uint32_t kOne = 0x3f800000;
  static constexpr bool kIsOperand = W::kFp8Inputs || W::kBits == 16;  // as it is stored
  static constexpr int kVecs = sizeof(typename W::Codes) / 512;

  __device__ Pair scaled(int step, int half, int pair) const {
    const int row = 2 * half + pair % 2;
    const uint32_t bits = codes(step, half, pair);
    if constexpr (W::kElement == Element::kFp8) {
      // Exponent and mantissa at the low end of bfloat16's give 2^-120 of the value.
      const uint32_t both = word_of(step, half, pair);
      const uint32_t signs = (pair / 2 ? both : both << 8) & 0x80008000;
      const uint32_t small = mask_into(pair / 2 ? both >> 4 : both << 4, 0x07f007f0, signs);
      return __hmul2(as_pair(small), __float2bfloat162_rn(fp8_scale(row) * 0x1p120f));
    } else if constexpr (W::kElement == Element::kFp4) {
      // Likewise 2^-126. The product has one copy of the code for the sign, and one for the rest.
      const Pair small = as_pair((bits & 0x000f000f) * 0x1040 & 0x81c081c0);
      const Pair scales = as_pair(group(step, row));
      return __hmul2(__hmul2(small, as_pair(kTwoTo126)),
                     row % 2 ? __high2bfloat162(scales) : __low2bfloat162(scales));
    } else {
      // Under the exponent of 128, a byte's low bits add themselves, and its sign bit makes 256.
      const Pair centered = W::kBits == 4
                                ? __hsub2(as_pair(biased(step, half, pair)), as_pair(k136))
                                : __hsub2(as_pair(mask_into(bits, 0x007f007f, k128)),
                                          as_pair(mask_into(bits, 0x00800080, k128)));
      const Pair scale_and_offset = as_pair(group(step, row));
      return __hfma2(centered, __low2bfloat162(scale_and_offset),
                     __high2bfloat162(scale_and_offset));
    }
  }

  // A pair's codes at the low ends of a word's halves, with others above them.
  __device__ uint32_t codes(int step, int half, int pair) const {
    return word_of(step, half, pair) >> first_bit(W::kBits, step, half, pair, 0) % 32;
  }
  __device__ uint32_t word_of(int step, int half, int pair) const {
    const int index = first_bit(W::kBits, step, half, pair, 0) / 32;
    return pick(codes_[index / 4], index % 4);
  }

  static __device__ uint32_t pick(const uint4 four, int i) {
    return i == 0 ? four.x : i == 1 ? four.y : i == 2 ? four.z : four.w;
  }
  static __device__ uint32_t mask_into(uint32_t bits, uint32_t mask, uint32_t rest) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(rest));  // a & b | c
    return bits;
  }
  static __device__ Pair as_pair(uint32_t x) { return reinterpret_cast<Pair&>(x); }

  const typename W::Codes& shared_;
  uint4 codes_[kVecs], groups_[W::kMaxGroups];
};

}  // namespace tandem
