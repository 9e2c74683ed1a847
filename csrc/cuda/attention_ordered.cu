// Decode attention for --deterministic on Hopper. It gives the bits of attention_hopper.cu, which
// sums a row's keys in order, a tile at a time, but a cluster of blocks can share a context.
//
// Only the sums over the keys have an order. So in each round, every block scores one tile of keys
// and sends the scores to all. Each then sums its share of the values' columns over those tiles.
// A block's first four warps fetch and score 32 keys of each tile, and its other warps sum.
#if TANDEM_ARCH == 90
#include "attention_pipeline.cuh"
#include "attention_tiles.cuh"

namespace tandem {
namespace {

using pipeline::kKeys;
constexpr int kRows = 8;  // the upper half of a warp's 16
constexpr int kScoringWarps = kKeys / 32;

// The address of a vector, with flags in its lowest bits.
using Location = uint64_t;
constexpr Location kZeros = 1, kSkipped = 2;

// Writes to the same place in the cluster's block `rank`, where it counts on that block's barrier.
__device__ void send(float4* own, float4 x, Barrier& barrier, int rank) {
  asm volatile(
      "{ .reg .u32 a, b; mapa.shared::cluster.u32 a, %0, %2; mapa.shared::cluster.u32 b, %1, %2; "
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [a], {%3, %4, %5, %6}, [b]; }"
      :
      : "r"(shared_address(own)), "r"(barrier.address()), "r"(rank), "f"(x.x), "f"(x.y), "f"(x.z),
        "f"(x.w)
      : "memory");
}

template <int Dim, int Cluster>
struct Block {
  static constexpr int kColumns = Dim / Cluster, kRoundKeys = Cluster * kKeys;
  static constexpr int kSummingWarps = std::min(kColumns / 16, 4);
  static constexpr int kThreads = 32 * (kScoringWarps + kSummingWarps);
  // A block asks for so much shared memory that no more fit, or SMs would get uneven shares.
  static constexpr int kBlocksPerSm = Dim == 64 ? 3 : 2;
  static constexpr int kLeastSharedBytes = (228 << 10) / (kBlocksPerSm + 1);

  struct alignas(16) Shared {
    Bf16x8 keys[tile_size(kKeys, Dim)];
    Bf16x8 values[tile_size(kKeys, Dim)];   // its columns of the round's tiles, side by side
    Barrier scored, summed;                 // by the whole cluster, with a phase for each round
    Barrier full[Cluster], empty[Cluster];  // for each tile's values
  };

  const AttentionParams& a;
  const RowTile& tile;
  Shared& shared;
  KeySpan span;
  int rank, begin;  // the latter is the first round's first position

  __device__ Block(const AttentionParams& a, const RowTile& tile, Shared& shared)
      : a(a), tile(tile), shared(shared), span(tile.visible(a)) {
    rank = blockIdx.x % Cluster, begin = span.begin / kKeys * kKeys;
  }

  static constexpr int shared_bytes(int rows) {
    return std::max<int>(sizeof(Shared) + rows * kRoundKeys * sizeof(float), kLeastSharedBytes);
  }

  // A lane's scores of 16 of the round's keys. They follow `shared`.
  __device__ float4& scores(int group, int row) const {
    return reinterpret_cast<float4*>(&shared + 1)[(group * tile.rows + row) * 4 + threadIdx.x % 4];
  }
  __device__ int tiles_from(int first) const {
    return min(Cluster, ceil_div(span.end - first, kKeys));
  }

  __device__ int block_of(int position) const {
    return tile.blocks[span.nearest(position) >> (__ffs(a.cache.block_size) - 1)];
  }
  __device__ const Bf16x8* key_at(int block, int position) const {
    return as_vecs(a.cache.vector(block, tile.kv_head, position & (a.cache.block_size - 1)));
  }
  // Until the wait for prior kernels, which ends in the first round, this step's keys are skipped.
  __device__ Location locate(int block, int position, int round) const {
    const bool is_skipped = round == 0 && position >= tile.first_position;
    const Location flags = !span.has(position) ? kZeros : is_skipped ? kSkipped : 0;
    return reinterpret_cast<Location>(key_at(block, position)) | flags;
  }
  __device__ int key_to_own_values() const {  // in vecs
    return (a.cache.key_to_value() + rank * kColumns) / 8;
  }

  // The KV blocks with a scoring thread's key of each tile of a round, and of its own tile.
  struct Lookup {
    int all[Cluster], own;
  };
  __device__ Lookup look_up(int first) const {
    Lookup blocks;
#pragma unroll
    for (int t = 0; t < Cluster; ++t) blocks.all[t] = block_of(first + t * kKeys + threadIdx.x);
    blocks.own = block_of(first + rank * kKeys + threadIdx.x);
    return blocks;
  }

  // Starts to copy `Vecs` of each of a warp's 32 vectors, to those of `target` from `left` on.
  template <int Vecs>
  __device__ static void fetch(Bf16x8* target, int left, Location own) {
    constexpr int kLanes = Vecs < 8 ? Vecs : 8;
    const int part = threadIdx.x % kLanes, first = threadIdx.x % 32 / kLanes;
#pragma unroll 4
    for (int i = 0; i < 32; i += 32 / kLanes) {
      const Location at = __shfl_sync(kFullWarp, own, first + i);
      const auto* source = reinterpret_cast<const Bf16x8*>(at & ~(kZeros | kSkipped)) + part;
      const int key = threadIdx.x / 32 * 32 + first + i;
      Bf16x8* first_vec = target + tile_index<kKeys>(key, left + part);
#pragma unroll
      for (int vec = 0; vec < Vecs; vec += kLanes) {
        if (!(at & kSkipped)) copy_async(first_vec + vec * kKeys, source + vec, !(at & kZeros));
      }
    }
  }
  __device__ void fetch_round(Lookup blocks, int first, int round) const {
    const int tiles = tiles_from(first), position = first + threadIdx.x;
    if (rank < tiles) {
      fetch<Dim / 8>(shared.keys, 0, locate(blocks.own, position + rank * kKeys, round));
    }
    commit_copy_group();
#pragma unroll 1
    for (int t = 0; t < tiles; ++t) {
      const Location key = locate(blocks.all[0], position + t * kKeys, round);
      shared.empty[t].wait(round - 1);
      fetch<kColumns / 8>(shared.values, t * kColumns / 8, key + 16 * key_to_own_values());
      if (round) shared.full[t].arrive_after_copies();
#pragma unroll
      for (int i = 1; i < Cluster; ++i) blocks.all[i - 1] = blocks.all[i];
    }
  }
  // What the first round skipped.
  __device__ void fetch_new_tokens() const {
    const int lane = threadIdx.x % 32, end = min(span.end, begin + kRoundKeys);
#pragma unroll 1
    for (int position = max(tile.first_position, span.begin); position < end; ++position) {
      const int key = position % kKeys, t = (position - begin) / kKeys;
      if (key / 32 != threadIdx.x / 32) continue;
      const Bf16x8* source = key_at(block_of(position), position) + lane;
      if (t == rank && lane < Dim / 8) {
        copy_async(shared.keys + tile_index<kKeys>(key, lane), source, true);
      }
      if (lane < kColumns / 8) {
        Bf16x8* target = shared.values + tile_index<kKeys>(key, t * kColumns / 8 + lane);
        copy_async(target, source + key_to_own_values(), true);
      }
    }
    commit_copy_group();
#pragma unroll
    for (int t = 0; t < Cluster; ++t) {
      if (t < tiles_from(begin)) shared.full[t].arrive_after_copies();
    }
  }
  // With few blocks, memory is idle until the wait for prior kernels ends. So the second round goes
  // to L2 meanwhile.
  __device__ void prefetch(int block) const {
    const int position = begin + kRoundKeys + rank * kKeys + threadIdx.x;
    if (position >= span.end || gridDim.x * gridDim.y > 128) return;
#pragma unroll
    for (int line = 0; line < Dim; line += 64) {
      const Bf16* at = key_at(block, position)->at + line;
      prefetch_to_l2(at), prefetch_to_l2(at + a.cache.key_to_value());
    }
  }

  __device__ void send_scores(const WarpAttention<Dim>& warp, int first, ScoreScale scale) const {
    const int key = threadIdx.x / 32 * 32, row = threadIdx.x % 32 / 4;
    float own[4][4] = {};
    warp.template score<kKeys>(own, shared.keys + tile_index<kKeys>(key, 0));
    warp.cap_and_mask(own, first + rank * kKeys + key, scale);
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const float4 x{own[i][0], own[i][1], own[i + 1][0], own[i + 1][1]};
      float4& target = scores((rank * kKeys + key + 8 * i) / 16, row);
      if (row >= tile.rows) continue;
      if (Cluster == 1) target = x;
#pragma unroll
      for (int other = 0; Cluster > 1 && other < Cluster; ++other) {
        send(&target, x, shared.scored, other);
      }
    }
    if (Cluster == 1) shared.scored.arrive();
  }

  __device__ void fetch_and_score(ScoreScale scale) const {
    const Bf16* query = tile.query(a, own_row(tile, 0, 0));
    WarpAttention<Dim> warp{};
    set_positions(warp, a, tile, 0);
    Lookup next = look_up(begin);
#pragma unroll 1
    for (int first = begin, round = 0; first < span.end; first += kRoundKeys, ++round) {
      const Lookup blocks = next;
      next = look_up(first + kRoundKeys);
      __syncwarp(), fetch_round(blocks, first, round);
      if (round == 0) {
        prefetch(next.own);
        wait_without_starting_next();
        warp.set_query(0, query), fetch_new_tokens();
      }
      wait_copy_groups<0>(), __syncwarp();
      shared.summed.wait(round - 1);
      if (rank < tiles_from(first)) send_scores(warp, first, scale);
    }
    wait_all_copies();
  }

  __device__ void sum(float factor) const {
    constexpr int kOwn = kColumns / kSummingWarps;
    const int row = own_row(tile, 0, 0), column = (threadIdx.x / 32 - kScoringWarps) * kOwn;
    const Bf16 sink = a.sinks ? a.sinks[tile.head(row)] : Bf16{};
    Bf16* out = a.out + tile.index(a, row) * Dim + rank * kColumns + column;
    WarpAttention<Dim, kOwn> warp;
    warp.position[0] = warp.position[1] = kKeys;  // the scores come masked
#pragma unroll 1
    for (int first = begin, round = 0; first < span.end; first += kRoundKeys, ++round) {
      const int tiles = tiles_from(first);
      if (Cluster > 1 && threadIdx.x == kKeys) {
        shared.scored.arrive_and_expect(tiles * tile.rows * kKeys * sizeof(float));
      }
      shared.scored.wait(round);
#pragma unroll 1
      for (int t = 0; t < tiles; ++t) {
        float own[kKeys / 8][4] = {};
#pragma unroll
        for (int i = 0; i < kKeys / 8; i += 2) {
          const float4 x = scores((t * kKeys + 8 * i) / 16, row);
          own[i][0] = x.x, own[i][1] = x.y, own[i + 1][0] = x.z, own[i + 1][1] = x.w;
        }
        shared.full[t].wait(round);
        warp.template add_values<kKeys>(own, shared.values, 0, factor, (t * kColumns + column) / 8);
        shared.empty[t].arrive();
      }
      const int lane = threadIdx.x % 32;
      __syncwarp();
      shared.summed.arrive_in_block_if(lane % Cluster,
                                       lane < Cluster && first + kRoundKeys < span.end);
    }
    if (a.sinks) warp.add_sink(0, sink);
    warp.finish(0, out, threadIdx.x % 32 / 4 < tile.rows);
    if (Cluster > 1) meet_in_cluster();  // what this block has sent may still be on its way
  }
};

// blockIdx is (KV head and rank in the cluster, tile of rows).
template <int Dim, int Cluster>
__global__ void __launch_bounds__(Block<Dim, Cluster>::kThreads, Block<Dim, Cluster>::kBlocksPerSm)
    ordered_attention_kernel(const __grid_constant__ AttentionParams a, ScoreScale scale) {
  using B = Block<Dim, Cluster>;
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<typename B::Shared*>(memory);
  start_next_kernel();
  if (threadIdx.x < Cluster) {
    shared.full[threadIdx.x].init(kKeys), shared.empty[threadIdx.x].init(32 * B::kSummingWarps);
  }
  if (threadIdx.x == 0) {
    shared.scored.init(Cluster > 1 ? 1 : kKeys), shared.summed.init(Cluster * B::kSummingWarps);
  }
  invalidate_l1();
  const RowTile tile = decode_tile<kRows>(a, blockIdx.x / Cluster);
  if (tile.rows <= 0) return wait_without_starting_next();
  Cluster > 1 ? share_smem_in_cluster() : __syncthreads();
  const B block(a, tile, shared);
  const bool scores = __shfl_sync(kFullWarp, threadIdx.x < kKeys, 0);
  scores ? block.fetch_and_score(scale) : block.sum(scale.factor);
}

// Each block of a cluster runs the whole softmax, so large ones pay only while SMs are idle. Eight
// blocks are hardly faster than four, and their launch fails under compute-sanitizer's synccheck.
template <int Dim, int Cluster = 4>
void run(const AttentionParams& a, int rows) {
  const dim3 blocks(a.cache.heads * Cluster, a.decodes * ceil_div(rows, kRows));
  if constexpr (Cluster > 1) {
    if (blocks.x * blocks.y * Cluster > 4 * num_sms()) return run<Dim, Cluster / 2>(a, rows);
  }
  using B = Block<Dim, Cluster>;
  constexpr auto kKernel = ordered_attention_kernel<Dim, Cluster>;
  allow_large_smem<kKernel, B::shared_bytes(kRows)>();
  launch_with_smem(kKernel, Grid(blocks, Cluster), B::kThreads,
                   B::shared_bytes(min_int(rows, kRows)), a, score_scale(a));
}

int decode_rows(const AttentionParams& a) { return a.state.step.width * (a.heads / a.cache.heads); }

}  // namespace

bool suits_ordered_attention(const AttentionParams& a) {
  const KVCache& c = a.cache;
  if (c.is_quantized() || a.gated || (c.head_dim != 64 && c.head_dim != 128)) return false;
  return decode_rows(a) <= 2 * kRows;  // each tile of rows reads the context again
}

void ordered_attention(AttentionParams a) {
  a.last_keys = nullptr;  // which are the tokens' own positions
  (a.cache.head_dim == 64 ? run<64> : run<128>)(a, decode_rows(a));
}

}  // namespace tandem
#endif
