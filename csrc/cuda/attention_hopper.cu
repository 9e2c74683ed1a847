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

// A block's first ticket is its index. Every ticket leads to one more increment, so the counter
// wraps back to zero with the last.
__device__ RowTile claim_tile(const AttentionParams& a, unsigned* counter, bool is_first) {
  const unsigned tickets = prefill_tiles(a) * a.cache.heads;
  for (;; is_first = false) {
    const unsigned ticket = is_first ? blockIdx.x : gridDim.x + atomicInc(counter, tickets - 1);
    if (ticket >= tickets) return {};
    const RowTile tile = prefill_tile(a, ticket / a.cache.heads, ticket % a.cache.heads);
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

// Fills a stage from a quantized cache, in two halves for lack of registers.
template <int Dim>
__device__ void dequantize_stage(const KVCache& cache, const RowTile& tile, int slab, int first,
                                 int end, Shared<Dim>& shared, int stage) {
#pragma unroll 1
  for (int key = 0; key < kKeys; key += kKeys / 2) {
    QuantizedCopy<Dim, kKeys / 2, kGroupThreads> copy;
    copy.fetch(cache, {cache, tile, first + key, end}, slab);
    copy.template store<kKeys>(cache, shared.wait_empty(stage) + tile_index<kKeys>(key, 0));
  }
  wait_all_copies();  // the queries' copies
  shared.full[stage % kStages].arrive();
}

template <int Dim, bool Quantized>
__device__ void load(const AttentionParams& a, unsigned* counter, Shared<Dim>& shared) {
  for (int number = 0, stage = 0;; ++number) {
    if (threadIdx.x == 0) {
      const RowTile next = claim_tile(a, counter, number == 0);
      shared.taken.wait(number - 1);
      shared.tile = next;
      shared.posted.arrive();
    }
    __syncwarp();
    const RowTile tile = shared.wait_tile(number);
    if (tile.rows <= 0) break;
    shared.taken.arrive();
    fetch_queries<Dim>(a, tile, shared.queries);
    for (int first = 0, end = tile.context(); first < end; first += kKeys) {
      if constexpr (Quantized) {
#pragma unroll 1
        for (int slab = tile.kv_head; slab < a.cache.slabs; slab += a.cache.heads) {
          dequantize_stage(a.cache, tile, slab, first, end, shared, stage++);
        }
        continue;
      }
      const KeyCopy<Dim, kKeys, kGroupThreads> copy(a.cache, tile, first, end);
#pragma unroll
      for (int is_value = 0; is_value < 2; ++is_value, ++stage) {
        copy.start(shared.wait_empty(stage), is_value * a.cache.key_to_value());
        shared.full[stage % kStages].arrive_after_copies();
      }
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
  if (threadIdx.x == 0) shared.prepare();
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
