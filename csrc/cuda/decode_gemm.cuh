// Matmul for up to a few hundred tokens on Hopper, which is bound by how fast the weights stream in
// and, for small matrices, by latency. What follows the matmul is its epilogue.
//
// A thread block takes 64 or 128 rows of the weights, some tokens, and one split of the inputs.
// Each warpgroup sums 64 rows. One more warp starts the copies, those of the first weights while
// earlier kernels still run, and another prepares the tokens. The blocks of a cluster then divide
// the tokens, add up all splits' sums from each other's shared memory, and run the epilogue.
//
// To use more SMs without splitting a sum, two blocks may each take a slice of those rows. With a
// slice of 32, a warpgroup also sums what follows it in shared memory, and nothing reads those
// sums.
//
// An epilogue sees a tile of `kSpans` spans of rows, such as gates and their up projections. A lane
// gets the same vec of each span, for one token at a time. It has:
//
//   first_row(tile, span, rows)  where a span of so many rows starts in the weights
//   Token locate(token)          what can be known of a token before the wait for prior kernels
//   Token prepare(Token, token)  adds the rest, but for its sums
//   Lane(epilogue, tile, rows, first token)  made before the wait for prior kernels
//   Lane::begin(first token)                 called after it
//   Lane::finish(token, Token, sums, next token)
//
// Whole warps call the last three, and a lane with no token has -1.
#pragma once

#include "decode_gemm_tiling.cuh"
#include "hopper.cuh"
#include "tensor_map.cuh"

namespace tandem::decode_gemm {

// The rate of all blocks' first copies, which is somewhat above the memory's. In one burst they
// would hold up the running kernel's loads, even those that L2 can serve.
constexpr int kEarlyBytesPerCycle = 3000;

struct Params {
  CUtensorMap x, weight;
  Tiling tiling;
  int tokens, steps;
  int rows, blocks_per_tile;  // those that a block sums, and how many blocks a tile's spans take
  int parts;                  // the splits or the slices of a span
  int own_rows;               // those that it fetches, which are fewer in a slice
  unsigned pace;              // the clock cycles between the copies of the first stages
};

// A stage has `depth` subtiles of the weights, and then as many of the tokens.
template <int Tokens, class Epilogue>
struct Block {
  struct Shared {
    Barrier full[kMaxStages], empty[kMaxStages];
    typename Epilogue::Token prepared[Tokens];
    int has_waited;  // for prior kernels
  };

  const Params& p;
  const Epilogue& epilogue;
  Shared& shared;
  Bf16x8* stages;
  int cluster, rank, first_token;
  int first_step, steps;  // of its split
  int begin, end;         // the tile's tokens that it finishes

  __device__ Block(const Params& p, const Epilogue& epilogue, Shared& shared, Bf16x8* stages)
      : p(p), epilogue(epilogue), shared(shared), stages(stages) {
    const int splits = p.tiling.splits;
    cluster = gridDim.x, rank = blockIdx.x, first_token = blockIdx.y * Tokens;
    const int split = splits > 1 ? part() : 0;
    first_step = split * p.steps / splits, steps = (split + 1) * p.steps / splits - first_step;
    const int count = min(Tokens, p.tokens - first_token), share = ceil_div(count, cluster);
    begin = rank * share, end = min(begin + share, count);
  }

  __device__ int part() const { return rank < p.parts ? rank : rank - p.parts; }
  __device__ int stage_vecs() const { return 8 * p.tiling.depth * (p.own_rows + Tokens); }
  __device__ int token_at(int i) const { return i < end ? first_token + i : -1; }

  // All warps but the producer call it. Without a cluster, the cluster's barrier would become
  // __syncthreads, which warps must not reach from different places.
  __device__ void share_smem() const {
    if (cluster > 1) return share_smem_in_cluster();
    asm volatile("barrier.sync 2, %0;" ::"r"(2 * p.rows + 32) : "memory");
  }

  __device__ void pause() const {
    const unsigned start = clock();
    while (unsigned(clock()) - start < p.pace && !atomicOr(&shared.has_waited, 0)) continue;
  }

  __device__ void produce() const {
    const Tiling& t = p.tiling;
    const int first_row = epilogue.first_row(blockIdx.z, rank >= p.parts, t.span) +
                          (t.slices > 1 ? part() * p.own_rows : 0);
    const auto subtile = [&](int step) { return (first_step + step) * t.depth; };
    const auto fetch_weights = [&](int step, int stage) {
      shared.full[stage].arrive_and_expect(stage_vecs() * sizeof(Bf16x8));
      copy_box(stages + stage * stage_vecs(), &p.weight, {0, first_row, 0, subtile(step)},
               shared.full[stage], true);
    };
    const auto fetch_tokens = [&](int step, int stage) {
      copy_box(stages + stage * stage_vecs() + 8 * t.depth * p.own_rows, &p.x,
               {0, first_token, 0, subtile(step)}, shared.full[stage]);
    };
    prefetch_map(&p.x);
    const int early = min(t.stages, steps);
#pragma unroll 1
    for (int step = 0; step < early; ++step) {
      if (step) pause();
      fetch_weights(step, step);
    }
    wait_without_starting_next();
#pragma unroll 1
    for (int step = 0; step < early; ++step) fetch_tokens(step, step);
#pragma unroll 1
    for (int step = early, stage = 0, phase = 0; step < steps; ++step) {
      shared.empty[stage].wait(phase);
      fetch_weights(step, stage), fetch_tokens(step, stage);
      if (++stage == t.stages) stage = 0, phase ^= 1;
    }
  }

  __device__ void prepare() const {
    const int first = begin + threadIdx.x % 32;
    auto* tokens = shared.prepared;
#pragma unroll 2
    for (int i = first; i < end; i += 32) tokens[i] = epilogue.locate(first_token + i);
    wait_without_starting_next();
#pragma unroll 1
    for (int i = first; i < end; i += 32) tokens[i] = epilogue.prepare(tokens[i], first_token + i);
    share_smem();
  }

  // Leaves the block's sums where its stages were, as [Tokens, rows + kPadding] floats. A token
  // has the first halves of all its vecs, the padding, and then their second halves.
  __device__ void multiply() const {
    const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    const uint64_t first_weights = smem_descriptor<64>(stages + warp / 4 * 8 * 64);
    const uint64_t first_x = smem_descriptor<Tokens>(stages + 8 * p.tiling.depth * p.own_rows);
    float sums[Tokens / 8][4];
    int step = 0, stage = 0, phase = 0;
    const auto start_step = [&] {
      uint64_t weights = first_weights + stage * stage_vecs(), x = first_x + stage * stage_vecs();
      shared.full[stage].wait(phase);
#pragma unroll 1
      for (int left = p.tiling.depth; left; --left, weights += 8 * p.own_rows, x += 8 * Tokens) {
        const bool is_added = step || left < p.tiling.depth;
        wgmma_fence(sums);
#pragma unroll
        for (int i = 0; i < kDepth / 16; ++i)
          wgmma(sums, weights + 2 * i, x + 2 * i, i || is_added);
        wgmma_commit();
      }
    };
    const auto advance = [&] {
      if (++step, ++stage == p.tiling.stages) stage = 0, phase ^= 1;
    };
#pragma unroll 1
    for (; step < steps - p.tiling.stages; advance()) {
      start_step(), wgmma_wait<0>(sums);
      shared.empty[stage].arrive_if(lane == 0);
    }
#pragma unroll 1
    for (; step < steps; advance()) start_step();  // their stages are not filled again
    wgmma_wait<0>(sums);
    sync_first_threads(2 * p.rows);
    const int stride = p.rows + kPadding;
    float* own = reinterpret_cast<float*>(stages) + lane % 4 * 2 * stride +
                 lane / 16 * (p.rows / 2 + kPadding) + 8 * warp + lane / 4 % 4;
#pragma unroll
    for (int i = 0; i < Tokens / 2; ++i) {
      own[(i / 4 * 8 + i % 2) * stride + i % 4 / 2 * 4] = sums[i / 4][i % 4];
    }
  }

  // This lane's vecs of a token of the tile, in half of the most splits that there may be.
  struct Splits {
    static constexpr int kCount = kMaxCluster / Epilogue::kSpans / 2;
    float4 parts[kCount][Epilogue::kSpans][2];

    __device__ void load(const Block& block, int token, int first) {
      const Params& p = block.p;
      const int splits = p.tiling.splits;
      const bool is_apart = p.blocks_per_tile > 1;
      const int vecs = min(p.tiling.span, p.own_rows) / 8, half = (p.rows / 2 + kPadding) / 4;
      const int slice = threadIdx.x >> (__ffs(vecs) - 1) & p.tiling.slices - 1;
      const auto* own = reinterpret_cast<float4*>(block.stages) + token * (p.rows + kPadding) / 4 +
                        (threadIdx.x & vecs - 1);
#pragma unroll
      for (int i = 0; i < kCount && (!i || first + i < splits); ++i) {
#pragma unroll
        for (int span = 0; span < Epilogue::kSpans; ++span) {
          const int rank = first + i + slice + (is_apart ? span * p.parts : 0);
          const float4* vec = own + (is_apart ? 0 : span * vecs);
          parts[i][span][0] = load_from_block(vec, rank);
          parts[i][span][1] = load_from_block(vec + half, rank);
        }
      }
    }

    __device__ void add_to(F32x8 (&sums)[Epilogue::kSpans], int first, int splits) const {
#pragma unroll
      for (int i = 0; i < kCount && (!i || first + i < splits); ++i) {
#pragma unroll
        for (int j = 0; j < 8 * Epilogue::kSpans; ++j) {
          const float part = bit_cast<F32x8>(parts[i][j / 8]).at[j % 8];
          sums[j / 8].at[j % 8] = first + i ? sums[j / 8].at[j % 8] + part : part;
        }
      }
    }
  };

  __device__ void consume() const {
    const int splits = p.tiling.splits, lanes = p.tiling.span / 8, stride = 2 * p.rows / lanes;
    const int first = begin + threadIdx.x / 32 * 32 / lanes;  // the warp's
    const int offset = threadIdx.x % 32 / lanes;
    typename Epilogue::Lane lane(epilogue, blockIdx.z, p.tiling.span, token_at(first + offset));
    wait_without_starting_next();
    if (threadIdx.x == 0) atomicExch(&shared.has_waited, 1);
    lane.begin(token_at(first + offset));
    multiply();
    share_smem();
    // Another block's memory is as far as L2, so the first splits are loaded a token ahead.
    Splits loaded;
    if (first < end) loaded.load(*this, min(first + offset, end - 1), 0);
#pragma unroll 1
    for (int i = first; i < end; i += stride) {
      const int own = min(i + offset, end - 1);
      F32x8 sums[Epilogue::kSpans];
      loaded.add_to(sums, 0, splits);
      if (splits > loaded.kCount) {
        loaded.load(*this, own, loaded.kCount), loaded.add_to(sums, loaded.kCount, splits);
      }
      if (i + stride < end) loaded.load(*this, min(own + stride, end - 1), 0);
      lane.finish(token_at(i + offset), shared.prepared[own], sums, token_at(i + offset + stride));
    }
    if (cluster > 1) meet_in_cluster();  // other blocks may still read this one's sums
  }
};

// blockIdx is (rank in the cluster, tile of tokens, tile of rows).
template <int Tokens, class Epilogue>
__global__ void __launch_bounds__(2 * kMaxRows + 64, Tokens <= 96 ? 2 : 1)
    decode_gemm_kernel(const __grid_constant__ Params p,
                       const __grid_constant__ Epilogue epilogue) {
  extern __shared__ __align__(1024) char memory[];
  __shared__ typename Block<Tokens, Epilogue>::Shared shared;
  start_next_kernel();
  if (threadIdx.x < p.tiling.stages) {
    shared.full[threadIdx.x].init(1), shared.empty[threadIdx.x].init(p.rows / 16);
    if (threadIdx.x == 0) shared.has_waited = 0;
    fence_async_proxy();
  }
  const Block<Tokens, Epilogue> block(p, epilogue, shared, reinterpret_cast<Bf16x8*>(memory));
  __syncthreads();
  const int extra = __shfl_sync(kFullWarp, threadIdx.x, 0) - 2 * p.rows;
  if (extra < 0) {
    block.consume();
  } else if (extra > 0) {
    block.prepare();
  } else if (elect_one()) {
    block.produce();
  }
}

template <class Epilogue, int Index = 0>
void launch_tiled(const Params& p, const Epilogue& epilogue, int tiles) {
  constexpr int kTokens = kTileTokens[Index];
  if constexpr (Index + 1 < std::size(kTileTokens)) {
    if (p.tiling.tokens > kTokens) return launch_tiled<Epilogue, Index + 1>(p, epilogue, tiles);
  }
  constexpr auto kKernel = decode_gemm_kernel<kTokens, Epilogue>;
  const int cluster = p.blocks_per_tile * p.parts;
  const Grid grid(dim3(cluster, ceil_div(p.tokens, kTokens), tiles), cluster);
  allow_large_smem<kKernel, kMaxSharedBytes>();
  launch_with_smem(kKernel, grid, 2 * p.rows + 64, shared_bytes(p.tiling, p.rows, p.own_rows), p,
                   epilogue);
}

// Boxes of `depth` subtiles. Each has `rows` rows from each of `spans` places, which lie `apart`.
inline CUtensorMap make_subtile_map(Matrix matrix, int rows, int depth, int spans = 1,
                                    int apart = 0) {
  const int64_t row = 2 * matrix.columns;
  const Dimension words{kDepth / 2, 4, kDepth / 2},
      subtiles{matrix.columns / kDepth, 2 * kDepth, depth};
  return make_map(matrix.data,
                  {words,
                   {matrix.rows - (spans - 1) * apart, row, rows},
                   {spans, row * std::max(apart, 1), spans},
                   subtiles},
                  CU_TENSOR_MAP_SWIZZLE_128B);
}

// Returns false if other kernels are faster. With a `span`, each has so many rows and blocks of
// its own. Otherwise a block has the whole tile, and any second span lies `apart` rows after the
// first.
template <class Epilogue>
bool try_launch(Product product, const Epilogue& epilogue, bool deterministic, int span = 0,
                int apart = 0) {
  const Problem problem{
      product.weight.rows, product.weight.columns, product.tokens, Epilogue::kSpans, span,
      deterministic};
  const std::optional<Tiling> tiling = choose_tiling(problem);
  if (!tiling) return false;
  const int tile_rows = Epilogue::kSpans * tiling->span, rows = span ? span : tile_rows;
  const int own_rows = rows / tiling->slices;
  const Params p{
      make_subtile_map({product.x, product.tokens, problem.columns}, tiling->tokens, tiling->depth),
      make_subtile_map(product.weight, tiling->span / tiling->slices, tiling->depth,
                       rows / tiling->span, apart),
      *tiling,
      product.tokens,
      ceil_div(problem.columns, kDepth * tiling->depth),
      std::max(own_rows, 64),
      tile_rows / rows,
      tiling->splits * tiling->slices,
      own_rows,
      unsigned(int64_t{problem.rows} * tiling->splits * tiling->depth * 2 * kDepth /
               kEarlyBytesPerCycle)};
  launch_tiled(p, epilogue, ceil_div(problem.rows, tile_rows));
  return true;
}

}  // namespace tandem::decode_gemm
