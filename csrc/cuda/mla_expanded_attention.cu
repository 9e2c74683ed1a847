// Causal attention over the keys and values that mla_expanded.cu has written, as a persistent
// kernel. A tile is 128 of an entry's tokens for one head.
//
// In each block a producer thread claims tiles and starts the copies, 128 keys or values at a time.
// Two consumer warpgroups have 64 tokens each. While the tensor cores sum one step's values, a
// consumer runs the softmax of the next keys.
#if TANDEM_ARCH == 90
#include <algorithm>

#include "hopper.cuh"
#include "mla_expanded.cuh"
#include "tensor_map.cuh"

namespace tandem::expanded {
namespace {

constexpr int kKeyDim = kHead + kRopeDim, kStages = 2;
constexpr int kRotated = tile_size(kTile, kHead);  // where that part of a key or query starts
constexpr int kGroupThreads = 128, kConsumerWarps = 8, kThreads = 3 * kGroupThreads;
constexpr int kBandBytes = 16 << 20;  // of keys and values, which L2 keeps for a band of heads

using Warp = WarpAttention<kHead>;

struct Params {
  CUtensorMap queries, rotated_queries, keys_and_values, rotated_keys;
  Pass pass;
  const int *offsets, *positions;
  Bf16* out;
  PartialRow<kHead>* carried;
  unsigned* counter;
  float scale;  // in units of log2
  int heads, band, first_key;
};

struct Tile {
  int head, token, tokens;  // the first token, and how many
  int position;             // of that token, from the segment's begin
  int row, steps;           // the first key in the scratch, and the tiles of keys; 0 for no tile
  bool is_resumed, is_finished;
};

struct Barriers {
  Barrier full, empty;

  __device__ void init(int readers = kConsumerWarps) { full.init(1), empty.init(readers); }
};

struct Shared {
  Bf16x8 queries[tile_size(kTile, kKeyDim)];
  Bf16x8 keys[kStages][tile_size(kTile, kKeyDim)], values[kStages][tile_size(kTile, kHead)];
  Barriers of_queries, of_keys[kStages], of_values[kStages];
  Tile tile;  // it goes with the queries
};

// Tickets go through the heads in bands. In each, the tiles that see the most keys come first.
__device__ Tile tile_of_ticket(const Params& p, int ticket) {
  const int first_head = ticket / (p.band * p.pass.tiles) * p.band;
  const int rest = ticket - first_head * p.pass.tiles, heads = min(p.band, p.heads - first_head);
  const int number = p.pass.tiles - 1 - rest / heads;
  const Segment& segment = p.pass.find(&Segment::first_tile, number);
  const int token = p.offsets[segment.entry] + (number - segment.first_tile) * kTile;
  const int tokens = min(kTile, p.offsets[segment.entry + 1] - token);
  if (tokens <= 0) return {};
  const int position = p.positions[token], context = position + tokens;
  const int keys = max(min(context, segment.end) - segment.begin, 0);
  return {first_head + rest % heads,
          token,
          tokens,
          position - segment.begin,
          segment.first_row,
          ceil_div(keys, kTile),
          segment.begin > p.first_key,
          context <= segment.end};
}

// A block's first ticket is its index. Every ticket leads to one more increment, so the counter
// wraps back to zero with the last.
__device__ Tile claim_tile(const Params& p, bool is_first) {
  const unsigned tickets = p.pass.tiles * p.heads;
  for (;; is_first = false) {
    const unsigned ticket = is_first ? blockIdx.x : gridDim.x + atomicInc(p.counter, tickets - 1);
    if (ticket >= tickets) return {};
    if (const Tile tile = tile_of_ticket(p, ticket); tile.steps) return tile;
  }
}

// Keys and values are numbered from the start of the kernel, and so are the barriers' phases.
__device__ void produce(const Params& p, Shared& shared) {
  unsigned stage = 0;
  for (int number = 0;; ++number) {
    const Tile tile = claim_tile(p, number == 0);
    const auto copy_keys = [&](int step) {
      const int slot = (stage + step) % kStages, row = tile.row + step * kTile;
      auto& [full, empty] = shared.of_keys[slot];
      empty.wait((stage + step) / kStages - 1);
      full.arrive_and_expect(sizeof shared.keys[0]);
      copy_box(shared.keys[slot], &p.keys_and_values, {0, row, 0, 2 * tile.head}, full);
      copy_box(shared.keys[slot] + kRotated, &p.rotated_keys, {0, row, 0, 0}, full);
    };
    if (tile.steps) copy_keys(0);
    Barrier& posted = shared.of_queries.full;
    shared.of_queries.empty.wait(number - 1);
    shared.tile = tile;
    if (!tile.steps) return posted.arrive();
    posted.arrive_and_expect(sizeof shared.queries);
    const int4 at{0, tile.token, 0, tile.head};
    copy_box(shared.queries, &p.queries, at, posted, true);
    copy_box(shared.queries + kRotated, &p.rotated_queries, at, posted, true);
    for (int step = 0; step < tile.steps; ++step) {
      if (step + 1 < tile.steps) copy_keys(step + 1);
      const int slot = (stage + step) % kStages, row = tile.row + step * kTile;
      auto& [full, empty] = shared.of_values[slot];
      empty.wait((stage + step) / kStages - 1);
      full.arrive_and_expect(sizeof shared.values[0]);
      copy_box(shared.values[slot], &p.keys_and_values, {0, row, 0, 2 * tile.head + 1}, full);
    }
    stage += tile.steps;
  }
}

__device__ void attend_tile(Warp& warp, Shared& shared, int group, unsigned stage, int steps,
                            float scale) {
  const bool is_leader = threadIdx.x % 32 == 0;
  const uint64_t queries =
      smem_descriptor<kTile>(shared.queries + tile_index<kTile>(64 * group, 0));
  float scores[kTile / 8][4], correction[2];
  uint32_t weights[kTile / 16][4];
  const auto start_scores = [&](unsigned at) {
    const uint64_t keys = smem_descriptor<kTile>(shared.keys[at % kStages]);
    shared.of_keys[at % kStages].full.wait(at / kStages);
    wgmma_fence(scores);
#pragma unroll
    for (int vec = 0; vec < kKeyDim / 8; vec += 2) {
      wgmma(scores, queries + tile_index<kTile>(0, vec), keys + tile_index<kTile>(0, vec), vec > 0);
    }
    wgmma_commit();
  };
  const auto run_softmax = [&](int step) {
    shared.of_keys[(stage + step) % kStages].empty.arrive_if(is_leader);
    shared.of_queries.empty.arrive_if(step == steps - 1);
    warp.online_softmax(scores, step * kTile, correction, scale);
  };
  const auto start_values = [&](unsigned at) {
    const uint64_t values = smem_descriptor<kTile>(shared.values[at % kStages]);
    warp.rescale(correction);
    shared.of_values[at % kStages].full.wait(at / kStages);
    wgmma_fence(warp.out);
#pragma unroll
    for (int k = 0; k < kTile / 16; ++k) {
      wgmma<true>(warp.out, weights[k], values + tile_index<kTile>(16 * k, 0), true);
    }
    wgmma_commit();
  };
  const auto finish_values = [&](unsigned at) {
    wgmma_wait<0>(warp.out);
    shared.of_values[at % kStages].empty.arrive_if(is_leader);
  };

  start_scores(stage);
  wgmma_wait<0>(scores);
  run_softmax(0);
  weights_to_bf16(scores, weights);
  for (int step = 1; step < steps; ++step) {
    start_scores(stage + step);
    start_values(stage + step - 1);
    wgmma_wait<1>(scores);
    run_softmax(step);
    finish_values(stage + step - 1);
    weights_to_bf16(scores, weights);
  }
  start_values(stage + steps - 1);
  finish_values(stage + steps - 1);
}

// `half` is 0 or 1, for this lane's upper or lower row.
__device__ void resume(Warp& warp, int half, const PartialRow<kHead>& row) {
  const auto* pairs = reinterpret_cast<const float2*>(row.values) + threadIdx.x % 4;
#pragma unroll
  for (int i = 0; i < kHead / 8; ++i) {
    const float2 pair = pairs[4 * i];
    warp.out[i][2 * half] = pair.x, warp.out[i][2 * half + 1] = pair.y;
  }
  warp.row_max[half] = row.row_max, warp.total[half] = threadIdx.x % 4 ? 0 : row.total;
}

__device__ void suspend(const Warp& warp, int half, PartialRow<kHead>& row, bool wanted) {
  const float total = warp_sum<4>(warp.total[half]);
  if (!wanted) return;
  auto* pairs = reinterpret_cast<float2*>(row.values) + threadIdx.x % 4;
#pragma unroll
  for (int i = 0; i < kHead / 8; ++i) {
    pairs[4 * i] = {warp.out[i][2 * half], warp.out[i][2 * half + 1]};
  }
  if (threadIdx.x % 4 == 0) row.row_max = warp.row_max[half], row.total = total;
}

__device__ void consume(const Params& p, Shared& shared) {
  const int group = __shfl_sync(kFullWarp, threadIdx.x / kGroupThreads - 1, 0);
  const int own = (threadIdx.x - kGroupThreads) / 32 * 16 + threadIdx.x % 32 / 4;
  unsigned stage = 0;
  for (int number = 0;; ++number) {
    shared.of_queries.full.wait(number);
    const Tile tile = shared.tile;
    const int steps = __shfl_sync(kFullWarp, tile.steps, 0);
    if (!steps) break;
    const auto index = [&](int half) {
      return int64_t{tile.token + own + 8 * half} * p.heads + tile.head;
    };
    Warp warp;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = own + 8 * half;
      warp.position[half] = tile.position + row;
      if (tile.is_resumed && row < tile.tokens) resume(warp, half, p.carried[index(half)]);
    }
    attend_tile(warp, shared, group, stage, steps, p.scale);
    stage += steps;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool wanted = own + 8 * half < tile.tokens;
      tile.is_finished ? warp.finish(half, p.out + index(half) * kHead, wanted)
                       : suspend(warp, half, p.carried[index(half)], wanted);
    }
  }
}

__global__ void __launch_bounds__(kThreads, 1)
    expanded_attention_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.of_queries.init(32 * kConsumerWarps);  // each thread reads the tile
    for (int i = 0; i < kStages; ++i) shared.of_keys[i].init(), shared.of_values[i].init();
    fence_async_proxy();
  }
  __syncthreads();
  wait_for_prior_kernels();
  if (threadIdx.x < kGroupThreads) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == 0) produce(p, shared);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    consume(p, shared);
  }
}

// [rows, vectors, stride], of which a copy takes the first `width` of one vector in 128 rows.
CUtensorMap map_vectors(const Bf16* data, int rows, int vectors, int stride, int width) {
  const int64_t bytes = stride * sizeof(Bf16);
  const Dimension words{32, 4, 32}, subtiles{width / 64, 128, width / 64};
  return make_map(data, {words, {rows, vectors * bytes, kTile}, subtiles, {vectors, bytes, 1}},
                  CU_TENSOR_MAP_SWIZZLE_128B);
}

}  // namespace

void attend(const ExpandedAttentionParams& a, const Pass& pass, const Scratch& scratch,
            Workspace workspace) {
  const int heads = a.queries.heads, head_bytes = pass.rows * 2 * kHead * sizeof(Bf16);
  const Params p{map_vectors(a.queries.x, a.tokens, heads, kKeyDim, kHead),
                 map_vectors(a.queries.rotated, a.tokens, heads, kRopeDim, kRopeDim),
                 map_vectors(scratch.keys_and_values, pass.rows, 2 * heads, kHead, kHead),
                 map_vectors(scratch.rotated, pass.rows, 1, kRopeDim, kRopeDim),
                 pass,
                 a.state.step.offsets,
                 a.state.step.positions,
                 a.out,
                 scratch.carried,
                 workspace.counter,
                 a.scale * kLog2E,
                 heads,
                 std::clamp(kBandBytes / head_bytes, 1, heads),
                 a.first_key};
  const int blocks = min_int(pass.tiles * heads, num_sms());
  launch_with_large_smem<expanded_attention_kernel, sizeof(Shared)>(blocks, kThreads, p);
}

}  // namespace tandem::expanded
#endif
