// The layout of packed weights on a GPU. A matrix is cut into strips of 32 rows, and a strip into
// tiles of 64 inputs. A tile is in the order that the tensor cores want, so a lane loads its own
// weights and dequantizes them in registers. After the tiles come the groups' scales, strip by
// strip, and then the rows' scales.
//
// A gated matrix has each row of the gate just before its row of the other half.
#pragma once

#include <type_traits>

#include "../quant_gemm.h"
#include "launch.cuh"

namespace tandem {

constexpr int kStripRows = 32, kTileInputs = 64;

HOST_DEVICE constexpr int bits_of(Element element) {
  return element == Element::kBf16                               ? 16
         : element == Element::kInt8 || element == Element::kFp8 ? 8
                                                                 : 4;
}

// Conversion instructions are slow, so a code's bits are moved to the low end of a bfloat16. There
// they stand for a tiny multiple of its value, and the group's scale is stored larger to match. It
// would overflow if it made up for all, so integers and FP4 leave this much to the row's scale.
constexpr float kRowFactor = 0x1p32f;

// What a row stores for each group. FP8 has a float, FP4 a bfloat16, and integers have this.
struct alignas(4) IntegerGroup {
  Bf16 scale, offset;
};

HOST_DEVICE constexpr int group_bytes(Element element) {
  return kStripRows * (element == Element::kFp4 ? sizeof(Bf16) : sizeof(float));
}

struct WeightLayout {
  int strips, tiles, groups;          // the last two for each strip
  int group_shift;                    // log2 of the group size
  int64_t scales, row_scales, bytes;  // where these start, and where the matrix ends

  explicit WeightLayout(const MatrixShape& shape) {
    const auto [element, group_size] = shape.format;
    strips = ceil_div(shape.rows, kStripRows);
    tiles = ceil_div(shape.columns, kTileInputs);
    if (element == Element::kFp8) tiles += tiles % 2;  // FP8 inputs go through two at a time
    groups = shape.format.groups(tiles * kTileInputs);
    group_shift = group_size ? __builtin_ctz(group_size) : 30;
    scales = int64_t{strips} * tiles * kStripRows * kTileInputs * bits_of(element) / 8;
    row_scales = scales + int64_t{strips} * groups * group_bytes(element);
    bytes = row_scales + strips * kStripRows * sizeof(float);
  }
};

// The row of the plain matrix that is stored as `row`.
__device__ inline int plain_row(const MatrixShape& shape, int row) {
  return shape.is_gated ? row / 2 + row % 2 * shape.outputs() : row;
}

// A tile is [2 * bits, lanes] of 32-bit words. A lane has four rows, from lane / 4 * 4 on: two in
// each half. For every step of 16 inputs and each half it has four pairs of neighbouring inputs, in
// which the two rows alternate. This is where weight i of a pair starts in the lane's words.
//
// A shift and a mask leave a pair in the two halves of a word. From 8 bits on a word has one row's
// codes, and the lanes' words are one of wgmma's core matrices, so it can read the tile as it lies.
// FP8 inputs must then be in `fp8_input_order`.
HOST_DEVICE constexpr int first_bit(int bits, int step, int half, int pair, int i) {
  if (bits == 4) return 32 * (2 * step + half) + 4 * pair + 16 * i;
  return 16 * bits * (pair % 2 * 2 + half) + 4 * bits * step + (bits == 8 ? 8 : 32) * (pair / 2) +
         16 * i;
}

// FP4 is the exception: its four pairs share a word in another way. A code's sign and its other
// three bits must end up at kFp4Bits of a bfloat16. Three pairs lie there but for a shift. The last
// has the bits that are left, and a product spreads their 16 values over the 16 codes.
constexpr uint32_t kFp4Bits = 0x81c081c0;

HOST_DEVICE uint32_t unpack_fp4(uint32_t word, int pair) {
  return (pair < 3 ? word << 3 * pair : (word >> 10 & 0x001b001b) * 0x8a0) & kFp4Bits;
}

// What a code adds to its half of the word.
HOST_DEVICE uint32_t pack_fp4(uint32_t code, int pair) {
  const uint32_t wanted = (code & 8) << 12 | (code & 7) << 6;
  if (pair < 3) return wanted >> 3 * pair;
  uint32_t left = 0;
  while (unpack_fp4(left << 10, pair) != wanted) ++left;
  return left << 10;
}

// Which of a step's 16 inputs an FP8 mma must find at `place`.
HOST_DEVICE constexpr int fp8_input_order(int place) {
  return place / 4 * 2 + place % 2 * 8 + place / 2 % 2;
}

// What one warp multiplies with 128 bytes of each token's inputs.
template <Element E, bool Fp8Inputs>
struct StageWeights {
  static constexpr Element kElement = E;
  static constexpr bool kFp8Inputs = Fp8Inputs;
  static constexpr int kBits = bits_of(E), kTiles = Fp8Inputs ? 2 : 1,
                       kInputs = kTiles * kTileInputs;
  static constexpr bool kIsOperand = Fp8Inputs || kBits == 16;  // as it is stored
  static constexpr int kMaxGroups = E == Element::kFp4 ? 4 : E == Element::kFp8 ? 1 : 2;

  using Tile = Bf16x8[16 * kBits];
  using Groups = uint4[kMaxGroups * group_bytes(E) / 16];
  static constexpr int kBytes = kTiles * sizeof(Tile) + sizeof(Groups);

  // Of a strip.
  HOST_DEVICE static int count(const WeightLayout& layout) { return layout.tiles / kTiles; }
  // Where a stage's groups start among its strip's, in bytes.
  __device__ static int groups_offset(const WeightLayout& layout, int stage) {
    return (stage * kInputs >> layout.group_shift) * group_bytes(E);
  }
};

// Calls `visit` with the element as a type.
template <class Visit>
void dispatch_element(Element element, Visit visit) {
  switch (element) {
    case Element::kBf16: return visit(std::integral_constant<Element, Element::kBf16>{});
    case Element::kInt8: return visit(std::integral_constant<Element, Element::kInt8>{});
    case Element::kInt4: return visit(std::integral_constant<Element, Element::kInt4>{});
    case Element::kFp8: return visit(std::integral_constant<Element, Element::kFp8>{});
    case Element::kFp4: return visit(std::integral_constant<Element, Element::kFp4>{});
  }
}

}  // namespace tandem
