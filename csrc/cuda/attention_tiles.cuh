// What the attention kernels share: how rows are tiled, and how keys reach shared memory.
//
// A "row" is one token with one query head, and the rows of an entry that share a KV head are
// tiled together, so each key is read once for the whole group.
#pragma once

#include "../attention.h"
#include "attention_warp.cuh"

namespace tandem {

constexpr int kPrefillRows = 128;

struct KeySpan {
  int begin, end;

  __device__ bool has(int position) const {
    return unsigned(position - begin) < unsigned(end - begin);
  }
  __device__ int nearest(int position) const { return max(begin, min(position, end - 1)); }
};

// The host works it out, so that it takes no registers.
inline ScoreScale score_scale(const AttentionParams& a) {
  if (a.soft_cap) return {a.soft_cap * kLog2E, a.scale / a.soft_cap};
  return a.scale * kLog2E;
}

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
    return a.queries + (token(row) * a.stride + (head(row) << a.gated)) * a.cache.head_dim;
  }
  // `last_keys` may be read only after the wait for prior kernels.
  __device__ int last_key(const AttentionParams& a, int row) const {
    return a.last_keys ? __ldcg(a.last_keys + token(row)) : position(row);
  }
  // The keys that some row sees. At other positions, the table and the cache may hold anything.
  __device__ KeySpan visible(const AttentionParams& a) const {
    return {a.window_start(position(0)), last_key(a, rows - 1) + 1};
  }
};

__device__ inline RowTile row_tile(const AttentionParams& a, int entry, int kv_head, int base,
                                   int limit) {
  const Step& step = a.state.step;
  const int group = a.heads / a.cache.heads, offset = step.offsets[entry];
  const int rows = min(limit, (step.offsets[entry + 1] - offset) * group - base);
  if (rows <= 0) return {};
  const int* blocks = a.state.batch.blocks_of(step.entries[entry].row);
  return {blocks, kv_head, group, offset, step.positions[offset], base, rows};
}

// Each decoding entry has as many tiles along blockIdx.y. The last entries run first.
template <int Rows>
__device__ RowTile decode_tile(const AttentionParams& a, int kv_head) {
  const int tiles = gridDim.y / a.decodes, entry = a.decodes - 1 - blockIdx.y / tiles;
  return row_tile(a, entry, kv_head, blockIdx.y % tiles * Rows, Rows);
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

template <class Warp>
__device__ void set_positions(Warp& warp, const AttentionParams& a, const RowTile& tile,
                              int first) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = own_row(tile, first, half);
    warp.first_key[half] = max(a.first_key, a.window_start(tile.position(row)));
    warp.position[half] = tile.last_key(a, row);
  }
}

// One thread's part in copying the tile of keys from `first` on, or of their values, as one of the
// block's first `Threads`. Positions outside `span` become zeros.
template <int Dim, int Keys, int Threads>
struct KeyCopy {
  static constexpr int kLanes = Threads / Keys > 8 ? Threads / Keys : 8;  // that share a key
  static constexpr int kStride = Threads / kLanes, kCount = Keys / kStride;
  static_assert(kStride % 8 == 0, "all of a thread's vecs are swizzled alike");
  const Bf16* keys[kCount];  // this thread's first vec of each
  KeySpan span;
  int own;  // the position of its first key

  __device__ KeyCopy(const KVCache& cache, const RowTile& tile, int first, KeySpan span)
      : span(span), own(first + threadIdx.x / kLanes) {
    const int shift = __ffs(cache.block_size) - 1;
    const unsigned block_bytes = cache.slabs * cache.slab_bytes;
    const char* slab = cache.vector<char>(0, tile.kv_head, 0) + threadIdx.x % kLanes * 16;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int position = span.nearest(own + i * kStride);
      const unsigned block = tile.blocks[position >> shift];
      const unsigned slot = position & (cache.block_size - 1);
      const char* key = slab + uint64_t{slot} * (2 * Dim) + uint64_t{block} * block_bytes;
      keys[i] = reinterpret_cast<const Bf16*>(key);
    }
  }

  // Into the L2 cache, a line for each of a key's first lanes.
  __device__ void prefetch(int offset) const {
    const int part = threadIdx.x % kLanes;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (64 * part < Dim) prefetch_to_l2(keys[i] + offset + 56 * part);
    }
  }

  // `offset` is 0 for the keys.
  __device__ void start(Bf16x8* tile, int offset) const {
    const int part = threadIdx.x % kLanes;
    tile += tile_index<Keys>(threadIdx.x / kLanes, part);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
#pragma unroll
      for (int vec = 0; vec < Dim / 8; vec += kLanes) {
        if (vec + kLanes > Dim / 8 && vec + part >= Dim / 8) break;
        copy_async(tile + vec * Keys + i * kStride * 8, keys[i] + offset + 8 * vec,
                   span.has(own + i * kStride));
      }
    }
  }
};

#if TANDEM_ARCH == 90
void prefill_attention_hopper(const AttentionParams& a, Workspace workspace);
// For the decoding entries, with the bits that the above would give them.
bool suits_ordered_attention(const AttentionParams& a);
void ordered_attention(AttentionParams a);
#endif

}  // namespace tandem
