// The kernel of quant_gemm for more than a few tokens on Hopper. Its blocks loop over work items,
// and are warp-specialized. The first warpgroup is the producer: it streams weights and tokens
// through a ring of stages. Each consumer warp has a strip. wgmma reads FP8 and bfloat16 weights
// where they lie; a warp dequantizes the others into registers while the tensor cores work on the
// step before.
//
// Without split-K every tiling adds up an output in the same order.
#pragma once

#include <cuda.h>

#include "hopper.cuh"
#include "quant_gemm_dequantize.cuh"
#include "quant_gemm_tiles.cuh"

namespace tandem::hopper {

template <class W, bool ScalesSums, int Tokens, int Consumers, int BlocksPerSm = 1>
struct Tiling {
  using Weights = W;
  static constexpr bool kScalesSums = ScalesSums;  // after each stage, for FP8 inputs with groups
  static constexpr int kTokens = Tokens, kStrips = 4 * Consumers, kBlocksPerSm = BlocksPerSm;
  static constexpr int kThreads = 128 + 32 * kStrips;
  static constexpr bool kMovesRegisters = Consumers == 2 && BlocksPerSm == 1;
  static constexpr int kStages = std::min<int>(
      12, (((228 << 10) / BlocksPerSm) - 1344) / (128 * Tokens + kStrips * W::kBytes));

  struct Ring {
    Bf16x8 x[kStages][Tokens * 8];
    typename W::Tile codes[kStages][W::kTiles][kStrips];
    typename W::Groups groups[kStages][kStrips];
    Barrier full[kStages], empty[kStages], gathered[kStages];
  };
};

// Token tiles that run at once, and so find their weights in the L2 cache.
constexpr int kBand = 16;

struct Schedule {
  CUtensorMap codes, groups;
  CUtensorMap x;  // if it `has_map`; or else the tokens are gathered row by row
  bool has_map;
  int across;  // work items for each token tile
  int items;
};

// A tile of tokens, with a block's strips over some of the stages.
struct Work {
  TokenTile tile;
  int strip, split, first, end;
};

// Calls `visit` for each of this block's items. Whole warps must call it. They wait for prior
// kernels in `visit`, so that the first item is found by then.
template <class T, class Visit>
__device__ void for_each_work(const Gemm& g, const Schedule& s, Visit visit) {
  const int stages = T::Weights::count(g.layout);
  for (int item = blockIdx.x; item < s.items; item += gridDim.x) {
    const int first_tile = item / (kBand * s.across) * kBand, own = item - first_tile * s.across;
    const int band = min(kBand, s.items / s.across - first_tile);
    const TokenTile tile = find_tile<T::kTokens>(g, first_tile + own % band);
    const int split = own / band % g.splits;
    if (tile.end == 0) continue;
    visit(Work{tile, own / band / g.splits * T::kStrips, split, split * stages / g.splits,
               (split + 1) * stages / g.splits});
  }
}

// A place in the ring.
template <int Stages>
struct Position {
  int stage = 0, phase = 0;

  __device__ void advance() {
    if (++stage == Stages) stage = 0, phase ^= 1;
  }
};

// One warp, of which one lane copies.
template <class T>
__device__ void load_weights(const Gemm& g, const Schedule& s, typename T::Ring& ring) {
  using W = typename T::Weights;
  const int bytes = sizeof ring.codes[0] + (g.layout.groups ? sizeof ring.groups[0] : 0);
  Position<T::kStages> at;
  for_each_work<T>(g, s, [&](const Work& work) {
    for (int k = work.first; threadIdx.x % 32 == 0 && k < work.end; ++k, at.advance()) {
      const auto box = [&](int x, int y) { return int4{x, y, work.strip, work.tile.matrix}; };
      Barrier& full = ring.full[at.stage];
      // Where memory sets the pace, it is faster if a strip's tiles are asked for four at a time.
      auto last = at;
      for (int i = 1; T::kTokens == 16 && k % 4 == 0 && i < 4; ++i) last.advance();
      ring.empty[last.stage].wait(last.phase - 1);
      full.arrive_and_expect(bytes);
#pragma unroll
      for (int i = 0; i < W::kTiles; ++i) {
        copy_box(ring.codes[at.stage][i], &s.codes, box(0, (k * W::kTiles + i) * W::kBits / 4),
                 full);
      }
      if (!g.layout.groups) continue;
      copy_box(ring.groups[at.stage], &s.groups, box(W::groups_offset(g.layout, k) / 4, 0), full);
    }
    __syncwarp();
  });
}

// One warp, of which one lane copies.
template <class T>
__device__ void load_tokens(const Gemm& g, const Schedule& s, typename T::Ring& ring) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&s.x));
  Position<T::kStages> at;
  for_each_work<T>(g, s, [&](const Work& work) {
    wait_for_prior_kernels();
    for (int k = work.first; threadIdx.x % 32 == 0 && k < work.end; ++k, at.advance()) {
      ring.empty[at.stage].wait(at.phase - 1);
      ring.full[at.stage].arrive_and_expect(sizeof ring.x[0]);
      copy_box(ring.x[at.stage], &s.x, {32 * k, work.tile.first, 0, 0}, ring.full[at.stage]);
    }
    __syncwarp();
  });
}

// Two warps.
template <class T>
__device__ void gather_tokens(const Gemm& g, const Schedule& s, typename T::Ring& ring) {
  const int own = threadIdx.x % 64 / 8, vec = threadIdx.x % 8;
  constexpr int kEach = (T::kTokens / 8 + 7) / 8;
  Position<T::kStages> at;
  for_each_work<T>(g, s, [&](const Work& work) {
    wait_for_prior_kernels();
    int starts[kEach];  // in vecs of x; the eight lanes that share tokens each look up some of them
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int token = work.tile.first + own + 8 * (8 * i + vec);
      starts[i] = -1;
      if (token < work.tile.end)
        starts[i] = g.row(work.tile.matrix, token) / g.rows_per_input * (g.row_bytes / 16);
    }
    for (int k = work.first; k < work.end; ++k, at.advance()) {
      const bool exists = 128 * k + 16 * vec < g.row_bytes;
      const int offset = 8 * k + vec;
      Bf16x8* target = ring.x[at.stage] + tile_index<T::kTokens>(own, vec);
      ring.empty[at.stage].wait(at.phase - 1);
#pragma unroll
      for (int i = 0; i < T::kTokens / 8; ++i) {
        const int start = __shfl_sync(kFullWarp, starts[i / 8], i % 8, 8);
        const bool is_wanted = exists && start >= 0;
        copy_async(target + 64 * i, as_vecs(g.x) + unsigned(is_wanted ? start + offset : 0),
                   is_wanted);
      }
      ring.gathered[at.stage].arrive_after_copies();
    }
  });
  wait_all_copies();
}

// One warp. wgmma may read gathered tokens only after a fence, which would hold up the consumers.
template <class T>
__device__ void fence_tokens(const Gemm& g, const Schedule& s, typename T::Ring& ring) {
  Position<T::kStages> at;
  for_each_work<T>(g, s, [&](const Work& work) {
    wait_for_prior_kernels();
    for (int k = work.first; k < work.end; ++k, at.advance()) {
      ring.gathered[at.stage].wait(at.phase);
      fence_async_proxy();
      ring.full[at.stage].arrive_as_warp();
    }
  });
}

// The descriptor of one half of a consumer's strips, for a step of 32 bytes.
template <class T>
__device__ uint64_t describe_weights(const typename T::Ring& ring, int stage, int warp, int step,
                                     int half) {
  using W = typename T::Weights;
  constexpr uint64_t kNextColumns = 8, kNextRows = sizeof(typename W::Tile) / 32;  // in vecs
  constexpr int kSteps = 4 / W::kTiles;
  const Bf16x8* first = ring.codes[stage][step / kSteps][warp / 4 * 4];
  const int offset = half * kNextRows / 2 + step % kSteps * 2 * kNextColumns;
  return shared_address(first) / 16 + offset | kNextColumns << 16 | kNextRows << 32;
}

// Both leave their last wgmma running, and call `release` when the stage before is complete.
template <class T, class Release>
__device__ void start_dequantized_stage(Sums<T::kTokens>& sums,
                                        const Dequantizer<typename T::Weights>& dequantize,
                                        uint64_t x, Release release) {
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    uint32_t a[2][4];
    dequantize(a[0], step, 0), dequantize(a[1], step, 1);
    fence_registers(a);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    wgmma(sums[0], a[0], x + 2 * step, true), wgmma(sums[1], a[1], x + 2 * step, true);
    wgmma_commit();
    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
    if (step == 0) release();
  }
}

template <class T, class Describe, class Release>
__device__ void start_stage(Sums<T::kTokens>& sums, Describe weights, uint64_t x, Release release) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    wgmma<false, T::Weights::kFp8Inputs>(sums[i % 2], weights(i / 2, i % 2), x + i / 2 * 2, true);
  }
  wgmma_commit();
  asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
  release();
}

// While one consumer scales, the tensor cores work for the other.
template <class T, class Describe>
__device__ void add_scaled_stage(Sums<T::kTokens>& sums, Describe weights, uint64_t x,
                                 float4 four) {
  const float scales[] = {four.x, four.y, four.z, four.w};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float unscaled[T::kTokens / 8][4];
    wgmma_fence(unscaled);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      wgmma<false, true>(unscaled, weights(step, half), x + 2 * step, step > 0);
    }
    wgmma_commit();
    wgmma_wait<0>(unscaled);
#pragma unroll
    for (int i = 0; i < T::kTokens / 2; ++i) {
      float& sum = sums[half][i / 4][i % 4];
      sum = fmaf(unscaled[i / 4][i % 4], scales[2 * half + i / 2 % 2], sum);
    }
  }
}

template <class T>
__device__ void consume(const Gemm& g, const Schedule& s, typename T::Ring& ring, int warp) {
  using W = typename T::Weights;
  Position<T::kStages> at;
  for_each_work<T>(g, s, [&](const Work& work) {
    wait_for_prior_kernels();
    // Behind the weights' copies its loads are slow, so they start now if registers allow.
    constexpr bool kHasRoom =
        T::kTokens * T::kBlocksPerSm * (1 + T::kScalesSums) <= (T::kBlocksPerSm > 1 ? 64 : 128);
    Epilogue<T::kTokens, W::kFp8Inputs> finish(g, work.strip + warp);
    if (kHasRoom) finish.load(work.tile);
    Sums<T::kTokens> sums = {};
    fence_registers(sums[0]), fence_registers(sums[1]);
    int running = -1;  // the stage whose last step may not be complete
    const auto release = [&] {
      ring.empty[max(running, 0)].arrive_if(running >= 0 && threadIdx.x % 32 == 0);
    };
    for (int k = work.first; k < work.end; ++k, at.advance()) {
      ring.full[at.stage].wait(at.phase);
      const uint64_t x = smem_descriptor<T::kTokens>(ring.x[at.stage]);
      const auto& groups = ring.groups[at.stage][warp];
      const auto weights = [&](int step, int half) {
        return describe_weights<T>(ring, at.stage, warp, step, half);
      };
      if constexpr (T::kScalesSums) {
        add_scaled_stage<T>(sums, weights, x, load_fp8_scales(groups, g.layout));
        ring.empty[at.stage].arrive_as_warp();
        continue;
      } else if constexpr (W::kIsOperand) {
        start_stage<T>(sums, weights, x, release);
      } else {
        start_dequantized_stage<T>(sums, {ring.codes[at.stage][0][warp], groups, g.layout}, x,
                                   release);
      }
      running = at.stage;
    }
    wgmma_wait<0>(sums[0]), fence_registers(sums[1]);
    release();
    if (!kHasRoom) finish.load(work.tile);
    finish(sums, work.split);
  });
  wait_for_prior_kernels();  // even with no work, a kernel must not end before the one before it
}

template <class T>
__global__ void __launch_bounds__(T::kThreads, T::kBlocksPerSm)
    quant_gemm_kernel(const __grid_constant__ Gemm g, const __grid_constant__ Schedule s) {
  extern __shared__ __align__(1024) Bf16x8 shared[];
  auto& ring = *reinterpret_cast<typename T::Ring*>(shared);
  if (threadIdx.x < T::kStages) {
    ring.full[threadIdx.x].init(2);
    ring.gathered[threadIdx.x].init(64);
    ring.empty[threadIdx.x].init(T::kStrips);
    fence_async_proxy();
  }
  __syncthreads();
  g.wait_for_routing();
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);  // known to be uniform this way
  if (warp < 4) {
    if constexpr (T::kMovesRegisters) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(40));
    if (warp == 0) load_weights<T>(g, s, ring);
    if (warp == 1) s.has_map ? load_tokens<T>(g, s, ring) : fence_tokens<T>(g, s, ring);
    if (warp >= 2 && !s.has_map) gather_tokens<T>(g, s, ring);
  } else {
    if constexpr (T::kMovesRegisters)
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(232));
    consume<T>(g, s, ring, warp - 4);
  }
}

}  // namespace tandem::hopper
