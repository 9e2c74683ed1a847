// Multi-head latent attention (MLA) on Hopper. A thread block takes 64 rows, and the copy engine
// streams their context through three stages of shared memory, 64 keys at a time.
//
// The first warpgroup holds the queries in registers, and computes scores and their softmax. The
// other two each accumulate half of the columns, and start the copies. The tensor cores take turns:
// they score a tile, and accumulate the tile before it during that softmax.
//
// With 128 heads, a token's two blocks form a cluster, and each fetches half of the keys for both.
#if TANDEM_ARCH == 90
#include "hopper.cuh"
#include "mla_tiles.cuh"
#include "tensor_map.cuh"
// After those, which define `to_act`.
#include "../mla.h"

namespace tandem {
namespace {

constexpr int kRows = 64, kKeys = 64, kStages = 3, kGroupThreads = 128, kThreads = 384;
constexpr int kColumns = kRank / 2, kSummingWarps = 8;
constexpr int kBoxKeys = kKeys / kSummingWarps;  // of one copy, which must lie in one KV block
constexpr int kBoxVecs = kBoxKeys * kRank / 8;
constexpr int kHeld = kRank - 16;  // of a query; registers for the rest are lacking

struct Params {
  CUtensorMap latents, rotated;
  AttentionParams a;
  RotateQueriesParams rotation;
  int cluster;
  bool is_read_once;  // whether one cluster has all the rows that see a key
};

struct Stage {
  Bf16x8 latents[kSummingWarps][kBoxVecs];  // each is a tile of `kBoxKeys` rows
  Bf16x8 rotated[kKeys * kRopeDim / 8];     // and, once they are scored, the softmax weights

  __device__ uint64_t describe_latents() const {
    return smem_descriptor<kBoxKeys, kBoxVecs>(latents[0]);
  }
};

struct Shared {
  Stage stages[kStages];
  Bf16x8 rotated_queries[kRows * kRopeDim / 8];
  union {
    Bf16x8 unheld_queries[2][kRows];
    float4 totals_and_maxima[kGroupThreads];  // at the end, like the corrections
  };
  float2 corrections[kStages][kGroupThreads / 4];  // from the scoring threads to their counterparts
  // A stage passes them in this order. It is `due` when the next has almost been scored.
  Barrier full[kStages], scored[kStages], due[kStages], empty[kStages];

  // The queries lie where the last stage will, until they are in registers.
  __device__ Bf16x8* queries() { return stages[kStages - 1].latents[0]; }
};

// RoPE, in shared memory. A lane has one pair of its warp's rows. It finds the angle for the first
// while they are on their way, and with 64 heads or more that is the only one.
__device__ void rotate_when_fetched(const RopeParams& rope, const RowTile& tile, Shared& shared) {
  const auto at = [&](int row) {
    return PairRotation(rope, tile.position(row), threadIdx.x % 32, kRopeDim / 2);
  };
  const bool is_one_token = tile.position(0) == tile.position(tile.rows - 1);
  PairRotation pair = at(0);
  wait_all_copies();
  __syncthreads();
#pragma unroll 1
  for (int row = threadIdx.x / 32; row < tile.rows; row += kThreads / 32) {
    if (!is_one_token) pair = at(row);
    const auto value = [&](int i) -> Bf16& {
      return shared.rotated_queries[tile_index<kRows>(row, i / 8)].at[i % 8];
    };
    Bf16 &x = value(pair.first), &y = value(pair.second);
    pair.rotate(x, y, x, y);
  }
}

__device__ void fetch_queries(const Params& p, const RowTile& tile, Shared& shared) {
  const AttentionParams& a = p.a;
  const int part = threadIdx.x % 8;
  for (int row = threadIdx.x / 8; row < kRows; row += kThreads / 8) {
    const int64_t index = tile.index(a, min(row, tile.rows - 1));
#pragma unroll
    for (int subtile = 0; subtile < kRank / 64; ++subtile) {
      const int vec = 8 * subtile + part;
      Bf16x8* target = vec < kHeld / 8 ? shared.queries() + tile_index<kRows>(row, vec)
                                       : &shared.unheld_queries[vec % 2][row];
      copy_async(target, a.queries + index * kRank + 8 * vec, true);
    }
    copy_async(shared.rotated_queries + tile_index<kRows>(row, part),
               p.rotation.input(index) + 8 * part, true);
  }
  rotate_when_fetched(p.rotation.rope, tile, shared);
  fence_async_proxy();
  __syncthreads();
}

// A summing warp's part in the copies: one box of each tile.
class BoxLoader {
 public:
  __device__ BoxLoader(const Params& p, const RowTile& tile, KeySpan span, int warp)
      : p_(p),
        blocks_(tile.blocks),
        first_(span.begin + kBoxKeys * warp),
        end_(span.end),
        warp_(warp) {}

  // The KV block of a tile's box, or -1 past the end, which the copy engine reads as zeros.
  __device__ int find(int tile) const {
    const int position = first_ + tile * kKeys;
    return is_own() && position < end_ ? blocks_[position >> __ffs(block_size()) - 1] : -1;
  }

  __device__ void copy(Shared& shared, int stage, int tile, int block) const {
    Barrier& full = shared.full[stage];
    if (threadIdx.x == kGroupThreads) full.arrive_and_expect(sizeof(Stage));
    if (is_own() && elect_one()) {
      Stage& target = shared.stages[stage];
      const int4 at{0, slot(tile), 0, block};
      Bf16x8* rotated = target.rotated + tile_index<kKeys>(kBoxKeys * warp_, 0);
      if (p_.cluster > 1) {
        multicast_box(target.latents[warp_], &p_.latents, at, full, 2, p_.is_read_once);
        multicast_box(rotated, &p_.rotated, at, full, 2, p_.is_read_once);
      } else {
        copy_box(target.latents[warp_], &p_.latents, at, full, p_.is_read_once);
        copy_box(rotated, &p_.rotated, at, full, p_.is_read_once);
      }
    }
    __syncwarp();
  }

 private:
  __device__ bool is_own() const { return ((warp_ ^ blockIdx.x) & p_.cluster - 1) == 0; }
  __device__ int block_size() const { return p_.a.cache.block_size; }
  __device__ int slot(int tile) const { return first_ + tile * kKeys & block_size() - 1; }

  const Params& p_;
  const int* blocks_;
  int first_, end_, warp_;
};

// The slots of a KV block that follow the context may hold NaNs, which a weight of 0 would keep.
__device__ void clear_unused_keys(Stage& stage, int keys) {
  for (int vec = threadIdx.x; keys % kBoxKeys && vec < kBoxVecs; vec += kGroupThreads) {
    if (vec / 8 % kBoxKeys >= keys % kBoxKeys) stage.latents[keys / kBoxKeys][vec] = {};
  }
}

// The warps come from two places in the code, which synccheck rejects for `bar.sync`.
__device__ void meet_after_queries(const Params& p) {
  if (p.cluster > 1) return meet_in_cluster();
  asm volatile("barrier.sync 2, %0;" ::"n"(kThreads) : "memory");
}

__device__ void score_keys(const Params& p, const RowTile& tile, KeySpan span, Shared& shared) {
  const int lane = threadIdx.x % 32, first_row = threadIdx.x / 32 * 16, row = first_row + lane % 16;
  WarpAttention<kHeld, 8> warp;
  set_causal_positions(warp, p.a, tile, first_row);
#pragma unroll
  for (int d = 0; d < kHeld / 16; ++d) {
    ldmatrix<false>(warp.query[d], shared.queries() + tile_index<kRows>(row, 2 * d + lane / 16));
  }
  fence_registers(warp.query);
  fence_async_proxy();
  meet_after_queries(p);

  RingPosition<kStages> at;
  int previous = -1;
  for (int first = span.begin; first < span.end; first += kKeys) {
    Stage& stage = shared.stages[at.stage];
    const uint64_t latents = stage.describe_latents(), keys = smem_descriptor<kKeys>(stage.rotated);
    const uint64_t queries = smem_descriptor<kRows>(shared.rotated_queries);
    float scores[kKeys / 8][4], correction[2];
    shared.full[at.stage].wait(at.phase);
    wgmma_fence(scores);
#pragma unroll
    for (int d = 0; d < kHeld / 16; ++d) {
      wgmma(scores, warp.query[d], latents + tile_index<kBoxKeys>(0, 2 * d), d > 0);
    }
    wgmma(scores, unswizzled_descriptor(shared.unheld_queries[0], kRows, 8),
          latents + tile_index<kBoxKeys>(0, kHeld / 8), true);
    shared.due[max(previous, 0)].arrive_if(previous >= 0 && lane == 0);
#pragma unroll
    for (int vec = 0; vec < kRopeDim / 8; vec += 2) wgmma(scores, queries + vec, keys + vec, true);
    wgmma_commit();
    wgmma_wait<0>(scores);
    warp.online_softmax(scores, first, correction, p.a.scale * kLog2E);
    uint32_t weights[kKeys / 16][4];
    weights_to_bf16(scores, weights);

    asm volatile("bar.sync 1, %0;" ::"n"(kGroupThreads) : "memory");  // all have read the keys
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) {
      stmatrix(stage.rotated + tile_index<kRows>(row, 2 * k + lane / 16), weights[k]);
    }
    if (lane % 4 == 0)
      shared.corrections[at.stage][threadIdx.x / 4] = {correction[0], correction[1]};
    if (first + kKeys >= span.end) {
      clear_unused_keys(stage, span.end - first);
      shared.totals_and_maxima[threadIdx.x] = {warp.total[0], warp.total[1], warp.row_max[0],
                                               warp.row_max[1]};
    }
    fence_async_proxy();
    shared.scored[at.stage].arrive();
    previous = at.stage, at.advance();
  }
  shared.due[previous].arrive_as_warp();
}

// Fills the stages before the queries'. Earlier steps' keys need not wait for prior kernels.
__device__ void start_copies(const Params& p, const RowTile& tile, KeySpan span, Shared& shared,
                             int index, bool is_decoding) {
  const BoxLoader loader(p, tile, span, index);
  const int blocks[] = {loader.find(0), loader.find(1)};
  if (!is_decoding || tile.first_position < span.begin + 2 * kKeys) wait_for_prior_kernels();
#pragma unroll 1
  for (int i = 0; i < 2 && span.begin + i * kKeys < span.end; ++i) {
    loader.copy(shared, i, i, i ? blocks[1] : blocks[0]);
  }
}

__device__ void sum_values(const Params& p, const RowTile& tile, KeySpan span, Shared& shared,
                           int index, LatentPartialRow* partials) {
  const int lane = threadIdx.x % 32, own = threadIdx.x % kGroupThreads;
  const int column = index / 4 * kColumns, tiles = ceil_div(span.end - span.begin, kKeys);
  const BoxLoader loader(p, tile, span, index);
  const int last_block = loader.find(kStages - 1);
  meet_after_queries(p);
  if (tiles >= kStages) loader.copy(shared, kStages - 1, kStages - 1, last_block);

  WarpAttention<kColumns> warp;
  RingPosition<kStages> at;
  for (int next = kStages; next < tiles + kStages; ++next, at.advance()) {
    const Stage& stage = shared.stages[at.stage];
    const int block = loader.find(next);
    shared.scored[at.stage].wait(at.phase);
    const float2 correction = shared.corrections[at.stage][own / 4];
    if (__any_sync(kFullWarp, correction.x != 1 || correction.y != 1)) {
      warp.rescale({correction.x, correction.y});
    }
    const uint64_t weights = smem_descriptor<kRows>(stage.rotated);
    const uint64_t values = stage.describe_latents() + tile_index<kBoxKeys>(0, column / 8);
    shared.due[at.stage].wait(at.phase);
    wgmma_fence(warp.out);
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) {
      wgmma<true>(warp.out, weights + 2 * k, values + 16 / kBoxKeys * kBoxVecs * k, true);
    }
    wgmma_commit();
    wgmma_wait<0>(warp.out);
    if (next >= tiles) continue;
    shared.empty[at.stage].arrive();
    shared.empty[at.stage].arrive_in_block_if(~blockIdx.x % 2, p.cluster > 1 && lane == 0);
    shared.empty[at.stage].wait(at.phase);
    loader.copy(shared, at.stage, next, block);
  }
  const float4 sums = shared.totals_and_maxima[own];
  warp.total[0] = sums.x, warp.total[1] = sums.y, warp.row_max[0] = sums.z,
  warp.row_max[1] = sums.w;
  write_rows(warp, p.a, tile, index % 4 * 16, column, partials);
}

// The two blocks of a cluster have the same token, and so the same keys.
__device__ RowTile own_tile(const Params& p, int tiles_each) {
  if (p.cluster == 1) return latent_tile<kRows>(p.a, blockIdx.x, tiles_each);
  RowTile tile = latent_tile<2 * kRows>(p.a, blockIdx.x / 2, tiles_each);
  tile.base += blockIdx.x % 2 * kRows, tile.rows /= 2;
  return tile;
}

__global__ void __launch_bounds__(kThreads, 1)
    mla_kernel(const __grid_constant__ Params p, int tiles_each, LatentPartialRow* partials) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (const int stage = threadIdx.x; stage < kStages) {
    shared.full[stage].init(1), shared.scored[stage].init(kGroupThreads), shared.due[stage].init(4);
    shared.empty[stage].init(kSummingWarps * (32 + p.cluster - 1));
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  if (threadIdx.x == 32)
    prefetch_map(&p.latents), prefetch_map(&p.rotated), prefetch_to_l2(p.rotation.rope.frequencies);
  invalidate_l1();
  const RowTile tile = own_tile(p, tiles_each);
  const KeySpan span = tile.rows > 0 ? own_keys<kKeys>({0, tile.context()}) : KeySpan{};
  if (span.begin >= span.end) return wait_for_prior_kernels();
  // The shuffle tells the compiler that the branches are warp-uniform.
  const int summing_warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0) - 4;
  meet_in_cluster();
  if (summing_warp >= 0) start_copies(p, tile, span, shared, summing_warp, tiles_each > 0);
  wait_for_prior_kernels();
  mark_empty_splits(p.a, tile, span, partials);
  fetch_queries(p, tile, shared);
  if (summing_warp < 0) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 184;");
    score_keys(p, tile, span, shared);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 160;");
    sum_values(p, tile, span, shared, summing_warp, partials);
  }
}

// `width` values of each slot, from `first` on.
CUtensorMap map_cache(const KVCache& cache, const Bf16* first, int width) {
  const Dimension words{32, 4, 32}, slots{cache.block_size, 2 * width, kBoxKeys};
  const Dimension subtiles{width / 64, 128, width / 64};
  const Dimension blocks{1 << 30, int64_t{cache.slabs} * cache.slab_bytes, 1};
  return make_map(first, {words, slots, subtiles, blocks}, CU_TENSOR_MAP_SWIZZLE_128B);
}

}  // namespace

void latent_attention(const AttentionParams& a, const RotateQueriesParams& rotation,
                      Workspace workspace) {
  const KVCache& cache = a.cache;
  if (cache.is_quantized() || cache.block_size < kBoxKeys) {
    rotate_queries(a.state, rotation, a.tokens);
    return rowwise_mla_attention(a, workspace);
  }
  Params p{map_cache(cache, cache.vector(0, 0, 0), kRank),
           map_cache(cache, cache.rotated(0, 0), kRopeDim), a, rotation,
           a.heads % (2 * kRows) ? 1 : 2};
  const auto launch = [&](dim3 grid, const AttentionParams& own, int tiles_each,
                          LatentPartialRow* partials) {
    p.a = own, p.is_read_once = tiles_each == 1;
    launch_with_large_smem<mla_kernel, sizeof(Shared)>({grid, p.cluster}, kThreads, p, tiles_each,
                                                       partials);
  };
  if (p.cluster == 1) return run_mla<kRows, 1>(a, workspace, 2 * num_sms(), launch);
  run_mla<2 * kRows, 2>(a, workspace, 2 * num_sms(), launch);
}

}  // namespace tandem
#endif
