// What the kernels of expanded latent attention share. A step's contexts may not fit into the
// scratch at once, so they are expanded and attended to in passes.
#pragma once

#include "../mla_expanded.h"
#include "mla_tiles.cuh"

namespace tandem::expanded {

constexpr int kHead = kExpandedHeadSize;
constexpr int kTile = 128;  // queries or keys

// The positions [begin, end) of an entry. Zeros pad their rows of the scratch to whole tiles.
struct Segment {
  int entry, begin, end;
  int first_row, first_tile;  // among the pass's keys, and among its tiles of queries
};

struct Pass {
  static constexpr int kMaxSegments = 64;
  Segment segments[kMaxSegments];
  int count, rows, tiles;

  // The last segment whose `first` is not past `index`.
  __device__ const Segment& find(int Segment::* first, int index) const {
    int low = 0, high = count;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      (segments[middle].*first <= index ? low : high) = middle;
    }
    return segments[low];
  }
};

struct Scratch {
  Bf16* weights;               // [heads, 2, kHead, kRank]
  Bf16* latents;               // [rows, kRank]
  Bf16* rotated;               // [rows, kRopeDim]
  Bf16* keys_and_values;       // [rows, heads, 2, kHead]
  PartialRow<kHead>* carried;  // [tokens, heads], from one pass to the next
  int rows;
};

void attend(const ExpandedAttentionParams& p, const Pass& pass, const Scratch& scratch,
            Workspace workspace);

}  // namespace tandem::expanded
