// Quantizes a matrix into panels. A warp makes one, with a lane for each output.
#include "quant_gemm_layout.cuh"

namespace tandem {
namespace {

template <int Bits>
__global__ void pack_kernel(const Bf16* plain, int rows, int columns, Panel<Bits>* panels) {
  follow_earlier_kernels();
  constexpr int kWords = sizeof(Panel<Bits>) / sizeof(uint32_t);
  __shared__ Panel<Bits> panel;
  const auto words = [](Panel<Bits>& of) { return reinterpret_cast<uint32_t*>(&of); };
  const int own = threadIdx.x, row = blockIdx.x * kPanelRows + own, first = blockIdx.y * kGroup;
  for (int i = own; i < kWords; i += 32) words(panel)[i] = 0;
  __syncwarp();

  const Bf16* weights = plain + int64_t{row} * columns + first;
  const int size = row < rows ? min(kGroup, columns - first) : 0;
  const auto put = [&](int i, uint32_t code) {
    const int bit = first_bit<Bits>(i / 16, own / 2 % 2, i / 8 % 2 * 2 + own % 2, i % 2);
    uint4& four = panel.words[bit / 128][own / 4 * 4 + i / 2 % 4];
    atomicOr(reinterpret_cast<uint32_t*>(&four) + bit / 32 % 4, code << bit % 32);
  };
  if constexpr (Bits == 16) {
    for (int i = 0; i < size; ++i) put(i, weights[i].bits);
  } else {
    const Quantizer quantizer(weights, size, Bits);
    panel.scales[own] = quantizer.scale;
    for (int i = 0; i < kGroup; ++i) put(i, quantizer.integer(i) + (1 << (Bits - 1)));
  }
  __syncwarp();
  Panel<Bits>& target = panels[int64_t{blockIdx.x} * gridDim.y + blockIdx.y];
  for (int i = own; i < kWords; i += 32) words(target)[i] = words(panel)[i];
}

}  // namespace

int64_t packed_bytes(int rows, int columns, int bits) {
  require_octets(rows);
  require_octets(columns);
  const int64_t each = with_bits(bits, [](auto b) { return sizeof(Panel<b()>); });
  return each * ceil_div(rows, kPanelRows) * ceil_div(columns, kGroup);
}

void pack_matrix(const Bf16* plain, int rows, int columns, int bits, char* packed) {
  const dim3 grid(ceil_div(rows, kPanelRows), ceil_div(columns, kGroup));
  with_bits(bits, [&](auto b) {
    launch(pack_kernel<b()>, grid, 32, plain, rows, columns, reinterpret_cast<Panel<b()>*>(packed));
  });
}

}  // namespace tandem
