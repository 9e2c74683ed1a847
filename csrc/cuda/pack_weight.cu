// Packs a matrix into the layout of quant_gemm_layout.cuh. A warp makes one tile.
#include "quant_gemm_layout.cuh"

namespace tandem {
namespace {

constexpr int kWarps = 8;

// Writes the scales of one stored row: its own, and those of the groups that start in this tile.
template <Element E>
__device__ void pack_scales(const PlainWeight& plain, const MatrixShape& shape,
                            const WeightLayout& layout, int tile, char* packed) {
  const int own = threadIdx.x % 32, stored = blockIdx.x * kStripRows + own;
  if (stored >= shape.rows) return;
  const int64_t row = plain_row(shape, stored);
  if (tile == 0) {
    reinterpret_cast<float*>(packed + layout.row_scales)[stored] =
        (plain.row_scales ? plain.row_scales[row] : 1) *
        (E == Element::kBf16 || E == Element::kFp8 ? 1 : kRowFactor);
  }
  const int groups = shape.format.groups(shape.columns);
  const int end = min(groups, shape.format.groups((tile + 1) * kTileInputs));
  for (int group = shape.format.groups(tile * kTileInputs); group < end; ++group) {
    char* all =
        packed + layout.scales + (int64_t{blockIdx.x} * layout.groups + group) * group_bytes(E);
    const float scale = plain.scales[row * groups + group];
    if constexpr (E == Element::kFp8) {
      reinterpret_cast<float*>(all)[own] = scale;
    } else if constexpr (E == Element::kFp4) {
      reinterpret_cast<Bf16*>(all)[own] = to_act(scale * (0x1p126f / kRowFactor));
    } else if constexpr (E != Element::kBf16) {
      // The lowest bit is worth 2^-133. At 4 bits, an odd row's codes lie four bits higher.
      const float factor = (E == Element::kInt4 && own % 2 ? 4 : 64) * (0x1p127f / kRowFactor);
      const float offset =
          -plain.zeros[row * groups + group] * to_float(to_act(scale)) / kRowFactor;
      reinterpret_cast<IntegerGroup*>(all)[own] = {to_act(scale * factor), to_act(offset)};
    }
  }
}

template <Element E>
__global__ void pack_kernel(const PlainWeight plain, const MatrixShape shape,
                            const WeightLayout layout, char* packed) {
  wait_for_prior_kernels();
  constexpr int kBits = bits_of(E);
  using Code = std::conditional_t<kBits == 16, uint16_t, uint8_t>;
  const int lane = threadIdx.x % 32, tile = blockIdx.y * kWarps + threadIdx.x / 32;
  if (tile >= layout.tiles) return;
  uint32_t words[2 * kBits] = {};
#pragma unroll
  for (int n = 0; n < 64; ++n) {
    const int step = n / 16, half = n / 8 % 2, pair = n / 2 % 4, i = n % 2;
    const int row = blockIdx.x * kStripRows + lane / 4 * 4 + 2 * half + pair % 2;
    const int column = tile * kTileInputs + 16 * step + pair / 2 * 8 + lane % 4 * 2 + i;
    if (row >= shape.rows || column >= shape.columns) continue;
    const uint32_t code = static_cast<const Code*>(
        plain.codes)[int64_t{plain_row(shape, row)} * shape.columns + column];
    const int bit = first_bit(kBits, step, half, pair, i);
    words[bit / 32] |= E == Element::kFp4 ? pack_fp4(code, pair) << 16 * i
                                          : (code & ((1 << kBits) - 1)) << bit % 32;
  }
  uint32_t* codes = reinterpret_cast<uint32_t*>(packed) +
                    (int64_t{blockIdx.x} * layout.tiles + tile) * 64 * kBits;
#pragma unroll
  for (int i = 0; i < 2 * kBits; ++i) codes[32 * i + lane] = words[i];
  pack_scales<E>(plain, shape, layout, tile, packed);
}

}  // namespace

int64_t quant_weight_bytes(const MatrixShape& shape) {
  require_multiple_of_8(shape.outputs());
  require_multiple_of_8(shape.columns);
  return WeightLayout(shape).bytes;
}

void pack_weight(const PlainWeight& plain, const MatrixShape& shape, char* packed) {
  const WeightLayout layout(shape);
  const dim3 grid(layout.strips, ceil_div(layout.tiles, kWarps));
  dispatch_element(shape.format.element, [&](auto element) {
    launch(pack_kernel<element()>, grid, 32 * kWarps, plain, shape, layout, packed);
  });
}

}  // namespace tandem
