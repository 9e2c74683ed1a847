// Split-KV decoding: a context is split over the thread blocks along z. Each leaves its rows' sums
// in `partials`, [tokens, heads, splits], and a second kernel merges them.
#pragma once

#include <algorithm>

#include "attention_tiles.cuh"

namespace tandem {

constexpr int kMaxSplits = 32;  // the merge gives each split a lane

struct KeySpan {
  int begin, end;
};

// Blocks start in the order of z. The later splits, which may have no keys, so get out of the way
// first.
__device__ inline int own_split() { return gridDim.z - 1 - blockIdx.z; }

// The fewest keys of a split. With a block for each SM even unsplit, a short context is not worth
// the start of several.
HOST_DEVICE int least_keys(dim3 grid) { return grid.x * grid.y >= 128 ? 512 : 64; }

// This thread block's keys, which start at a multiple of `Keys`. The first split always has some.
template <int Keys>
__device__ KeySpan own_keys(const RowTile& tile) {
  const int context = tile.context();
  const int share = max(ceil_div(ceil_div(context, gridDim.z), Keys) * Keys, least_keys(gridDim));
  return {own_split() * share, min(context, (own_split() + 1) * share)};
}

// The first split does this for those that have no keys, so that they need not wait to write.
template <int Dim>
__device__ void mark_empty_splits(const AttentionParams& a, const RowTile& tile, KeySpan own,
                                  PartialRow<Dim>* partials) {
  if (own.begin > 0) return;
  const int splits = gridDim.z, used = ceil_div(tile.context(), own.end);
  const int empty = min(splits, ceil_div(tile.context(), least_keys(gridDim))) - used;  // and read
  for (int i = threadIdx.x; i < tile.rows * empty; i += blockDim.x) {
    partials[tile.index(a, i / empty) * splits + used + i % empty].total = 0;
  }
}

// blockIdx is (head, token), and each thread sums one value over the splits that saw a key. Those
// are the first ones, because a row sees every key up to its own. Rows at positions below
// `unsplit` have their results already.
template <int Dim, int MaxSplits>
__global__ void merge_kernel(const __grid_constant__ AttentionParams a,
                             const PartialRow<Dim>* partials, int splits, int least, int unsplit) {
  start_next_kernel();
  const Step& step = a.state.step;
  const int position =
      blockIdx.y < __ldcg(step.offsets + a.decodes) ? __ldcg(step.positions + blockIdx.y) : -1;
  // One block waits even if it has no work.
  if (position < unsplit) return blockIdx.x || blockIdx.y ? void() : wait_for_prior_kernels();
  const int64_t index = int64_t{blockIdx.y} * a.heads + blockIdx.x;
  const PartialRow<Dim>* parts = partials + index * splits;
  const int lane = threadIdx.x % 32;
  splits = min(splits, position / least + 1);  // what no block wrote would be slow to read
  wait_for_prior_kernels();
  // All is loaded before any of it decides what counts, so as to wait for memory once.
  const PartialRow<Dim>& own = parts[min(lane, splits - 1)];
  const float own_total = own.total, own_max = own.row_max;
  float values[MaxSplits];
#pragma unroll
  for (int s = 0; s < MaxSplits; ++s) values[s] = s < splits ? parts[s].values[threadIdx.x] : 0;
  const float total = lane < splits ? own_total : 0, row_max = total != 0 ? own_max : kLowest;
  const float weight = fast_exp2(row_max - warp_max(row_max));
  const int used = __popc(__ballot_sync(kFullWarp, total != 0));
  float value = 0;
#pragma unroll
  for (int s = 0; s < MaxSplits; ++s) {
    const float own_weight = __shfl_sync(kFullWarp, weight, s);
    value = s < used ? fmaf(own_weight, values[s], value) : value;
  }
  value /= warp_sum(weight * total);
  a.out[index * Dim + threadIdx.x] = to_act(value);
}

template <int Dim>
int limit_splits(const AttentionParams& a, Workspace workspace, int wanted) {
  const int room =
      workspace.bytes / (sizeof(PartialRow<Dim>) * a.decodes * a.state.step.width * a.heads);
  return std::clamp(min_int(wanted, room), 1, kMaxSplits);
}

// `grid` is that of the attention kernel. It `finishes_short_rows` if it writes the results of
// those that see no more than `least_keys`.
template <int Dim>
void merge_splits(const AttentionParams& a, const PartialRow<Dim>* partials, dim3 grid,
                  bool finishes_short_rows) {
  if (grid.z == 1) return;
  const int least = least_keys(grid);
  launch(grid.z <= 4 ? merge_kernel<Dim, 4> : merge_kernel<Dim, kMaxSplits>,
         dim3(a.heads, a.decodes * a.state.step.width), Dim, a, partials, grid.z, least,
         finishes_short_rows ? least : 0);
}

}  // namespace tandem
