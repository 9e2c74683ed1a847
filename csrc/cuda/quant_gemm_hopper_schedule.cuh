// What the warps of quant_gemm_hopper.cuh share: the ring of stages, and the order of the work.
#pragma once

#include <cuda.h>

#include "hopper.cuh"
#include "quant_gemm_tiles.cuh"

namespace tandem::hopper {

template <class W, bool ScalesSums, int Tokens, int Consumers, int BlocksPerSm = 1>
struct Tiling {
  using Weights = W;
  static constexpr bool kScalesSums = ScalesSums;  // after each stage, for FP8 inputs with groups
  static constexpr int kTokens = Tokens, kStrips = 4 * Consumers, kBlocksPerSm = BlocksPerSm;
  static constexpr bool kUsesMma = Tokens == 16;  // only for routed tokens
  static constexpr bool kCanSumInCluster = BlocksPerSm > 1 && !kUsesMma;
  static constexpr int kThreads = 128 + 32 * kStrips;
  static constexpr bool kMovesRegisters = Consumers == 2 && BlocksPerSm == 1;
  static constexpr int kStages = std::min<int>(
      12, (((228 << 10) / BlocksPerSm) - 1344) / (128 * Tokens + kStrips * W::kBytes));

  struct Ring {
    Bf16x8 x[kStages][Tokens * 8];
    typename W::Tile codes[kStages][W::kTiles][kStrips];
    typename W::Groups groups[kStages][kStrips];
    Barrier full[kStages], empty[kStages], gathered[kStages];
  };
};

constexpr int kMaxSplits = 8;  // as many as a cluster has
// Token tiles that run at once, and so find their weights in the L2 cache.
constexpr int kBand = 16;

struct Schedule {
  CUtensorMap codes, groups;
  CUtensorMap x;  // if it `has_map`; or else the tokens are gathered row by row
  bool has_map;
  int groups_shift;      // log2 of the neighbouring strips that use the first one's groups
  bool sums_in_cluster;  // the splits of a tile are a cluster, and each block has one item
  int across;            // work items for each token tile
  int tiles;
  Divisor splits;
  bool reads_weights_once;
  int x_bytes;    // of a stage, if it `has_map`
  int in_flight;  // the most stages that a block has asked for and not yet received
};

// A tile of tokens, with a block's strips over some of the stages.
struct Work {
  TokenTile tile;
  int strip, split, first, end;
};

// Calls `visit` for each of this block's items. Whole warps must call it. Those that wait for
// prior kernels do so in `visit`, so that the first item is found by then.
template <class T, class Visit>
__device__ void for_each_work(const Gemm& g, const Schedule& s, Visit visit) {
  const int stages = T::Weights::count(g.layout);
  const TileFinder<T::kTokens> find(g);
  // The host's bound is far too high if most rows are other ranks', and would spread ours unevenly.
  const int tiles = g.has_foreign_rows() ? find.count() : s.tiles, items = tiles * s.across;
  // A last round of a few blocks could not keep the memory busy.
  const int blocks =
      !T::kUsesMma && items ? ceil_div(items, ceil_div(items, gridDim.x)) : gridDim.x;
  if (blockIdx.x >= blocks) return;
  for (int item = blockIdx.x; item < items; item += blocks) {
    const int first_tile = item / (kBand * s.across) * kBand, own = item - first_tile * s.across;
    const int band = min(kBand, tiles - first_tile), whole = own / s.splits;
    const TokenTile tile = find(first_tile + whole % band);
    const int split = own - whole * g.splits;
    if (tile.end == 0) continue;
    visit(Work{tile, whole / band * T::kStrips, split, split * stages / s.splits,
               (split + 1) * stages / s.splits});
  }
}

}  // namespace tandem::hopper
