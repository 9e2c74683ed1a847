// Latent attention on Hopper. A thread block takes 64 rows, and streams their context through
// shared memory 64 keys at a time. Two stages and the queries fill that memory.
//
// Two groups of four warps each add up half of the columns. The first also makes the scores and
// hands their weights to the second, which meanwhile fetches the next keys.
#if TANDEM_ARCH == 90
#include "hopper.cuh"
#include "mla_tiles.cuh"

namespace tandem {
namespace {

constexpr int kRows = 64, kKeys = 64, kGroupThreads = 128, kThreads = 2 * kGroupThreads;
constexpr int kColumns = kRank / 2;
using Warp = WarpAttention<kColumns>;
using Weights = uint32_t[kKeys / 16][4];

struct Shared {
  Octet stages[2][kKeys * kLatentOctets];
  Octet queries[kRows * kLatentOctets];
  // From each thread of the first group to its like in the second.
  uint4 weights[kKeys / 16][kGroupThreads];
  float4 decays_and_totals[kGroupThreads];
};

// Until a tile has landed for all, and all are done with the one before.
__device__ void await_tile() {
  await_all_copies();
  asm volatile("fence.proxy.async.shared::cta; bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

__device__ void post_weights() { asm volatile("bar.arrive 2, %0;" ::"n"(kThreads) : "memory"); }
__device__ void await_weights() { asm volatile("bar.sync 2, %0;" ::"n"(kThreads) : "memory"); }

__device__ void fetch_queries(const Attention& a, const RowTile& tile, Octet* queries) {
  const int part = threadIdx.x % 8;
  for (int row = threadIdx.x / 8; row < kRows; row += kGroupThreads / 8) {
    const int64_t index = tile.index(a, min(row, tile.rows - 1));
#pragma unroll
    for (int octet = 0; octet < kRank / 8; octet += 8) {
      copy_async(queries + tile_index<kRows>(row, octet + part),
                 a.queries + index * kRank + 8 * (octet + part), true);
    }
    copy_async(queries + tile_index<kRows>(row, kRank / 8 + part),
               a.rotated + index * kRopeDim + 8 * part, true);
  }
}

// `values` is the first of the group's panels.
__device__ void add_values(Warp& warp, const Weights& weights, const float (&decay)[2],
                           const Octet* values) {
  auto& halves = reinterpret_cast<float (&)[2][16][4]>(warp.out);
  warp.rescale(decay);
  open_products(warp.out);
#pragma unroll
  for (int i = 0; i < 2 * kKeys / 16; ++i) {
    const uint64_t part = describe<kKeys>(values) + tile_index<kKeys>(i / 2 * 16, i % 2 * 16);
    start_product<true>(halves[i % 2], weights[i / 2], part, true);
  }
  close_products();
  await_products<0>(warp.out);
}

__device__ void lead(const Attention& a, const RowTile& tile, KeySpan span, Shared& shared,
                     LatentSums* partials) {
  const int first_row = threadIdx.x / 32 * 16;
  fetch_queries(a, tile, shared.queries);
  Warp warp;
  set_positions(warp, a, tile, first_row);
  for (int first = span.begin, stage = 0; first < span.end; first += kKeys, stage ^= 1) {
    float scores[kKeys / 8][4], decay[2];
    Weights weights;
    const uint64_t queries = describe<kRows>(shared.queries);
    const uint64_t keys = describe<kKeys>(shared.stages[stage]);
    await_tile();
    open_products(scores);
#pragma unroll
    for (int octet = 0; octet < kLatentOctets; octet += 2) {
      start_product(scores, queries + tile_index<kRows>(0, octet),
                    keys + tile_index<kKeys>(0, octet), octet > 0);
    }
    close_products();
    await_products<0>(scores);
    warp.weigh(scores, first, decay, a.scale * kLog2E);
    narrow_weights(scores, weights);
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) {
      shared.weights[k][threadIdx.x] = {weights[k][0], weights[k][1], weights[k][2], weights[k][3]};
    }
    shared.decays_and_totals[threadIdx.x] = {decay[0], decay[1], warp.total[0], warp.total[1]};
    post_weights();
    add_values(warp, weights, decay, shared.stages[stage]);
  }
  deliver(warp, a, tile, first_row, 0, partials);
}

template <bool Int8>
__device__ void follow(const Attention& a, const RowTile& tile, KeySpan span, Shared& shared,
                       LatentSums* partials) {
  const int own = threadIdx.x - kGroupThreads;
  LatentFeed<kKeys, Int8> feed(a.cache, tile, span);
  feed.fill(shared.stages[0]);
  Warp warp;
  for (int first = span.begin, stage = 0; first < span.end; first += kKeys, stage ^= 1) {
    await_tile();
    feed.fill(shared.stages[stage ^ 1]);
    await_weights();
    Weights weights;
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) {
      const uint4 four = shared.weights[k][own];
      weights[k][0] = four.x, weights[k][1] = four.y;
      weights[k][2] = four.z, weights[k][3] = four.w;
    }
    const float4 sums = shared.decays_and_totals[own];
    warp.total[0] = sums.z, warp.total[1] = sums.w;
    add_values(warp, weights, {sums.x, sums.y},
               shared.stages[stage] + tile_index<kKeys>(0, kColumns / 8));
  }
  deliver(warp, a, tile, own / 32 * 16, kColumns, partials);
}

template <bool Int8>
__global__ void __launch_bounds__(kThreads, 1)
    latent_kernel(const __grid_constant__ Attention a, int tiles_each, LatentSums* partials) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  follow_earlier_kernels();
  const RowTile tile = latent_tile<kRows>(a, tiles_each);
  if (tile.rows <= 0) return;
  const KeySpan span = own_keys<kKeys>(a, tile, partials);
  if (span.begin >= span.end) return;
  // The shuffle tells the compiler that a warp's lanes agree.
  if (__shfl_sync(kFullWarp, threadIdx.x / kGroupThreads, 0) == 0) {
    lead(a, tile, span, shared, partials);
  } else {
    follow<Int8>(a, tile, span, shared, partials);
  }
}

}  // namespace

void attend_latents(const Attention& a, Workspace workspace) {
  const auto run = a.cache.is_int8
                       ? run_latent<latent_kernel<true>, kRows, kThreads, sizeof(Shared)>
                       : run_latent<latent_kernel<false>, kRows, kThreads, sizeof(Shared)>;
  run(a, workspace, 2 * multiprocessors());
}

}  // namespace tandem
#endif
