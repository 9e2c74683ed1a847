// Quantizes a matrix into weight tiles. A warp makes one, with a lane for each output.
#include "quant_gemm_layout.cuh"

namespace tandem {
namespace {

template <int Bits>
__global__ void quantize_kernel(const Bf16* plain, int rows, int columns,
                                WeightTile<Bits>* weight_tiles) {
  wait_for_prior_kernels();
  constexpr int kWords = sizeof(WeightTile<Bits>) / sizeof(uint32_t);
  __shared__ WeightTile<Bits> weight_tile;
  const auto words = [](WeightTile<Bits>& of) { return reinterpret_cast<uint32_t*>(&of); };
  const int own = threadIdx.x, row = blockIdx.x * kWeightTileRows + own,
            first = blockIdx.y * kQuantGroupSize;
  for (int i = own; i < kWords; i += 32) words(weight_tile)[i] = 0;
  __syncwarp();

  const Bf16* weights = plain + int64_t{row} * columns + first;
  const int size = row < rows ? min(kQuantGroupSize, columns - first) : 0;
  const auto put = [&](int i, uint32_t code) {
    const int bit = first_bit<Bits>(i / 16, own / 2 % 2, i / 8 % 2 * 2 + own % 2, i % 2);
    uint4& four = weight_tile.words[bit / 128][own / 4 * 4 + i / 2 % 4];
    atomicOr(reinterpret_cast<uint32_t*>(&four) + bit / 32 % 4, code << bit % 32);
  };
  if constexpr (Bits == 16) {
    for (int i = 0; i < size; ++i) put(i, weights[i].bits);
  } else {
    const Quantizer quantizer(weights, size, Bits);
    weight_tile.scales[own] = quantizer.scale;
    for (int i = 0; i < kQuantGroupSize; ++i) put(i, quantizer.integer(i) + (1 << (Bits - 1)));
  }
  __syncwarp();
  WeightTile<Bits>& target = weight_tiles[int64_t{blockIdx.x} * gridDim.y + blockIdx.y];
  for (int i = own; i < kWords; i += 32) words(target)[i] = words(weight_tile)[i];
}

}  // namespace

int64_t quant_weight_bytes(int rows, int columns, int bits) {
  require_multiple_of_8(rows);
  require_multiple_of_8(columns);
  const int64_t each = dispatch_bits(bits, [](auto b) { return sizeof(WeightTile<b()>); });
  return each * ceil_div(rows, kWeightTileRows) * ceil_div(columns, kQuantGroupSize);
}

void quantize_weight(const Bf16* plain, int rows, int columns, int bits, char* quantized) {
  const dim3 grid(ceil_div(rows, kWeightTileRows), ceil_div(columns, kQuantGroupSize));
  dispatch_bits(bits, [&](auto b) {
    launch(quantize_kernel<b()>, grid, 32, plain, rows, columns,
           reinterpret_cast<WeightTile<b()>*>(quantized));
  });
}

}  // namespace tandem
