// Prefill attention on Hopper, as a persistent kernel. Each SM has one thread block, whose producer
// warps claim tiles of 128 rows until none is left. With heads of 512 a tile has 64 rows: both
// consumers work out their scores, and each sums half of the columns.
#if TANDEM_ARCH == 90
#include "attention_pipeline.cuh"
#include "attention_quantized.cuh"
#include "head_sizes.cuh"

namespace tandem {
namespace {

using namespace pipeline;

template <int Dim>
struct Shared : Stages<Dim> {
  static constexpr int kColumns = Dim > 256 ? 256 : Dim, kRows = kPrefillRows * kColumns / Dim;
  Barrier posted, taken;  // one phase for each tile
  RowTile tile;
  alignas(1024) Bf16x8 queries[tile_size(kRows, Dim)];  // they land with a tile's first stage

  __device__ void prepare() { Stages<Dim>::prepare(), posted.init(1), taken.init(kThreads); }
  __device__ RowTile wait_tile(int number) {
    posted.wait(number);
    return tile;
  }
};

template <int Rows>
__device__ RowTile tile_of_ticket(const AttentionParams& a, unsigned ticket) {
  return prefill_tile<Rows>(a, ticket / a.cache.heads, ticket % a.cache.heads);
}

// A block's first ticket is its index, and these are the later ones. Every ticket leads to one more
// increment, so the counter wraps back to zero with the last.
template <int Rows>
__device__ RowTile claim_tile(const AttentionParams& a, unsigned* counter) {
  const unsigned tickets = prefill_tiles<Rows>(a) * a.cache.heads;
  for (;;) {
    const unsigned ticket = gridDim.x + atomicInc(counter, tickets - 1);
    if (ticket >= tickets) return {};
    const RowTile tile = tile_of_ticket<Rows>(a, ticket);
    if (tile.rows > 0) return tile;
  }
}

// Each lane finds one row, and a warp copies its quarter of the rows a few at a time.
template <int Dim>
__device__ void fetch_queries(const AttentionParams& a, const RowTile& tile, Bf16x8* queries) {
  constexpr int kRows = Shared<Dim>::kRows, kLanes = Dim == 64 ? 8 : 16;  // that share a row
  const int part = threadIdx.x % kLanes, first = threadIdx.x / 32 * (kRows / 4);
  const auto own = reinterpret_cast<uint64_t>(tile.query(a, first + threadIdx.x % 32));
#pragma unroll 4
  for (int lane = threadIdx.x % 32 / kLanes; lane < kRows / 4; lane += 32 / kLanes) {
    const auto* query = reinterpret_cast<const Bf16*>(__shfl_sync(kFullWarp, own, lane));
    Bf16x8* target = queries + tile_index<kRows>(first + lane, part);
    if (first + lane >= tile.rows || part >= Dim / 8) continue;
#pragma unroll
    for (int vec = 0; vec < Dim / 8; vec += kLanes) {
      copy_async(target + vec * kRows, query + 8 * (vec + part), true);
    }
  }
}

// Fills a tile's stages: keys, their values, and so on. Each starts at a multiple of its size.
template <int Dim>
__device__ void copy_stages(const KVCache& cache, const RowTile& tile, KeySpan span,
                            Shared<Dim>& shared, int& stage) {
  constexpr int kKeys = Shared<Dim>::kStageKeys;
  for (int first = span.begin / kKeys * kKeys; first < span.end; first += kKeys) {
    const KeyCopy<Dim, kKeys, kGroupThreads> copy(cache, tile, first, span);
#pragma unroll
    for (int is_value = 0; is_value < 2; ++is_value, ++stage) {
      copy.start(shared.wait_empty(stage), is_value * cache.key_to_value());
      shared.full[stage % shared.kCount].arrive_after_copies();
    }
  }
}

// The same from a quantized cache. Eight neighbours share a key, and a warp has a quarter of a
// stage's. Each lane locates one and reads its scale. That leaves registers for most of a stage's
// codes, and the rest arrive while those are dequantized. Positions outside `span` repeat the
// nearest in it.
template <int Dim, uint4 (*Dequantize)(uint2, float)>
__device__ void dequantize_stages(const KVCache& cache, const RowTile& tile, KeySpan span,
                                  Shared<Dim>& shared, int& stage) {
  constexpr int kKeys = Shared<Dim>::kStageKeys, kSubtiles = (Dim + 63) / 64;
  using Layout = KeyLocations<kKeys, kGroupThreads>;
  constexpr int kAhead = Dim == 64 ? 8 : 10 / kSubtiles;  // of a thread's keys; more would spill
  const int lane = threadIdx.x % 32, shift = __ffs(cache.block_size) - 1;
  const auto has = [&](int subtile) { return Dim % 64 == 0 || 8 * subtile + lane % 8 < Dim / 8; };
  int position = span.begin / kKeys * kKeys + threadIdx.x / 32 * 4 + lane % 4 +
                 lane / 4 % Layout::kCount * Layout::kStride;
  int block = tile.blocks[span.nearest(position) >> shift];
#pragma unroll 1
  for (int left = 2 * (ceil_div(span.end, kKeys) - span.begin / kKeys); left > 0; --left, ++stage) {
    const int is_value = left % 2, slab = tile.kv_head + is_value * cache.heads;
    const int slot = span.nearest(position) & (cache.block_size - 1);
    const auto own = reinterpret_cast<uint64_t>(cache.vector<char>(block, slab, slot));
    const float own_scale = *cache.scale(block, slab, slot);
    uint2 codes[Layout::kCount][kSubtiles];
    const auto fetch = [&](int i) {
      const auto* vector = reinterpret_cast<uint2*>(__shfl_sync(kFullWarp, own, 4 * i + lane / 8));
#pragma unroll
      for (int subtile = 0; subtile < kSubtiles; ++subtile) {
        codes[i][subtile] = has(subtile) ? __ldcg(vector + lane % 8 + 8 * subtile) : uint2{};
      }
    };
#pragma unroll
    for (int i = 0; i < kAhead; ++i) fetch(i);
    position += is_value * kKeys;
    block = tile.blocks[span.nearest(position) >> shift];
    auto* target = reinterpret_cast<uint4*>(shared.wait_empty(stage));
#pragma unroll
    for (int i = 0; i < Layout::kCount; ++i) {
      const float scale = __shfl_sync(kFullWarp, own_scale, 4 * i + lane / 8);
#pragma unroll
      for (int subtile = 0; subtile < kSubtiles; ++subtile) {
        target[Layout::index(i, subtile)] = Dequantize(codes[i][subtile], scale);
      }
      if (i + kAhead < Layout::kCount) fetch(i + kAhead);
    }
    wait_all_copies();  // the queries' copies
    shared.full[stage % shared.kCount].arrive();
  }
}

template <int Dim, bool Quantized>
__device__ void load(const AttentionParams& a, unsigned* counter, Shared<Dim>& shared) {
  for (int number = 0, stage = 0;; ++number) {
    if (threadIdx.x == 0) {
      const bool has_first = number == 0 && shared.tile.rows > 0;
      const RowTile next = has_first ? shared.tile : claim_tile<Shared<Dim>::kRows>(a, counter);
      shared.taken.wait(number - 1);
      shared.tile = next;
      shared.posted.arrive();
    }
    __syncwarp();
    const RowTile tile = shared.wait_tile(number);
    if (tile.rows <= 0) break;
    shared.taken.arrive();
    fetch_queries<Dim>(a, tile, shared.queries);
    const KeySpan span = tile.visible(a);
    if constexpr (!Quantized) {
      copy_stages(a.cache, tile, span, shared, stage);
    } else if (a.cache.element == KVElement::kFp8) {
      dequantize_stages<Dim, dequantize_fp8>(a.cache, tile, span, shared, stage);
    } else {
      dequantize_stages<Dim, dequantize_int8>(a.cache, tile, span, shared, stage);
    }
  }
  wait_all_copies();
}

// Writes the results of a warp's rows from `first` on, for its columns from `column` on.
template <bool Plain, int Columns>
__device__ void write_rows(WarpAttention<Columns>& warp, const AttentionParams& a,
                           const RowTile& tile, int first, int column) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = own_row(tile, first, half), dim = a.cache.head_dim;
    const bool wanted = first + half * 8 + threadIdx.x % 32 / 4 < tile.rows;
    Bf16* out = a.out + tile.index(a, row) * dim + column;
    if (a.sinks) warp.add_sink(half, a.sinks[tile.head(row)]);
    if (!Plain && a.gated) {
      warp.template finish<true>(half, out, wanted, Columns / 8, tile.query(a, row) + dim + column);
    } else {
      warp.finish(half, out, wanted);
    }
  }
}

template <bool Plain, int Dim>
__device__ void compute(const AttentionParams& a, ScoreScale scale, Shared<Dim>& shared) {
  using S = Shared<Dim>;
  constexpr int kKeys = S::kStageKeys, kRows = S::kRows;
  const int first = first_row() % kRows, group_first = first / 64 * 64;
  const int column = kRows == kPrefillRows ? 0 : first_row() / kRows * S::kColumns;
  const WideRows wide{smem_descriptor<kRows>(shared.queries + tile_index<kRows>(group_first, 0)),
                      8 * kRows, column, &shared.taken};
  for (int number = 0, stage = 0;; ++number) {
    const RowTile tile = shared.wait_tile(number);
    if (tile.rows <= 0) return;
    const KeySpan span = tile.visible(a);
    const int skipped = span.begin / kKeys, count = ceil_div(span.end, kKeys) - skipped;
    const bool has_rows = group_first < tile.rows;
    WarpAttention<S::kColumns> warp;
    set_positions(warp, a, tile, first);
    if constexpr (!S::kWide) {
      const int lane = threadIdx.x % 32;
      shared.wait_full(stage);
#pragma unroll
      for (int d = 0; d < Dim / 16; ++d) {
        const int index = tile_index<kRows>(first + lane % 16, 2 * d + lane / 16);
        ldmatrix<false>(warp.query[d], shared.queries + index);
      }
    }
    if (!S::kWide || !has_rows) shared.taken.arrive();
    if (has_rows) {
      attend(warp, shared, stage, count, scale, skipped * kKeys, wide);
      write_rows<Plain>(warp, a, tile, first, column);
    } else {
      shared.skip(stage, count);
    }
    stage += 2 * count;
  }
}

// With few tiles, as when this kernel decodes a few rows for --deterministic, memory is idle until
// it starts. So the first of the keys and values that earlier steps wrote go to L2 meanwhile.
__device__ void prefetch_context(const AttentionParams& a, const RowTile& tile) {
  constexpr int kLine = 128, kMostKeys = 1024;
  if (tile.rows <= 0 || gridDim.x > 64) return;
  const KVCache& cache = a.cache;
  const int begin = a.window_start(tile.position(0)),
            end = min(tile.first_position, begin + kMostKeys);
  const int bytes = cache.head_dim * (cache.is_quantized() ? 1 : 2);
#pragma unroll 1
  for (int position = begin + threadIdx.x; position < end; position += kThreads) {
    const int block = __ldcg(tile.blocks + position / cache.block_size);
    const char* key =
        cache.vector<char>(block, tile.kv_head, 0) + position % cache.block_size * bytes;
#pragma unroll 1
    for (int at = 0; at < bytes; at += kLine) {
      prefetch_to_l2(key + at), prefetch_to_l2(key + at + cache.heads * cache.slab_bytes);
    }
  }
}

// A `Plain` kernel has no code for soft caps and gates.
template <int Dim, bool Quantized, bool Plain>
__global__ void __launch_bounds__(kThreads, 1)
    hopper_attention_kernel(const __grid_constant__ AttentionParams a, ScoreScale scale,
                            unsigned* counter) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared<Dim>*>(memory);
  if (threadIdx.x == 0) {
    shared.prepare();
    invalidate_l1();
    shared.tile = tile_of_ticket<Shared<Dim>::kRows>(a, blockIdx.x);
  }
  __syncthreads();
  const RowTile first = shared.tile;
  __syncthreads();  // the producer writes the tile again
  start_next_kernel();
  prefetch_context(a, first);
  wait_without_starting_next();
  if (threadIdx.x < kGroupThreads) {
    become_producer();
    load<Dim, Quantized>(a, counter, shared);
  } else {
    become_consumer();
    compute<Plain>(a, Plain ? ScoreScale(scale.factor) : scale, shared);
  }
}

template <int Dim, bool Quantized, bool Plain = false>
void run(const AttentionParams& a, Workspace workspace) {
  const int blocks = min_int(prefill_tiles<Shared<Dim>::kRows>(a) * a.cache.heads, num_sms());
  launch_with_large_smem<hopper_attention_kernel<Dim, Quantized, Plain>, sizeof(Shared<Dim>)>(
      blocks, kThreads, a, score_scale(a), workspace.counter);
}

}  // namespace

void prefill_attention_hopper(const AttentionParams& a, Workspace workspace) {
  const KVCache& c = a.cache;
  if (!a.soft_cap && !a.gated) {  // the commonest layers
    if (c.head_dim == 64 && !c.is_quantized()) return run<64, false, true>(a, workspace);
    if (c.head_dim == 128 && !c.is_quantized()) return run<128, false, true>(a, workspace);
    if (c.head_dim == 128) return run<128, true, true>(a, workspace);
    if (c.head_dim == 256 && !c.is_quantized()) return run<256, false, true>(a, workspace);
  }
  with_head_size(a.cache.head_dim, [&](auto dim) {
    (a.cache.is_quantized() ? run<dim(), true> : run<dim(), false>)(a, workspace);
  });
}

}  // namespace tandem
#endif
