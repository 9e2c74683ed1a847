// A gated MLP's first matmul and its activation in one persistent kernel, for many tokens on
// Hopper.
//
// A tile is 128 tokens by 128 outputs, so it takes 128 rows of the gate and the same rows of the up
// projection. Two blocks form a cluster and take neighbouring tokens. One fetches the gate's rows
// for both, and the other the up projection's. In each block a producer thread starts the copies,
// and two consumer warpgroups sum 64 tokens each. A thread then holds each gate with its partner.
#include "launch.cuh"

#if TANDEM_ARCH == 90
#include "hopper.cuh"
#include "tensor_map.cuh"

namespace tandem {
namespace {

constexpr int kTile = 128, kDepth = 64, kStages = 4, kCluster = 2, kGroupThreads = 128;
constexpr int kConsumerWarps = 8, kThreads = kGroupThreads + 32 * kConsumerWarps;
constexpr int kBand = 8;   // the tokens of so many clusters stay in L2 while all weights pass
constexpr int kParts = 8;  // of a thread's outputs in a tile; each is a vec

struct Params {
  CUtensorMap x, weight;
  GatedActivation activation;
  Bf16x8* out;
  int tokens, vecs, steps;  // `vecs` is the width of `out`, and `steps` the depth in stages
  int down, across;         // the clusters' tiles, along the tokens and along the outputs
};

struct Shared {
  struct Stage {
    Bf16x8 x[tile_size(kTile, kDepth)], weights[2][tile_size(kTile, kDepth)];
  } stages[kStages];
  Barrier full[kStages], empty[kStages];
};

struct Tile {
  int token, output;  // the first of each
};

template <class Work>
__device__ void for_each_tile(const Params& p, Work work) {
  for (int item = blockIdx.x / kCluster; item < p.down * p.across; item += gridDim.x / kCluster) {
    const int first = item / (kBand * p.across) * kBand, rest = item - first * p.across;
    const int height = min(kBand, p.down - first), rank = blockIdx.x % kCluster;
    work(Tile{((first + rest % height) * kCluster + rank) * kTile, rest / height * kTile});
  }
}

__device__ void produce(const Params& p, Shared& shared) {
  const int rank = blockIdx.x % kCluster;
  unsigned number = 0;
  for_each_tile(p, [&](Tile tile) {
    for (int step = 0; step < p.steps; ++step, ++number) {
      const int slot = number % kStages, word = step * kDepth / 2;
      Shared::Stage& stage = shared.stages[slot];
      Barrier& full = shared.full[slot];
      shared.empty[slot].wait(number / kStages - 1);
      full.arrive_and_expect(sizeof stage);
      copy_box(stage.x, &p.x, {word, tile.token, 0, 0}, full);
      multicast_box(stage.weights[rank], &p.weight, {word, tile.output, rank, 0}, full, kCluster,
                    true);
    }
  });
}

// A thread's sums of a finished tile, rounded as a matmul's result would be. The activation runs
// on them part by part, while the tensor cores work on the next tile.
template <bool IsSwiglu>
struct Epilogue {
  int token, vec = 0;                     // the first of each
  uint32_t pairs[2 * kTile / 8][2] = {};  // the gates, then their partners; for each of two tokens

  __device__ void take(const float (&sums)[2 * kTile / 8][4], Tile tile) {
#pragma unroll
    for (int i = 0; i < kTile / 2; ++i) {
      pairs[i / 2][i % 2] = pack_bf16x2(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
    }
    token = tile.token + (threadIdx.x - kGroupThreads) / 32 * 16 + threadIdx.x % 32 / 4;
    vec = tile.output / 8 + threadIdx.x % 4;
  }

  __device__ void write(const Params& p, int part) const {
    const auto product = [&](uint32_t gate_bits, uint32_t up_bits) {
      const float gate = __uint_as_float(gate_bits), up = __uint_as_float(up_bits);
      return IsSwiglu ? swiglu_of(gate, up) : gated(p.activation, gate, up);
    };
    const int half = part / 4, first = part % 4 * 4;
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t gate = pairs[first + i][half], up = pairs[kTile / 8 + first + i][half];
      words[i] =
          pack_bf16x2(product(gate << 16, up << 16), product(gate & 0xffff0000, up & 0xffff0000));
    }
    transpose_among_four(words);
    const int row = token + 8 * half, column = vec + first;
    if (row < p.tokens && column < p.vecs) {
      __stcs(reinterpret_cast<uint4*>(p.out + int64_t{row} * p.vecs + column),
             {words[0], words[1], words[2], words[3]});
    }
  }
};

template <bool IsSwiglu>
__device__ void consume(const Params& p, Shared& shared) {
  const int lane = threadIdx.x % 32;
  const int group = __shfl_sync(kFullWarp, threadIdx.x / kGroupThreads - 1, 0);
  float sums[2 * kTile / 8][4];
  Epilogue<IsSwiglu> epilogue{p.tokens};  // so that it writes nothing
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
  for_each_tile(p, [&](Tile tile) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) multiply(part == 0), epilogue.write(p, part);
#pragma unroll 1
    for (int step = kParts; step < p.steps; ++step) multiply(false);
    wgmma_wait<0>(sums), release_last();
    epilogue.take(sums, tile);
  });
#pragma unroll
  for (int part = 0; part < kParts; ++part) epilogue.write(p, part);
}

template <bool IsSwiglu>
__global__ void __launch_bounds__(kThreads, 1) gated_gemm_kernel(const __grid_constant__ Params p) {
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
    if (threadIdx.x == 0) produce(p, shared);
    __syncwarp();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    consume<IsSwiglu>(p, shared);
  }
  arrive_in_cluster(), wait_in_cluster();  // the other block still arrives at this one's barriers
}

}  // namespace

bool try_gated_gemm(const Bf16* x, Matrix weight, GatedActivation activation, Bf16* out,
                    int tokens) {
  const int width = weight.rows / 2, columns = weight.columns, clusters = num_sms() / kCluster;
  Params p{{}, {}, activation, as_vecs(out), tokens, width / 8, ceil_div(columns, kDepth)};
  p.down = ceil_div(tokens, kCluster * kTile), p.across = ceil_div(width, kTile);
  if (width % 8 || columns % 8 || p.steps < kParts || is_on_side_stream()) return false;
  // The activation's own kernel takes as long as 360 more columns of a matmul. Idle SMs and the
  // unused parts of tiles must cost less than that.
  const float rounds = ceil_div(p.down * p.across, clusters);
  const float used = 1.f * tokens * width / (rounds * clusters * kCluster * kTile * kTile);
  if (p.down < 2 || used * (columns + 360) < columns) return false;

  const Dimension words{columns / 2, 4, kDepth / 2};
  const int64_t row = 2 * columns;
  const Dimension one{1, row * tokens, 1}, halves{2, row * width, 1};
  p.x = make_map(x, {words, {tokens, row, kTile}, one, one}, CU_TENSOR_MAP_SWIZZLE_128B);
  p.weight = make_map(weight.data, {words, {width, row, kTile}, halves, {1, row * weight.rows, 1}},
                      CU_TENSOR_MAP_SWIZZLE_128B);
  const Grid grid(kCluster * min_int(clusters, p.down * p.across), kCluster);
  if (activation.is_swiglu()) {
    launch_with_large_smem<gated_gemm_kernel<true>, sizeof(Shared)>(grid, kThreads, p);
  } else {
    launch_with_large_smem<gated_gemm_kernel<false>, sizeof(Shared)>(grid, kThreads, p);
  }
  return true;
}

}  // namespace tandem
#else
bool tandem::try_gated_gemm(const Bf16*, Matrix, GatedActivation, Bf16*, int) { return false; }
#endif
