// Matmul for many tokens on Hopper, as a persistent kernel. What follows the matmul is its
// epilogue.
//
// A tile is 128 tokens by two spans of 128 rows of the weights, such as gates and their up
// projections. Two blocks form a cluster and take neighbouring tokens, and each fetches one span
// for both. In each block a producer thread starts the copies, and two consumer warpgroups sum 64
// tokens each. A tile's epilogue runs part by part, while the tensor cores work on the next.
//
// An epilogue has `kParts` and `first_row` as in decode_gemm.cuh, and each consumer thread a
// `Lane`:
//
//   Lane(epilogue)             writes nothing until it has begun a tile
//   Lane::begin(tile, token)   before the tile's last steps; it has that token and the one 8 later
//   Lane::prepare(0), then 1   a step apart, so that each may wait for memory once
//   Lane::finish(part, sums, whether the tile is the block's last)
//   Lane::prefetch_all()       before the parts of that tile
#pragma once

#include "hopper.cuh"
#include "tensor_map.cuh"

namespace tandem::prefill_gemm {

constexpr int kTile = 128, kDepth = 64, kStages = 4, kCluster = 2, kGroupThreads = 128;
constexpr int kConsumerWarps = 8, kThreads = kGroupThreads + 32 * kConsumerWarps;
constexpr int kBand = 8;       // the tokens of so many clusters stay in L2 while all weights pass
constexpr int kLastSteps = 3;  // which hide the loads of `begin`

struct Params {
  CUtensorMap x, weight;
  int steps;         // the depth in stages
  int down, across;  // the clusters' tiles, along the tokens and along the weights' rows
};

struct Shared {
  struct Stage {
    Bf16x8 x[tile_size(kTile, kDepth)], weights[2][tile_size(kTile, kDepth)];
  } stages[kStages];
  Barrier full[kStages], empty[kStages];
};

// A thread's sums of a finished tile, rounded as a matmul's result would be. Four neighbouring
// lanes share two tokens, and each quarter of a span has a vec for each of them.
struct Sums {
  uint32_t pairs[2][2][4][4] = {};  // [token, span, quarter, the lane that it is for]

  __device__ void take(const float (&sums)[2 * kTile / 8][4]) {
#pragma unroll
    for (int i = 0; i < kTile / 2; ++i) {
      const int token = i % 2, vec = i / 2;
      pairs[token][vec / 16][vec / 4 % 4][vec % 4] =
          pack_bf16x2(sums[vec][2 * token], sums[vec][2 * token + 1]);
    }
  }

  // Some values of all four lanes' vecs, the same in each span.
  __device__ Bf16x8 mixed(int token, int span, int quarter) const {
    return bit_cast<Bf16x8>(pairs[token][span][quarter]);
  }

  // Gives each lane its own vec, which `mixed` then returns too. All lanes must call it, once.
  __device__ Bf16x8 unmix(int token, int span, int quarter) {
    transpose_among_four(pairs[token][span][quarter]);
    return mixed(token, span, quarter);
  }
};

// Calls work(tile, its first token).
template <class Work>
__device__ void for_each_tile(const Params& p, Work work) {
  for (int item = blockIdx.x / kCluster; item < p.down * p.across; item += gridDim.x / kCluster) {
    const int first = item / (kBand * p.across) * kBand, rest = item - first * p.across;
    const int height = min(kBand, p.down - first), rank = blockIdx.x % kCluster;
    work(rest / height, ((first + rest % height) * kCluster + rank) * kTile);
  }
}

template <class Epilogue>
__device__ void produce(const Params& p, const Epilogue& epilogue, Shared& shared) {
  const int rank = blockIdx.x % kCluster;
  unsigned number = 0;
  for_each_tile(p, [&](int tile, int token) {
    const int row = epilogue.first_row(tile, rank, kTile);
    for (int step = 0; step < p.steps; ++step, ++number) {
      const int slot = number % kStages, word = step * kDepth / 2;
      Shared::Stage& stage = shared.stages[slot];
      Barrier& full = shared.full[slot];
      shared.empty[slot].wait(number / kStages - 1);
      full.arrive_and_expect(sizeof stage);
      copy_box(stage.x, &p.x, {word, token, 0, 0}, full);
      multicast_box(stage.weights[rank], &p.weight, {word, row, 0, 0}, full, kCluster, true);
    }
  });
}

template <class Epilogue>
__device__ void consume(const Params& p, const Epilogue& epilogue, Shared& shared) {
  const int lane = threadIdx.x % 32;
  const int group = __shfl_sync(kFullWarp, threadIdx.x / kGroupThreads - 1, 0);
  float sums[2 * kTile / 8][4];
  Sums finished;
  typename Epilogue::Lane own(epilogue);
  unsigned number = 0;
  const auto release_last = [&] {
    shared.empty[(number - 1) % kStages].arrive_in_block_if(lane % kCluster, lane < kCluster);
  };
  const auto multiply = [&](bool is_first) {
    const Shared::Stage& stage = shared.stages[number % kStages];
    const uint64_t x = smem_descriptor<kTile>(stage.x + tile_index<kTile>(64 * group, 0));
    const uint64_t weights = smem_descriptor<2 * kTile>(stage.weights[0]);
    shared.full[number % kStages].wait(number / kStages);
    wgmma_fence(sums);
#pragma unroll
    for (int i = 0; i < kDepth / 16; ++i) wgmma(sums, x + 2 * i, weights + 2 * i, i || !is_first);
    wgmma_commit();
    if (!is_first) wgmma_wait<1>(sums), release_last();
    ++number;
  };
  for_each_tile(p, [&](int tile, int token) {
#pragma unroll
    for (int part = 0; part < Epilogue::kParts; ++part) {
      multiply(part == 0), own.finish(part, finished, false);
    }
    int step = Epilogue::kParts;
#pragma unroll 1
    for (; step < p.steps - kLastSteps; ++step) multiply(false);
    own.begin(tile, token + (threadIdx.x - kGroupThreads) / 32 * 16 + lane / 4);
    own.prepare(0);
#pragma unroll 1
    for (; step < p.steps - kLastSteps + 1; ++step) multiply(false);
    own.prepare(1);
#pragma unroll 1
    for (; step < p.steps; ++step) multiply(false);
    wgmma_wait<0>(sums), release_last();
    finished.take(sums);
  });
  own.prefetch_all();
#pragma unroll
  for (int part = 0; part < Epilogue::kParts; ++part) own.finish(part, finished, true);
}

template <class Epilogue>
__global__ void __launch_bounds__(kThreads, 1)
    prefill_gemm_kernel(const __grid_constant__ Params p,
                        const __grid_constant__ Epilogue epilogue) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x < kStages) {
    shared.full[threadIdx.x].init(1), shared.empty[threadIdx.x].init(kCluster * kConsumerWarps);
    fence_async_proxy();
  }
  __syncwarp();
  arrive_in_cluster(), wait_in_cluster();
  wait_for_prior_kernels();
  if (threadIdx.x < kGroupThreads) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == 0) produce(p, epilogue, shared);
    __syncwarp();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    consume(p, epilogue, shared);
  }
  meet_in_cluster();  // the other block still arrives at this one's barriers
}

// As a kernel of its own, the epilogue would take as long as `saved_columns` more of the matmul.
// Returns false if idle SMs and the unused parts of tiles cost more than that.
template <class Epilogue>
bool try_launch(Product product, const Epilogue& epilogue, int saved_columns) {
  const int rows = product.weight.rows, columns = product.weight.columns, tokens = product.tokens;
  const int steps = ceil_div(columns, kDepth), clusters = num_sms() / kCluster;
  if (rows % 8 || columns % 8 || steps < Epilogue::kParts || is_on_side_stream()) return false;
  const int down = ceil_div(tokens, kCluster * kTile), across = ceil_div(rows, 2 * kTile);
  const float rounds = ceil_div(down * across, clusters);
  const float used = 1.f * tokens * rows / (rounds * clusters * kCluster * kTile * 2 * kTile);
  if (down < 2 || used * (columns + saved_columns) < columns) return false;
  const Params p{make_matrix_map({product.x, tokens, columns}, kTile),
                 make_matrix_map(product.weight, kTile), steps, down, across};
  const Grid grid(kCluster * min_int(clusters, down * across), kCluster);
  launch_with_large_smem<prefill_gemm_kernel<Epilogue>, sizeof(Shared)>(grid, kThreads, p,
                                                                        epilogue);
  return true;
}

}  // namespace tandem::prefill_gemm
