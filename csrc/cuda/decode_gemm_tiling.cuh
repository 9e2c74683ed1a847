// How decode_gemm.cuh divides a matmul among thread blocks.
#pragma once

#include <algorithm>
#include <iterator>
#include <optional>

namespace tandem::decode_gemm {

constexpr int kDepth = 64;   // the inputs of a subtile
constexpr int kPadding = 4;  // floats after each token's sums, which spread them over the banks
constexpr int kMaxRows = 128, kMaxStages = 16, kMaxCluster = 8;
constexpr int kMaxTokens = 256;
constexpr int kMaxSharedBytes = 220 << 10;
constexpr int kTileTokens[] = {8, 16, 32, 48, 64, 80, 96, 128, 160, 192, 224, kMaxTokens};

struct Problem {
  int rows, columns, tokens;  // the first two are the weights'
  int spans, span;            // of a tile, and the rows of each if it takes a block, else 0
  bool deterministic;         // a sum is not split, and so has the bits of any other kernel's
};

struct Tiling {
  int span, tokens;    // a tile's
  int splits, slices;  // of the inputs, or else of a span's rows
  int stages, depth;   // the latter is the subtiles of a stage
};

// For a block that sums `rows` and fetches `own_rows`.
inline int shared_bytes(const Tiling& t, int rows, int own_rows) {
  const int overrun = std::max(rows - own_rows - t.depth * t.tokens, 0);
  return std::max((t.stages * t.depth * (own_rows + t.tokens) + overrun) * kDepth * 2,
                  t.tokens * (rows + kPadding) * 4);
}

// None if other kernels are faster.
std::optional<Tiling> choose_tiling(const Problem& problem);

}  // namespace tandem::decode_gemm
