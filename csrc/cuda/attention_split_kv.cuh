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

// This thread block's keys, which start at a multiple of `Keys`. If it has none, it marks its
// partial results as empty.
template <int Keys, int Dim>
__device__ KeySpan own_keys(const AttentionParams& a, const RowTile& tile,
                            PartialRow<Dim>* partials) {
  const int context = tile.context(), splits = gridDim.z;
  // With a block for each SM even unsplit, a short context is not worth the start of several.
  const int least = gridDim.x * gridDim.y >= 128 ? 512 : 0;
  const int share = max(ceil_div(ceil_div(context, splits), Keys) * Keys, least);
  const int begin = blockIdx.z * share, end = min(context, begin + share);
  if (begin >= end && threadIdx.x < tile.rows) {
    partials[tile.index(a, threadIdx.x) * splits + blockIdx.z].total = 0;
  }
  return {begin, end};
}

// blockIdx is (head, token), and each thread sums one value over the splits that saw a key. Those
// are the first ones, because a row sees every key up to its own.
template <int Dim, int MaxSplits>
__global__ void merge_kernel(const __grid_constant__ AttentionParams a,
                             const PartialRow<Dim>* partials, int splits) {
  wait_for_prior_kernels();
  const int64_t index = int64_t{blockIdx.y} * a.heads + blockIdx.x;
  const PartialRow<Dim>* parts = partials + index * splits;
  const int lane = threadIdx.x % 32;
  // All is loaded before any of it decides what counts, so as to wait for memory once.
  const int tokens = a.state.step.offsets[a.decodes];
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
  if (blockIdx.y < tokens) a.out[index * Dim + threadIdx.x] = to_act(value);
}

template <int Dim>
int limit_splits(const AttentionParams& a, Workspace workspace, int wanted) {
  const int room =
      workspace.bytes / (sizeof(PartialRow<Dim>) * a.decodes * a.state.step.width * a.heads);
  return std::clamp(min_int(wanted, room), 1, kMaxSplits);
}

template <int Dim>
void merge_splits(const AttentionParams& a, const PartialRow<Dim>* partials, int splits) {
  const dim3 grid(a.heads, a.decodes * a.state.step.width);
  const auto kernel = splits <= 4 ? merge_kernel<Dim, 4> : merge_kernel<Dim, kMaxSplits>;
  if (splits > 1) launch(kernel, grid, Dim, a, partials, splits);
}

}  // namespace tandem
