// Split-KV decoding: a context is split over the thread blocks along z. Each leaves its rows' sums
// in `partials`, [tokens, heads, splits], and a second kernel merges them.
#pragma once

#include <algorithm>

#include "attention_tiles.cuh"

namespace tandem {

constexpr int kMaxSplits = 32;  // the merge gives each split a lane

// Blocks start in the order of z. The later splits, which may have no keys, so get out of the way
// first.
__device__ inline int own_split() { return gridDim.z - 1 - blockIdx.z; }

// The fewest keys of a split. With a block for each SM even unsplit, a short context is not worth
// the start of several.
HOST_DEVICE int least_keys(dim3 grid) { return grid.x * grid.y >= 128 ? 512 : 64; }

// A bound on how far a decoding row's position lies from the first key of its tile of rows.
HOST_DEVICE int reach(const AttentionParams& a, int position) {
  return a.window ? min_int(position, a.window + a.state.step.width - 2) : position;
}

// This thread block's share of the `visible` keys, in whole tiles of `Keys`. Each row sees some of
// the first split's, since the windows of a tile of rows start less than `least_keys` apart.
template <int Keys>
__device__ KeySpan own_keys(KeySpan visible) {
  const int tiles = ceil_div(ceil_div(visible.end - visible.begin, gridDim.z), Keys);
  const int share = max(tiles * Keys, least_keys(gridDim));
  const int begin = visible.begin + own_split() * share;
  return {begin, min(visible.end, begin + share)};
}

// The first split does this for those that have no keys, so that they need not wait to write.
template <int Dim>
__device__ void mark_empty_splits(const AttentionParams& a, const RowTile& tile, KeySpan own,
                                  PartialRow<Dim>* partials) {
  if (own_split() > 0) return;
  const int splits = gridDim.z, used = ceil_div(tile.context() - own.begin, own.end - own.begin);
  const int read = min(splits, reach(a, tile.context() - 1) / least_keys(gridDim) + 1);
  for (int i = threadIdx.x, empty = read - used; i < tile.rows * empty; i += blockDim.x) {
    partials[tile.index(a, i / empty) * splits + used + i % empty].total = 0;
  }
}

// blockIdx is (head, token), and each thread sums one value over the splits that saw a key. Those
// are the first ones, because a row sees every key from the first split up to its own. Rows whose
// `reach` is below `unsplit` have their results already.
template <int Dim, int MaxSplits>
__global__ void merge_kernel(const __grid_constant__ AttentionParams a,
                             const PartialRow<Dim>* partials, int splits, int least, int unsplit) {
  start_next_kernel();
  const Step& step = a.state.step;
  const int position =
      blockIdx.y < __ldcg(step.offsets + a.decodes) ? __ldcg(step.positions + blockIdx.y) : -1;
  const int distance = reach(a, position);
  // One block waits even if it has no work.
  if (distance < unsplit) return blockIdx.x || blockIdx.y ? void() : wait_for_prior_kernels();
  const int64_t index = int64_t{blockIdx.y} * a.heads + blockIdx.x;
  const PartialRow<Dim>* parts = partials + index * splits;
  const int lane = threadIdx.x % 32;
  splits = min(splits, distance / least + 1);  // what no block wrote would be slow to read
  const Bf16 sink = a.sinks ? a.sinks[blockIdx.x] : Bf16{};
  wait_for_prior_kernels();
  // All is loaded before any of it decides what counts, so as to wait for memory once.
  const PartialRow<Dim>& own = parts[min(lane, splits - 1)];
  const float own_total = own.total, own_max = own.row_max;
  const int64_t gate_head = int64_t{blockIdx.y} * a.stride + 2 * blockIdx.x + 1;
  const Bf16 gate = a.gated ? a.queries[gate_head * Dim + threadIdx.x] : Bf16{};
  float values[MaxSplits];
#pragma unroll
  for (int s = 0; s < MaxSplits; ++s) values[s] = s < splits ? parts[s].values[threadIdx.x] : 0;
  const float total = lane < splits ? own_total : 0, row_max = total != 0 ? own_max : kLowest;
  const float highest = warp_max(row_max), weight = fast_exp2(row_max - highest);
  const int used = __popc(__ballot_sync(kFullWarp, total != 0));
  float value = 0;
#pragma unroll
  for (int s = 0; s < MaxSplits; ++s) {
    const float own_weight = __shfl_sync(kFullWarp, weight, s);
    value = s < used ? fmaf(own_weight, values[s], value) : value;
  }
  value /= warp_sum(weight * total) + (a.sinks ? sink_weight(to_float(sink), highest) : 0);
  a.out[index * Dim + threadIdx.x] = to_act(a.gated ? apply_gate(value, gate) : value);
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
