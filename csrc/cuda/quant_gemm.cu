// Launches the quantized GEMM: chooses its tiling, and whether to split K.
#include <algorithm>

#include "quant_gemm_kernel.cuh"

namespace tandem {
namespace {

constexpr int kBand = 8, kReduceThreads = 128;

__global__ void reduce_split_k_kernel(const QuantGemmParams p, const SplitK d) {
  wait_for_prior_kernels();
  const int row = blockIdx.x, output = 4 * (blockIdx.y * kReduceThreads + threadIdx.x);
  if (output >= p.weights.rows) return;
  float4 sum{};
#pragma unroll 4
  for (int split = 0; split < d.splits; ++split) {
    const float4 more = partial(p, d, split, row, output);
    sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
  }
  write_outputs(p, row, output, sum);
}

// The host does not know the routing, so this is an upper bound.
int count_tiles(const QuantGemmParams& p, int tokens) {
  const int rows = p.tokens * p.per_token, matrices = p.weights.count;
  const int each_in_full = matrices * ceil_div(p.tokens, tokens);
  return std::min({rows, each_in_full, (rows + matrices * (tokens - 1)) / tokens});
}

// Split-K: several blocks share a sum where there would be too few to fill the GPU.
int count_splits(const QuantGemmParams& p, int blocks, Workspace workspace) {
  if (workspace.deterministic || p.expert_rows.counts) return 1;
  const int room = workspace.bytes / (sizeof(float) * p.tokens * p.per_token * p.weights.rows);
  return std::max(1, std::min({2 * num_sms() / blocks, p.weights.columns / 512, room}));
}

template <class T>
void run(const QuantGemmParams& p, Workspace workspace) {
  const int rows = p.tokens * p.per_token, tiles = count_tiles(p, T::kTokens);
  const int across = ceil_div(p.weights.rows, T::kRowWarps * kWeightTileRows);
  const int splits = T::kInputWarps > 1 ? 1 : count_splits(p, tiles * across, workspace);
  const SplitK d{splits, static_cast<float*>(workspace.data)};
  const int band = std::min(tiles, kBand);
  launch_with_large_smem<quant_gemm_kernel<T>, sizeof(typename T::Ring)>(
      dim3(band, across * splits, ceil_div(tiles, band)), 32 * T::kWarps, p, d);
  if (splits > 1) {
    launch(reduce_split_k_kernel, dim3(rows, ceil_div(p.weights.rows, 4 * kReduceThreads)),
           kReduceThreads, p, d);
  }
}

// Blocks that start early take whichever SM has room, and an SM with two of them dequantizes more
// slowly than memory delivers. So they ask for enough shared memory to spread out.
template <int Bits, int Tokens>
void run_skinny(const QuantGemmParams& p, Workspace workspace) {
  if constexpr (TANDEM_ARCH == 90 && Bits < 16) {
    const int blocks = count_tiles(p, Tokens) * ceil_div(p.weights.rows, kWeightTileRows);
    if (blocks <= num_sms()) return run<Tiling<Bits, Tokens, 1, 16, 154>>(p, workspace);
    if (blocks > 2 * num_sms()) {
      return run<Tiling<Bits, Tokens, 1, Tokens == 2 ? 8 : 4, 56>>(p, workspace);
    }
  }
  run<Tiling<Bits, Tokens, 1, 8, 99>>(p, workspace);
}

template <int Bits>
void choose_tiling(const QuantGemmParams& p, Workspace workspace) {
  // Tokens per matrix. If they are routed, this allows for random imbalance, not for hot experts.
  const int each = std::min(p.tokens, ceil_div(3 * p.tokens * p.per_token, 2 * p.weights.count));
  if (each > 64) return run<Tiling<Bits, 128, 4, 1, 98>>(p, workspace);
  // These two add up each output in the same order.
  if (each > 16 || workspace.deterministic) return run<Tiling<Bits, 64, 4, 1, 98>>(p, workspace);
  if (p.tokens > 8) return run<Tiling<Bits, 16, 4, 1, 72>>(p, workspace);
  // Shared memory that tokens do not need holds more weights.
  constexpr int kMinTokens = TANDEM_ARCH == 90 && Bits < 16 ? 2 : 8;
  p.tokens > kMinTokens ? run_skinny<Bits, 8>(p, workspace)
                        : run_skinny<Bits, kMinTokens>(p, workspace);
}

}  // namespace

void quant_gemm(const QuantGemmParams& p, Workspace workspace) {
  dispatch_bits(p.weights.bits, [&](auto bits) { choose_tiling<bits()>(p, workspace); });
}

}  // namespace tandem
