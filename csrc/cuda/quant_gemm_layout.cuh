// The layout of quantized weights on a GPU. A matrix is cut into tiles of 32 outputs and 64 inputs,
// stored along the inputs first. A tile is in the order that the tensor cores want, so a lane loads
// its own weights and dequantizes them in registers.
#pragma once

#include "../quant_gemm.h"
#include "launch.cuh"

namespace tandem {

constexpr int kWeightTileRows = 32;

// A lane has four outputs, from lane / 4 * 4 on: two in each half. For every step of 16 inputs and
// each half it has four pairs of neighbouring inputs, in which the two outputs alternate. Integers
// are stored with half their range added.
template <int Bits>
struct WeightTile {
  uint4 words[Bits / 2][32];  // [.., lane]
  Bf16 scales[kWeightTileRows];
};

template <>
struct WeightTile<16> {
  uint4 words[8][32];
};

// Where weight i of a pair starts in the lane's words. At 4 bits, a shift and a mask leave the pair
// in the two halves of a word.
template <int Bits>
__device__ constexpr int first_bit(int step, int half, int pair, int i) {
  return 8 * Bits * (2 * step + half) + (Bits == 4 ? 4 * pair + 16 * i : Bits * (2 * pair + i));
}

// A lane's view of a weight tile in shared memory.
template <int Bits>
class Dequantizer {
 public:
  static constexpr uint32_t kBias = 0x43084308;  // 136 twice

  __device__ explicit Dequantizer(const WeightTile<Bits>& weight_tile) : weight_tile_(weight_tile) {
    if constexpr (Bits < 16) {
      scales_ = reinterpret_cast<const uint2*>(weight_tile.scales)[threadIdx.x % 32 / 4];
    }
  }

  // The weights as the operand `a` of `mma`.
  __device__ void operator()(uint32_t (&a)[4], int step, int half) const {
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      if constexpr (Bits == 16) {
        a[pair] = word(step, half, pair);
      } else if constexpr (Bits == 8) {
        a[pair] =
            as_word(__floats2bfloat162_rn(byte(step, half, pair, 0), byte(step, half, pair, 1)));
      } else {
        const uint32_t both = __byte_perm(scales(half), 0, pair % 2 ? 0x3232 : 0x1010);
        a[pair] = as_word(
            __hmul2(__hsub2(as_pair(biased(step, half, pair)), as_pair(kBias)), as_pair(both)));
      }
    }
  }

  // A pair of 4-bit integers as bfloat16, each plus 136. They go into the mantissa of 128, where
  // one step is worth 1.
  __device__ uint32_t biased(int step, int half, int pair) const {
    uint32_t bits = word(step, half, pair) >> 4 * pair;
    asm("lop3.b32 %0, %0, 0x000f000f, 0x43004300, 0xea;" : "+r"(bits));  // (a & b) | c
    return bits;
  }

  __device__ float scale(int half, int output) const {
    return __uint_as_float(output ? scales(half) & 0xffff0000 : scales(half) << 16);
  }

 private:
  static __device__ __nv_bfloat162 as_pair(uint32_t x) {
    return reinterpret_cast<__nv_bfloat162&>(x);
  }
  static __device__ uint32_t as_word(__nv_bfloat162 x) { return reinterpret_cast<uint32_t&>(x); }

  __device__ uint32_t scales(int half) const { return half ? scales_.y : scales_.x; }

  __device__ uint32_t word(int step, int half, int pair) const {
    const int index = first_bit<Bits>(step, half, pair, 0) / 32;
    const uint4 four = weight_tile_.words[index / 4][threadIdx.x % 32];
    return index % 4 == 0 ? four.x : index % 4 == 1 ? four.y : index % 4 == 2 ? four.z : four.w;
  }

  // The byte goes into the mantissa of the float32 32,768, where one step is worth 1.
  __device__ float byte(int step, int half, int pair, int i) const {
    const int selector = 0x7404 | (pair % 2 * 2 + i) << 4;
    const float biased = __uint_as_float(__byte_perm(word(step, half, pair), 0x47000000, selector));
    return fmaf(biased, scale(half, pair % 2), -(32768 + 128) * scale(half, pair % 2));
  }

  const WeightTile<Bits>& weight_tile_;
  uint2 scales_;
};

// Calls `visit` with the number of bits as a type.
template <class Visit>
auto dispatch_bits(int bits, Visit visit) {
  return bits == 4   ? visit(std::integral_constant<int, 4>{})
         : bits == 8 ? visit(std::integral_constant<int, 8>{})
                     : visit(std::integral_constant<int, 16>{});
}

}  // namespace tandem
