// Chooses how to divide a product with packed weights among thread blocks.
#include <algorithm>

#include "quant_gemm_kernel.cuh"

namespace tandem {
namespace {

constexpr int kBand = 8, kAdders = 128;

__global__ void add_parts_kernel(const PackedProduct p, const Division d) {
  follow_earlier_kernels();
  const int row = blockIdx.x, output = 4 * (blockIdx.y * kAdders + threadIdx.x);
  if (output >= p.weights.rows) return;
  float4 sum{};
#pragma unroll 4
  for (int part = 0; part < d.parts; ++part) {
    const float4 more = partial(p, d, part, row, output);
    sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
  }
  write_outputs(p, row, output, sum);
}

// The host does not know the routing, so this is the most that it could need.
int count_tiles(const PackedProduct& p, int tokens) {
  const int rows = p.tokens * p.per_token, matrices = p.weights.count;
  const int each_in_full = matrices * ceil_div(p.tokens, tokens);
  return std::min({rows, each_in_full, (rows + matrices * (tokens - 1)) / tokens});
}

// Several blocks share a sum where there would be too few to fill the card.
int count_parts(const PackedProduct& p, int blocks, Workspace workspace) {
  if (workspace.deterministic || p.members.counts) return 1;
  const int room = workspace.bytes / (sizeof(float) * p.tokens * p.per_token * p.weights.rows);
  return std::max(1, std::min({2 * multiprocessors() / blocks, p.weights.columns / 512, room}));
}

template <class T>
void run(const PackedProduct& p, Workspace workspace) {
  const int rows = p.tokens * p.per_token, tiles = count_tiles(p, T::kTokens);
  const int across = ceil_div(p.weights.rows, T::kRowWarps * kPanelRows);
  const int parts = T::kInputWarps > 1 ? 1 : count_parts(p, tiles * across, workspace);
  const Division d{parts, static_cast<float*>(workspace.data)};
  const int band = std::min(tiles, kBand);
  launch_with_memory<packed_kernel<T>, sizeof(typename T::Ring)>(
      dim3(band, across * parts, ceil_div(tiles, band)), 32 * T::kWarps, p, d);
  if (parts > 1) {
    launch(add_parts_kernel, dim3(rows, ceil_div(p.weights.rows, 4 * kAdders)), kAdders, p, d);
  }
}

// Blocks that start early take whatever room comes free, and an SM with two of them unpacks more
// slowly than memory delivers. So they are made large enough to spread out.
template <int Bits, int Tokens>
void run_few(const PackedProduct& p, Workspace workspace) {
  if constexpr (TANDEM_ARCH == 90 && Bits < 16) {
    const int blocks = count_tiles(p, Tokens) * ceil_div(p.weights.rows, kPanelRows);
    if (blocks <= multiprocessors()) return run<Tiling<Bits, Tokens, 1, 16, 154>>(p, workspace);
    if (blocks > 2 * multiprocessors()) {
      return run<Tiling<Bits, Tokens, 1, Tokens == 2 ? 8 : 4, 56>>(p, workspace);
    }
  }
  run<Tiling<Bits, Tokens, 1, 8, 99>>(p, workspace);
}

template <int Bits>
void choose_tiling(const PackedProduct& p, Workspace workspace) {
  // A matrix's tokens. If they are routed, this allows for chance but not for favourites.
  const int each = std::min(p.tokens, ceil_div(3 * p.tokens * p.per_token, 2 * p.weights.count));
  if (each > 64) return run<Tiling<Bits, 128, 4, 1, 98>>(p, workspace);
  // These two add up each output in the same order.
  if (each > 16 || workspace.deterministic) return run<Tiling<Bits, 64, 4, 1, 98>>(p, workspace);
  if (p.tokens > 8) return run<Tiling<Bits, 16, 4, 1, 72>>(p, workspace);
  // Room that tokens do not need holds more weights.
  constexpr int kFewest = TANDEM_ARCH == 90 && Bits < 16 ? 2 : 8;
  p.tokens > kFewest ? run_few<Bits, 8>(p, workspace) : run_few<Bits, kFewest>(p, workspace);
}

}  // namespace

void multiply_packed(const PackedProduct& p, Workspace workspace) {
  with_bits(p.weights.bits, [&](auto bits) { choose_tiling<bits()>(p, workspace); });
}

}  // namespace tandem
