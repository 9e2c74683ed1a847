// Multi-head latent attention (MLA) on Hopper, for the caches that mla_hopper.cu cannot copy in
// boxes: those in 8 bits, and those with blocks of under 8 keys. A thread block takes 64 rows, and
// streams their context through shared memory 64 keys at a time. Two stages and the queries fill
// that memory.
//
// Two warpgroups each accumulate half of the columns. The first also computes the scores and hands
// their softmax weights to the second, which meanwhile fetches the next keys.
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
  Bf16x8 stages[2][kKeys * kLatentVecs];
  Bf16x8 queries[kRows * kLatentVecs];
  // From each thread of the first warpgroup to its counterpart in the second.
  uint4 weights[kKeys / 16][kGroupThreads];
  float4 corrections_and_totals[kGroupThreads];
  Barrier weighed;  // once those are written
};

// Waits until a tile has landed for all threads, and all are done with the one before.
__device__ void wait_tile() {
  wait_all_copies();
  asm volatile("fence.proxy.async.shared::cta; barrier.sync 1, %0;" ::"n"(kThreads) : "memory");
}

__device__ void fetch_queries(const AttentionParams& a, const RowTile& tile, Bf16x8* queries) {
  const int part = threadIdx.x % 8;
  for (int row = threadIdx.x / 8; row < kRows; row += kGroupThreads / 8) {
    const int64_t index = tile.index(a, min(row, tile.rows - 1));
#pragma unroll
    for (int vec = 0; vec < kRank / 8; vec += 8) {
      copy_async(queries + tile_index<kRows>(row, vec + part),
                 a.queries + index * kRank + 8 * (vec + part), true);
    }
    copy_async(queries + tile_index<kRows>(row, kRank / 8 + part),
               a.rotated + index * kRopeDim + 8 * part, true);
  }
}

// `values` is the first of the group's subtiles.
__device__ void add_values(Warp& warp, const Weights& weights, const float (&correction)[2],
                           const Bf16x8* values) {
  auto& halves = reinterpret_cast<float (&)[2][16][4]>(warp.out);
  warp.rescale(correction);
  wgmma_fence(warp.out);
#pragma unroll
  for (int i = 0; i < 2 * kKeys / 16; ++i) {
    const uint64_t part =
        smem_descriptor<kKeys>(values) + tile_index<kKeys>(i / 2 * 16, i % 2 * 16);
    wgmma<true>(halves[i % 2], weights[i / 2], part, true);
  }
  wgmma_commit();
  wgmma_wait<0>(warp.out);
}

__device__ void run_scoring_warpgroup(const AttentionParams& a, const RowTile& tile, KeySpan span,
                                      Shared& shared, LatentPartialRow* partials) {
  const int first_row = threadIdx.x / 32 * 16;
  fetch_queries(a, tile, shared.queries);
  Warp warp;
  set_causal_positions(warp, a, tile, first_row);
  for (int first = span.begin, stage = 0; first < span.end; first += kKeys, stage ^= 1) {
    float scores[kKeys / 8][4], correction[2];
    Weights weights;
    const uint64_t queries = smem_descriptor<kRows>(shared.queries);
    const uint64_t keys = smem_descriptor<kKeys>(shared.stages[stage]);
    wait_tile();
    wgmma_fence(scores);
#pragma unroll
    for (int vec = 0; vec < kLatentVecs; vec += 2) {
      wgmma(scores, queries + tile_index<kRows>(0, vec), keys + tile_index<kKeys>(0, vec), vec > 0);
    }
    wgmma_commit();
    wgmma_wait<0>(scores);
    warp.online_softmax(scores, first, correction, a.scale * kLog2E);
    weights_to_bf16(scores, weights);
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) {
      shared.weights[k][threadIdx.x] = {weights[k][0], weights[k][1], weights[k][2], weights[k][3]};
    }
    shared.corrections_and_totals[threadIdx.x] = {correction[0], correction[1], warp.total[0],
                                                  warp.total[1]};
    shared.weighed.arrive();
    add_values(warp, weights, correction, shared.stages[stage]);
  }
  write_rows(warp, a, tile, first_row, 0, partials);
}

template <bool Quantized>
__device__ void run_loading_warpgroup(const AttentionParams& a, const RowTile& tile, KeySpan span,
                                      Shared& shared, LatentPartialRow* partials) {
  const int own = threadIdx.x - kGroupThreads;
  LatentLoader<kKeys, Quantized> loader(a.cache, tile, span);
  loader.fill(shared.stages[0]);
  Warp warp;
  for (int first = span.begin, stage = 0; first < span.end; first += kKeys, stage ^= 1) {
    wait_tile();
    loader.fill(shared.stages[stage ^ 1]);
    shared.weighed.wait(stage);
    Weights weights;
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) {
      const uint4 four = shared.weights[k][own];
      weights[k][0] = four.x, weights[k][1] = four.y;
      weights[k][2] = four.z, weights[k][3] = four.w;
    }
    const float4 sums = shared.corrections_and_totals[own];
    warp.total[0] = sums.z, warp.total[1] = sums.w;
    add_values(warp, weights, {sums.x, sums.y},
               shared.stages[stage] + tile_index<kKeys>(0, kColumns / 8));
  }
  write_rows(warp, a, tile, own / 32 * 16, kColumns, partials);
}

template <bool Quantized>
__global__ void __launch_bounds__(kThreads, 1)
    mla_kernel(const __grid_constant__ AttentionParams a, int tiles_each,
               LatentPartialRow* partials) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) shared.weighed.init(kGroupThreads);
  wait_for_prior_kernels();
  const RowTile tile = latent_tile<kRows>(a, blockIdx.x, tiles_each);
  if (tile.rows <= 0) return;
  const KeySpan span = own_keys<kKeys>({0, tile.context()});
  if (span.begin >= span.end) return;
  mark_empty_splits(a, tile, span, partials);
  // The shuffle tells the compiler that the branch is warp-uniform.
  if (__shfl_sync(kFullWarp, threadIdx.x / kGroupThreads, 0) == 0) {
    run_scoring_warpgroup(a, tile, span, shared, partials);
  } else {
    run_loading_warpgroup<Quantized>(a, tile, span, shared, partials);
  }
}

}  // namespace

void rowwise_mla_attention(const AttentionParams& a, Workspace workspace) {
  const auto run = a.cache.is_quantized()
                       ? run_mla_kernel<mla_kernel<true>, kRows, kThreads, sizeof(Shared)>
                       : run_mla_kernel<mla_kernel<false>, kRows, kThreads, sizeof(Shared)>;
  run(a, workspace, 2 * num_sms());
}

}  // namespace tandem
#endif
