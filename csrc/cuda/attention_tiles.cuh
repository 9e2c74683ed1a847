// What the attention kernels share: how rows are tiled, and how keys reach shared memory.
//
// A "row" is one token with one query head, and the rows of an entry that share a KV head are
// tiled together, so each key is read once for the whole group.
#pragma once

#include "../attention.h"
#include "attention_warp.cuh"

namespace tandem {

constexpr int kPrefillRows = 128;

// Some of an entry's rows, for one KV head.
struct RowTile {
  const int* blocks;
  int kv_head, group;
  int first_token, first_position;  // the entry's
  int base, rows;                   // among the entry's rows; none if `rows` is not positive

  __device__ int64_t token(int row) const { return first_token + (base + row) / group; }
  __device__ int head(int row) const { return kv_head * group + (base + row) % group; }
  __device__ int position(int row) const { return first_position + (base + row) / group; }
  __device__ int context() const { return position(rows - 1) + 1; }
  __device__ int64_t index(const AttentionParams& a, int row) const {
    return token(row) * a.heads + head(row);
  }
  __device__ const Bf16* query(const AttentionParams& a, int row) const {
    return a.queries + (token(row) * a.stride + head(row)) * a.cache.head_dim;
  }
};

// No kernel starts until the step is packed, so a tile can be found before the wait for prior
// kernels. This comes first, or L1 might still hold an earlier step.
__device__ inline void invalidate_l1() { __threadfence(); }

__device__ inline RowTile row_tile(const AttentionParams& a, int entry, int kv_head, int base,
                                   int limit) {
  const Step& step = a.state.step;
  const int group = a.heads / a.cache.heads, offset = step.offsets[entry];
  const int rows = min(limit, (step.offsets[entry + 1] - offset) * group - base);
  if (rows <= 0) return {};
  const int* blocks = a.state.batch.blocks_of(step.entries[entry].row);
  return {blocks, kv_head, group, offset, step.positions[offset], base, rows};
}

// An upper bound, since the host does not know how the tokens divide among the prompts.
template <int Rows = kPrefillRows>
HOST_DEVICE int prefill_tiles(const AttentionParams& a) {
  return a.tokens * (a.heads / a.cache.heads) / Rows + a.entries - a.decodes;
}

// Entry e's tiles start at a bound that follows from its offset. The last tiles, which see the most
// keys, have the lowest numbers and so run first.
template <int Rows = kPrefillRows>
__device__ RowTile prefill_tile(const AttentionParams& a, int number, int kv_head) {
  const int tile = prefill_tiles<Rows>(a) - 1 - number, group = a.heads / a.cache.heads;
  const int* offsets = a.state.step.offsets;
  const auto first_tile = [&](int e) {
    return (offsets[e] - offsets[a.decodes]) * group / Rows + e - a.decodes;
  };
  int low = a.decodes, high = a.entries;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    (first_tile(middle) <= tile ? low : high) = middle;
  }
  return row_tile(a, low, kv_head, (tile - first_tile(low)) * Rows, Rows);
}

// This lane's upper or lower row, of a warp's 16 from `first` on. Past the end, the last row.
__device__ inline int own_row(const RowTile& tile, int first, int half) {
  return min(first + half * 8 + int(threadIdx.x) % 32 / 4, tile.rows - 1);
}

template <int Dim>
__device__ void set_positions(WarpAttention<Dim>& warp, const AttentionParams& a,
                              const RowTile& tile, int first) {
  warp.first_key = a.first_key;
  for (int half = 0; half < 2; ++half) {
    warp.position[half] = tile.position(own_row(tile, first, half));
  }
}

// One thread's part in copying a tile of keys, or of their values, as one of the block's first
// `Threads`. Positions from `end` on become zeros, because the cache may hold anything there.
template <int Dim, int Keys, int Threads>
struct KeyCopy {
  static constexpr int kParts = Dim / 8, kStride = Threads / kParts;
  static_assert(kStride % 8 == 0, "all of a thread's vecs are swizzled alike");
  const Bf16* keys;
  int slots[Keys / kStride];  // counted from `keys`
  int left;                   // positions from this thread's first to the end

  __device__ KeyCopy(const KVCache& cache, const RowTile& tile, int first, int end) {
    const int own = first + threadIdx.x / kParts, shift = __ffs(cache.block_size) - 1;
    keys = cache.vector(0, 0, tile.kv_head * cache.block_size) + threadIdx.x % kParts * 8;
    left = end - own;
#pragma unroll
    for (int i = 0; i < Keys / kStride; ++i) {
      const int position = min(own + i * kStride, end - 1);
      slots[i] = tile.blocks[position >> shift] * (2 * cache.heads * cache.block_size) +
                 (position & (cache.block_size - 1));
    }
  }

  // `offset` is 0 for the keys.
  __device__ void start(Bf16x8* tile, int offset) const {
    tile += tile_index<Keys>(threadIdx.x / kParts, threadIdx.x % kParts);
#pragma unroll
    for (int i = 0; i < Keys / kStride; ++i) {
      copy_async(tile + i * kStride * 8, keys + offset + int64_t{slots[i]} * Dim,
                 i * kStride < left);
    }
  }
};

void mla_attention(const AttentionParams& a, Workspace workspace);

#if TANDEM_ARCH == 90
template <int Dim, bool Quantized>
void prefill_attention_hopper(const AttentionParams& a, Workspace workspace);
#endif

}  // namespace tandem
