// Multi-head latent attention (MLA) on GPUs other than Hopper. A thread block takes 16 rows, and
// streams their context through shared memory 32 keys at a time, which fits on the smallest Ampere.
//
// Each of four warps has a quarter of the columns, of the queries as of the results. They add up
// their parts of the scores through shared memory, and then all run the same softmax.
#if TANDEM_ARCH != 90
#include "mla_tiles.cuh"

namespace tandem {
namespace {

constexpr int kRows = 16, kKeys = 32, kWarps = 4, kColumns = kRank / kWarps;

struct Shared {
  Bf16x8 stages[2][kKeys * kLatentVecs];
  float4 scores[kWarps][kKeys / 8][32];

  __device__ void reduce_across_warps(float (&own)[kKeys / 8][4]) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i) {
      scores[threadIdx.x / 32][i][lane] = {own[i][0], own[i][1], own[i][2], own[i][3]};
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i) {
      own[i][0] = own[i][1] = own[i][2] = own[i][3] = 0;
#pragma unroll
      for (int w = 0; w < kWarps; ++w) {
        const float4 part = scores[w][i][lane];
        own[i][0] += part.x, own[i][1] += part.y, own[i][2] += part.z, own[i][3] += part.w;
      }
    }
  }
};

template <bool Quantized>
__global__ void __launch_bounds__(32 * kWarps)
    mla_kernel(const __grid_constant__ AttentionParams a, int tiles_each,
               LatentPartialRow* partials) {
  extern __shared__ __align__(128) char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  wait_for_prior_kernels();
  const RowTile tile = latent_tile<kRows>(a, blockIdx.x, tiles_each);
  if (tile.rows <= 0) return;
  const KeySpan span = own_keys<kKeys>({0, tile.context()});
  if (span.begin >= span.end) return;
  mark_empty_splits(a, tile, span, partials);
  LatentLoader<kKeys, Quantized> loader(a.cache, tile, span);
  loader.fill(shared.stages[0]);

  const int quarter = threadIdx.x / 32, column = quarter * kColumns;
  WarpAttention<kColumns> warp;
  WarpAttention<kRopeDim / kWarps> rotated;  // only for its part of the scores
  set_causal_positions(warp, a, tile, 0);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = own_row(tile, 0, half);
    warp.set_query(half, tile.query(a, row) + column);
    rotated.set_query(half, a.rotated + tile.index(a, row) * kRopeDim + 16 * quarter);
  }
  for (int first = span.begin, stage = 0; first < span.end; first += kKeys, stage ^= 1) {
    wait_all_copies();
    __syncthreads();  // this tile has landed for all, and all are done with the one before
    loader.fill(shared.stages[stage ^ 1]);
    const Bf16x8* keys = shared.stages[stage];
    const Bf16x8* own = keys + tile_index<kKeys>(0, column / 8);
    float scores[kKeys / 8][4] = {};
    warp.score<kKeys>(scores, own);
    rotated.score<kKeys>(scores, keys + tile_index<kKeys>(0, kRank / 8), 2 * quarter);
    shared.reduce_across_warps(scores);
    warp.add_values<kKeys>(scores, own, first, a.scale * kLog2E);
  }
  write_rows(warp, a, tile, 0, column, partials);
}

}  // namespace

void latent_attention(const AttentionParams& a, const RotateQueriesParams& rotation,
                      Workspace workspace) {
  rotate_queries(a.state, rotation, a.tokens);
  const auto run = a.cache.is_quantized()
                       ? run_mla_kernel<mla_kernel<true>, kRows, 32 * kWarps, sizeof(Shared)>
                       : run_mla_kernel<mla_kernel<false>, kRows, 32 * kWarps, sizeof(Shared)>;
  run(a, workspace, 4 * num_sms());
}

}  // namespace tandem
#endif
