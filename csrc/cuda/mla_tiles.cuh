// What the MLA kernels share. All heads read the same keys, and a tile of keys serves as values
// too: eight subtiles of latent vectors, and a ninth of rotated keys.
//
// A row's 512 sums are too many for one warp, so several warps each take some of the columns.
#pragma once

#include "attention_quantized.cuh"
#include "attention_split_kv.cuh"

namespace tandem {

constexpr int kRank = 512, kRopeDim = 64, kLatentVecs = (kRank + kRopeDim) / 8;
using LatentPartialRow = PartialRow<kRank>;

// A decoding entry has `tiles_each`, which is 0 for prompts.
template <int Rows>
__device__ RowTile latent_tile(const AttentionParams& a, int number, int tiles_each) {
  if (tiles_each == 0) return prefill_tile<Rows>(a, number, 0);
  return row_tile(a, number / tiles_each, 0, number % tiles_each * Rows, Rows);
}

// `set_positions` for plain causal attention, which leaves more registers.
template <class Warp>
__device__ void set_causal_positions(Warp& warp, const AttentionParams& a, const RowTile& tile,
                                     int first) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    warp.first_key[half] = a.first_key;
    warp.position[half] = tile.position(own_row(tile, first, half));
  }
}

// One of 128 threads that bring a span's keys to shared memory, a tile at a time.
template <int Keys, bool Quantized>
struct LatentLoader {
  using Locations = KeyLocations<Keys, 128>;
  const KVCache& cache;
  const RowTile& rows;
  KeySpan left;
  Locations locations;  // of the next tile
  QuantizedCopy<kRank, Keys, 128> ahead;

  __device__ LatentLoader(const KVCache& cache, const RowTile& rows, KeySpan span)
      : cache(cache), rows(rows), left(span), locations(cache, rows, span.begin, span.end) {
    if constexpr (Quantized) ahead.fetch(cache, locations, 0);
  }

  // The tile is complete when the copies of all these threads have landed.
  __device__ void fill(Bf16x8* tile) {
    if (left.begin >= left.end) return;
    const int own = threadIdx.x % 8 * 8;
#pragma unroll
    for (int i = 0; i < Locations::kCount; ++i) {
      const Bf16* latent = cache.vector(locations.blocks[i], 0, locations.slots[i]) + own;
#pragma unroll
      for (int subtile = 0; subtile < (Quantized ? 0 : kRank / 64); ++subtile) {
        copy_async(tile + Locations::index(i, subtile), latent + 64 * subtile, true);
      }
      copy_async(tile + Locations::index(i, kRank / 64),
                 cache.rotated(locations.blocks[i], locations.slots[i]) + own, true);
    }
    left.begin += Keys;
    locations = Locations(cache, rows, left.begin, left.end);
    if constexpr (Quantized) ahead.store(cache, tile), ahead.fetch(cache, locations, 0);
  }
};

// Writes a warp's 16 rows from `first` on, for its columns from `column` on.
template <int Columns>
__device__ void write_rows(const WarpAttention<Columns>& warp, const AttentionParams& a,
                           const RowTile& tile, int first, int column, LatentPartialRow* partials) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first + half * 8 + lane / 4;
    const int64_t index = tile.index(a, row);
    if (gridDim.z == 1) {
      warp.finish(half, a.out + index * kRank + column, row < tile.rows);
    } else if (const float total = warp_sum<4>(warp.total[half]); row < tile.rows) {
      LatentPartialRow& sums = partials[index * gridDim.z + own_split()];
      auto* pairs = reinterpret_cast<float2*>(sums.values + column) + lane % 4;
#pragma unroll
      for (int i = 0; i < Columns / 8; ++i) {
        pairs[4 * i] = {warp.out[i][2 * half], warp.out[i][2 * half + 1]};
      }
      if (column == 0 && lane % 4 == 0) sums.row_max = warp.row_max[half], sums.total = total;
    }
  }
}

// Prompts, and under --deterministic all rows, sum over their keys in order, in tiles at fixed
// positions. Decoding splits its contexts until there are about `wanted_blocks`.
// `launch(grid, a, tiles_each, partials)` starts a kernel with `Blocks` for each tile of `Rows`.
template <int Rows, int Blocks, class Launch>
void run_mla(AttentionParams a, Workspace workspace, int wanted_blocks, Launch launch) {
  if (a.cache.head_dim != kRank || a.cache.rope_dim != kRopeDim) {
    throw std::invalid_argument("the latent cache must be 512 + 64 wide");
  }
  auto* partials = static_cast<LatentPartialRow*>(workspace.data);
  if (workspace.deterministic) a.decodes = 0;
  if (a.entries > a.decodes) launch(dim3(Blocks * prefill_tiles<Rows>(a)), a, 0, partials);
  if (a.decodes == 0) return;
  const int each = ceil_div(a.state.step.width * a.heads, Rows), blocks = Blocks * a.decodes * each;
  const dim3 grid(blocks, 1, limit_splits<kRank>(a, workspace, wanted_blocks / blocks));
  launch(grid, a, each, partials);
  merge_splits(a, partials, grid, false);
}

// For a kernel that takes just those arguments.
template <auto Kernel, int Rows, int Threads, int SharedBytes>
void run_mla_kernel(const AttentionParams& a, Workspace workspace, int wanted_blocks) {
  run_mla<Rows, 1>(a, workspace, wanted_blocks, [](dim3 grid, const auto&... arguments) {
    launch_with_large_smem<Kernel, SharedBytes>(grid, Threads, arguments...);
  });
}

void rowwise_mla_attention(const AttentionParams& a, Workspace workspace);

}  // namespace tandem
