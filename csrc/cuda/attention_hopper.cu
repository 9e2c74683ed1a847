// Prompt attention on Hopper. Each multiprocessor has one thread block, whose loading warps draw
// tiles of 128 rows until none is left.
#if TANDEM_ARCH == 90
#include "attention_int8.cuh"
#include "attention_pipeline.cuh"

namespace tandem {
namespace {

using namespace staged;

template <int Dim>
struct Shared : Stages<Dim> {
  Barrier posted, taken;  // a round for each tile
  RowTile tile;
  alignas(128) Octet queries[kPromptRows * Dim / 8];  // they land with a tile's first stage

  __device__ void prepare() { Stages<Dim>::prepare(), posted.expect(1), taken.expect(kThreads); }
  __device__ RowTile await_tile(int number) {
    posted.await(number);
    return tile;
  }
};

// A block's first ticket is its index. Every ticket leads to one more draw, so the counter wraps
// round to zero with the last.
__device__ RowTile draw_tile(const Attention& a, unsigned* counter, bool is_first) {
  const unsigned tickets = prompt_tiles(a) * a.cache.heads;
  for (;; is_first = false) {
    const unsigned ticket = is_first ? blockIdx.x : gridDim.x + atomicInc(counter, tickets - 1);
    if (ticket >= tickets) return {};
    const RowTile tile = prompt_tile(a, ticket / a.cache.heads, ticket % a.cache.heads);
    if (tile.rows > 0) return tile;
  }
}

// Each lane finds one row, and a warp copies its 32 a few at a time.
template <int Dim>
__device__ void fetch_queries(const Attention& a, const RowTile& tile, Octet* queries) {
  constexpr int kParts = Dim / 8;
  const int part = threadIdx.x % kParts, first = threadIdx.x / 32 * 32;
  const auto own = reinterpret_cast<uint64_t>(tile.query(a, threadIdx.x));
#pragma unroll 4
  for (int lane = threadIdx.x % 32 / kParts; lane < 32; lane += 32 / kParts) {
    const auto* query = reinterpret_cast<const Bf16*>(__shfl_sync(kFullWarp, own, lane));
    Octet* target = queries + tile_index<kPromptRows>(first + lane, part);
    if (first + lane < tile.rows) copy_async(target, query + 8 * part, true);
  }
}

// Fills a stage from an int8 cache, in two halves for lack of registers.
template <int Dim>
__device__ void widen_stage(const Cache& cache, const RowTile& tile, int slab, int first, int end,
                            Shared<Dim>& shared, int stage) {
#pragma unroll 1
  for (int key = 0; key < kKeys; key += kKeys / 2) {
    Int8Copy<Dim, kKeys / 2, kGroupThreads> copy;
    copy.fetch(cache, {cache, tile, first + key, end}, slab);
    copy.template store<kKeys>(shared.await_room(stage) + tile_index<kKeys>(key, 0));
  }
  await_all_copies();  // of the queries
  shared.filled[stage % kStages].arrive();
}

template <int Dim, bool Int8>
__device__ void load(const Attention& a, unsigned* counter, Shared<Dim>& shared) {
  for (int number = 0, stage = 0;; ++number) {
    if (threadIdx.x == 0) {
      const RowTile next = draw_tile(a, counter, number == 0);
      shared.taken.await(number - 1);
      shared.tile = next;
      shared.posted.arrive();
    }
    __syncwarp();
    const RowTile tile = shared.await_tile(number);
    if (tile.rows <= 0) break;
    shared.taken.arrive();
    fetch_queries<Dim>(a, tile, shared.queries);
    for (int first = 0, end = tile.context(); first < end; first += kKeys) {
      if constexpr (Int8) {
#pragma unroll 1
        for (int slab = tile.kv_head; slab < a.cache.slabs; slab += a.cache.heads) {
          widen_stage(a.cache, tile, slab, first, end, shared, stage++);
        }
        continue;
      }
      const KeyCopy<Dim, kKeys, kGroupThreads> copy(a.cache, tile, first, end);
#pragma unroll
      for (int is_value = 0; is_value < 2; ++is_value, ++stage) {
        copy.start(shared.await_room(stage), is_value * a.cache.key_to_value());
        shared.filled[stage % kStages].arrive_after_copies();
      }
    }
  }
  await_all_copies();
}

template <int Dim>
__device__ void compute(const Attention& a, Shared<Dim>& shared) {
  const int first = first_row();
  for (int number = 0, stage = 0;; ++number) {
    const RowTile tile = shared.await_tile(number);
    if (tile.rows <= 0) return;
    const int count = ceil_div(tile.context(), kKeys), lane = threadIdx.x % 32;
    WarpAttention<Dim> warp;
    set_positions(warp, a, tile, first);
    shared.await_stage(stage);
#pragma unroll
    for (int d = 0; d < Dim / 16; ++d) {
      const int index = tile_index<kPromptRows>(first + lane % 16, 2 * d + lane / 16);
      load_matrices<false>(warp.query[d], shared.queries + index);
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

template <int Dim, bool Int8>
__global__ void __launch_bounds__(kThreads, 1)
    hopper_attention_kernel(const __grid_constant__ Attention a, unsigned* counter) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared<Dim>*>(memory);
  if (threadIdx.x == 0) shared.prepare();
  __syncthreads();
  follow_earlier_kernels();
  if (threadIdx.x < kGroupThreads) {
    become_loader();
    load<Dim, Int8>(a, counter, shared);
  } else {
    become_computer();
    compute(a, shared);
  }
}

}  // namespace

template <int Dim, bool Int8>
void attend_prompts_on_hopper(const Attention& a, Workspace workspace) {
  const int blocks = least(prompt_tiles(a) * a.cache.heads, multiprocessors());
  launch_with_memory<hopper_attention_kernel<Dim, Int8>, sizeof(Shared<Dim>)>(blocks, kThreads, a,
                                                                              workspace.counter);
}

template void attend_prompts_on_hopper<64, false>(const Attention&, Workspace);
template void attend_prompts_on_hopper<64, true>(const Attention&, Workspace);
template void attend_prompts_on_hopper<128, false>(const Attention&, Workspace);
template void attend_prompts_on_hopper<128, true>(const Attention&, Workspace);

}  // namespace tandem
#endif
