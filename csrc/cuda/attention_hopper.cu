// Prefill attention on Hopper, as a persistent kernel. Each SM has one thread block, whose producer
// warps claim tiles of 128 rows until none is left.
#if TANDEM_ARCH == 90
#include "attention_pipeline.cuh"
#include "attention_quantized.cuh"

namespace tandem {
namespace {

using namespace pipeline;

template <int Dim>
struct Shared : Stages<Dim> {
  Barrier posted, taken;  // one phase for each tile
  RowTile tile;
  alignas(128) Bf16x8 queries[kPrefillRows * Dim / 8];  // they land with a tile's first stage

  __device__ void prepare() { Stages<Dim>::prepare(), posted.init(1), taken.init(kThreads); }
  __device__ RowTile wait_tile(int number) {
    posted.wait(number);
    return tile;
  }
};

__device__ RowTile tile_of_ticket(const AttentionParams& a, unsigned ticket) {
  return prefill_tile(a, ticket / a.cache.heads, ticket % a.cache.heads);
}

// A block's first ticket is its index, and these are the later ones. Every ticket leads to one more
// increment, so the counter wraps back to zero with the last.
__device__ RowTile claim_tile(const AttentionParams& a, unsigned* counter) {
  const unsigned tickets = prefill_tiles(a) * a.cache.heads;
  for (;;) {
    const unsigned ticket = gridDim.x + atomicInc(counter, tickets - 1);
    if (ticket >= tickets) return {};
    const RowTile tile = tile_of_ticket(a, ticket);
    if (tile.rows > 0) return tile;
  }
}

// Each lane finds one row, and a warp copies its 32 a few at a time.
template <int Dim>
__device__ void fetch_queries(const AttentionParams& a, const RowTile& tile, Bf16x8* queries) {
  constexpr int kParts = Dim / 8;
  const int part = threadIdx.x % kParts, first = threadIdx.x / 32 * 32;
  const auto own = reinterpret_cast<uint64_t>(tile.query(a, threadIdx.x));
#pragma unroll 4
  for (int lane = threadIdx.x % 32 / kParts; lane < 32; lane += 32 / kParts) {
    const auto* query = reinterpret_cast<const Bf16*>(__shfl_sync(kFullWarp, own, lane));
    Bf16x8* target = queries + tile_index<kPrefillRows>(first + lane, part);
    if (first + lane < tile.rows) copy_async(target, query + 8 * part, true);
  }
}

// Fills a tile's stages: keys, their values, and so on.
template <int Dim>
__device__ void copy_stages(const KVCache& cache, const RowTile& tile, Shared<Dim>& shared,
                            int& stage) {
  for (int first = 0, end = tile.context(); first < end; first += kKeys) {
    const KeyCopy<Dim, kKeys, kGroupThreads> copy(cache, tile, first, end);
#pragma unroll
    for (int is_value = 0; is_value < 2; ++is_value, ++stage) {
      copy.start(shared.wait_empty(stage), is_value * cache.key_to_value());
      shared.full[stage % kStages].arrive_after_copies();
    }
  }
}

// The same from a quantized cache. Eight neighbours share a key, so a warp has 32 of a stage's.
// Each lane locates one and reads its scale. That leaves registers for most of a stage's codes, and
// the rest arrive while those are dequantized.
template <int Dim, uint4 (*Dequantize)(uint2, float)>
__device__ void dequantize_stages(const KVCache& cache, const RowTile& tile, Shared<Dim>& shared,
                                  int& stage) {
  using Layout = KeyLocations<kKeys, kGroupThreads>;
  constexpr int kAhead = Dim == 64 ? 8 : 5;  // of a thread's eight keys; more would spill
  const int lane = threadIdx.x % 32, last = tile.context() - 1;
  const int shift = __ffs(cache.block_size) - 1;
  // Positions past the last repeat it, because the cache may hold anything there.
  int position = min(int(threadIdx.x) / 32 * 4 + lane % 4 + lane / 4 * Layout::kStride, last);
  int block = tile.blocks[position >> shift];
#pragma unroll 1
  for (int left = 2 * (last / kKeys + 1); left > 0; --left, ++stage) {
    const int is_value = left % 2, slab = tile.kv_head + is_value * cache.heads;
    const int slot = position & (cache.block_size - 1);
    const auto own = reinterpret_cast<uint64_t>(cache.vector<char>(block, slab, slot));
    const float own_scale = *cache.scale(block, slab, slot);
    uint2 codes[Layout::kCount][Dim / 64];
    const auto fetch = [&](int i) {
      const auto* vector = reinterpret_cast<uint2*>(__shfl_sync(kFullWarp, own, 4 * i + lane / 8));
#pragma unroll
      for (int subtile = 0; subtile < Dim / 64; ++subtile) {
        codes[i][subtile] = __ldcg(vector + lane % 8 + 8 * subtile);
      }
    };
#pragma unroll
    for (int i = 0; i < kAhead; ++i) fetch(i);
    position = min(position + is_value * kKeys, last);
    block = tile.blocks[position >> shift];
    auto* target = reinterpret_cast<uint4*>(shared.wait_empty(stage));
#pragma unroll
    for (int i = 0; i < Layout::kCount; ++i) {
      const float scale = __shfl_sync(kFullWarp, own_scale, 4 * i + lane / 8);
#pragma unroll
      for (int subtile = 0; subtile < Dim / 64; ++subtile) {
        target[Layout::index(i, subtile)] = Dequantize(codes[i][subtile], scale);
      }
      if (i + kAhead < Layout::kCount) fetch(i + kAhead);
    }
    wait_all_copies();  // the queries' copies
    shared.full[stage % kStages].arrive();
  }
}

template <int Dim, bool Quantized>
__device__ void load(const AttentionParams& a, unsigned* counter, Shared<Dim>& shared) {
  for (int number = 0, stage = 0;; ++number) {
    if (threadIdx.x == 0) {
      const bool has_first = number == 0 && shared.tile.rows > 0;
      const RowTile next = has_first ? shared.tile : claim_tile(a, counter);
      shared.taken.wait(number - 1);
      shared.tile = next;
      shared.posted.arrive();
    }
    __syncwarp();
    const RowTile tile = shared.wait_tile(number);
    if (tile.rows <= 0) break;
    shared.taken.arrive();
    fetch_queries<Dim>(a, tile, shared.queries);
    if constexpr (!Quantized) {
      copy_stages(a.cache, tile, shared, stage);
    } else if (a.cache.element == KVElement::kFp8) {
      dequantize_stages<Dim, dequantize_fp8>(a.cache, tile, shared, stage);
    } else {
      dequantize_stages<Dim, dequantize_int8>(a.cache, tile, shared, stage);
    }
  }
  wait_all_copies();
}

template <int Dim>
__device__ void compute(const AttentionParams& a, Shared<Dim>& shared) {
  const int first = first_row();
  for (int number = 0, stage = 0;; ++number) {
    const RowTile tile = shared.wait_tile(number);
    if (tile.rows <= 0) return;
    const int count = ceil_div(tile.context(), kKeys), lane = threadIdx.x % 32;
    WarpAttention<Dim> warp;
    set_positions(warp, a, tile, first);
    shared.wait_full(stage);
#pragma unroll
    for (int d = 0; d < Dim / 16; ++d) {
      const int index = tile_index<kPrefillRows>(first + lane % 16, 2 * d + lane / 16);
      ldmatrix<false>(warp.query[d], shared.queries + index);
    }
    shared.taken.arrive();
    if (first / 64 * 64 < tile.rows) {
      attend(warp, shared, stage, count);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = first + half * 8 + lane / 4;
        warp.finish(half, a.out + tile.index(a, row) * Dim, row < tile.rows);
      }
    } else {
      shared.skip(stage, count);
    }
    stage += 2 * count;
  }
}

template <int Dim, bool Quantized>
__global__ void __launch_bounds__(kThreads, 1)
    hopper_attention_kernel(const __grid_constant__ AttentionParams a, unsigned* counter) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared<Dim>*>(memory);
  if (threadIdx.x == 0) {
    shared.prepare();
    invalidate_l1();
    shared.tile = tile_of_ticket(a, blockIdx.x);
  }
  __syncthreads();
  wait_for_prior_kernels();
  if (threadIdx.x < kGroupThreads) {
    become_producer();
    load<Dim, Quantized>(a, counter, shared);
  } else {
    become_consumer();
    compute(a, shared);
  }
}

}  // namespace

template <int Dim, bool Quantized>
void prefill_attention_hopper(const AttentionParams& a, Workspace workspace) {
  const int blocks = min_int(prefill_tiles(a) * a.cache.heads, num_sms());
  launch_with_large_smem<hopper_attention_kernel<Dim, Quantized>, sizeof(Shared<Dim>)>(
      blocks, kThreads, a, workspace.counter);
}

template void prefill_attention_hopper<64, false>(const AttentionParams&, Workspace);
template void prefill_attention_hopper<64, true>(const AttentionParams&, Workspace);
template void prefill_attention_hopper<128, false>(const AttentionParams&, Workspace);
template void prefill_attention_hopper<128, true>(const AttentionParams&, Workspace);

}  // namespace tandem
#endif
