// The kernel of quant_gemm for more than a few tokens on Hopper. Its blocks are persistent and
// warp-specialized. The first warpgroup is the producer: two warps stream weights through a ring of
// stages, and two the tokens. Each consumer warp has a strip, which it dequantizes into registers
// as wgmma's operand A while the tensor cores work on the step before.
//
// Without split-K every tiling adds up an output in the same order.
#pragma once

#include <cuda.h>

#include "hopper.cuh"
#include "quant_gemm_dequantize.cuh"
#include "quant_gemm_tiles.cuh"

namespace tandem::hopper {

template <class W, bool ScalesSums, int Tokens, int Consumers, int BlocksPerSm, int Steps = 1>
struct Tiling {
  using Weights = W;
  static constexpr bool kScalesSums = ScalesSums;  // after each stage, for FP8 inputs with groups
  static constexpr int kTokens = Tokens, kStrips = 4 * Consumers, kBlocksPerSm = BlocksPerSm;
  static constexpr int kSteps = Steps;
  static constexpr int kThreads = 128 + 32 * kStrips;
  static constexpr bool kMovesRegisters = Consumers == 2 && BlocksPerSm == 1;
  static constexpr int kStages = std::min<int>(
      12, (((228 << 10) / BlocksPerSm) - 1280) / (128 * Tokens + kStrips * W::kBytes));

  struct Ring {
    Bf16x8 x[kStages][Tokens * 8];
    typename W::Codes codes[kStages][kStrips];
    typename W::Groups groups[kStages][kStrips];
    Barrier full[kStages], empty[kStages];
  };
};

struct Schedule {
  CUtensorMap codes, groups;
  CUtensorMap x;  // if it `has_map`; or else the tokens are gathered row by row
  bool has_map;
  int band;    // token tiles that run at once, and so find their weights in the L2 cache
  int across;  // work items for each token tile
  int items;
};

// A tile of tokens, with a block's strips over some of the stages.
struct Work {
  TokenTile tile;
  int strip, split, first, end;
};

// Calls `visit` for each of this block's items. Whole warps must call it.
template <class T, class Visit>
__device__ void for_each_work(const Gemm& g, const Schedule& s, Visit visit) {
  const int stages = T::Weights::count(g.layout);
  for (int item = blockIdx.x; item < s.items; item += gridDim.x) {
    const int first_tile = item / (s.band * s.across) * s.band, own = item - first_tile * s.across;
    const int band = min(s.band, s.items / s.across - first_tile);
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
  if (g.expert_rows.counts) wait_for_prior_kernels();
  const int bytes = sizeof ring.codes[0] + (g.layout.groups ? sizeof ring.groups[0] : 0);
  Position<T::kStages> at;
  for_each_work<T>(g, s, [&](const Work& work) {
    for (int k = work.first; threadIdx.x % 32 == 0 && k < work.end; ++k, at.advance()) {
      const auto box = [&](int x, int y) { return int4{x, y, work.strip, work.tile.matrix}; };
      Barrier& full = ring.full[at.stage];
      ring.empty[at.stage].wait(at.phase - 1);
      full.arrive_and_expect(bytes);
      copy_box(ring.codes[at.stage], &s.codes, box(0, k * (sizeof(typename W::Codes) / 512)), full);
      if (!g.layout.groups) continue;
      copy_box(ring.groups[at.stage], &s.groups, box(W::groups_offset(g.layout, k) / 4, 0), full);
    }
    __syncwarp();
  });
}

// One warp, of which one lane copies.
template <class T>
__device__ void load_tokens(const Gemm& g, const Schedule& s, typename T::Ring& ring) {
  wait_for_prior_kernels();
  Position<T::kStages> at;
  for_each_work<T>(g, s, [&](const Work& work) {
    for (int k = work.first; threadIdx.x % 32 == 0 && k < work.end; ++k, at.advance()) {
      ring.empty[at.stage].wait(at.phase - 1);
      ring.full[at.stage].arrive_and_expect(sizeof ring.x[0]);
      copy_box(ring.x[at.stage], &s.x, {32 * k, work.tile.first, 0, 0}, ring.full[at.stage]);
    }
    __syncwarp();
  });
}

// Two warps. Tokens that the tile lacks stay as they are, and so spoil only sums that are not
// written.
template <class T>
__device__ void gather_tokens(const Gemm& g, const Schedule& s, typename T::Ring& ring) {
  wait_for_prior_kernels();
  const int own = threadIdx.x % 64 / 8, vec = threadIdx.x % 8;
  constexpr int kEach = (T::kTokens / 8 + 7) / 8;
  Position<T::kStages> at;
  for_each_work<T>(g, s, [&](const Work& work) {
    int rows[kEach];  // of x; the eight lanes that share tokens each look up some of them
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int token = work.tile.first + own + 8 * (8 * i + vec);
      rows[i] = token < work.tile.end ? g.row(work.tile.matrix, token) / g.rows_per_input : -1;
    }
    for (int k = work.first; k < work.end; ++k, at.advance()) {
      const int offset = 128 * k + 16 * vec;
      const bool exists = offset < g.row_bytes;
      const char* x = reinterpret_cast<const char*>(g.x) + (exists ? offset : 0);
      Bf16x8* target = ring.x[at.stage] + tile_index<T::kTokens>(own, vec);
      ring.empty[at.stage].wait(at.phase - 1);
#pragma unroll
      for (int i = 0; i < T::kTokens / 8; ++i) {
        const int row = __shfl_sync(kFullWarp, rows[i / 8], i % 8, 8);
        if (row >= 0) copy_async(target + 64 * i, x + int64_t{row} * g.row_bytes, exists);
      }
      ring.full[at.stage].arrive_after_copies();
    }
  });
  wait_all_copies();
}

// Leaves the stage's last step running. The stage before is complete when `release` is called.
template <class T, class Release>
__device__ void start_stage(Sums<T::kTokens>& sums,
                            const Dequantizer<typename T::Weights>& dequantize, uint64_t x,
                            Release release) {
#pragma unroll
  for (int step = 0; step < 4; step += T::kSteps) {
    uint32_t a[2 * T::kSteps][4];
#pragma unroll
    for (int i = 0; i < 2 * T::kSteps; ++i) dequantize(a[i], step + i / 2, i % 2);
    fence_registers(a);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int i = 0; i < 2 * T::kSteps; ++i) {
      wgmma<false, T::Weights::kFp8Inputs>(sums[i % 2], a[i], x + 2 * (step + i / 2), true);
    }
    wgmma_commit();
    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
    if (step == 0) release();
  }
}

// While one consumer scales, the tensor cores work for the other.
template <class T>
__device__ void add_scaled_stage(Sums<T::kTokens>& sums,
                                 const Dequantizer<typename T::Weights>& dequantize, uint64_t x) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float unscaled[T::kTokens / 8][4];
    uint32_t a[4][4];
#pragma unroll
    for (int step = 0; step < 4; ++step) dequantize(a[step], step, half);
    wgmma_fence(unscaled);
#pragma unroll
    for (int step = 0; step < 4; ++step)
      wgmma<false, true>(unscaled, a[step], x + 2 * step, step > 0);
    wgmma_commit();
    wgmma_wait<0>(unscaled);
#pragma unroll
    for (int i = 0; i < T::kTokens / 2; ++i) {
      float& sum = sums[half][i / 4][i % 4];
      sum = fmaf(unscaled[i / 4][i % 4], dequantize.fp8_scale(2 * half + i / 2 % 2), sum);
    }
  }
}

template <class T>
__device__ void consume(const Gemm& g, const Schedule& s, typename T::Ring& ring, int warp) {
  using W = typename T::Weights;
  wait_for_prior_kernels();
  Position<T::kStages> at;
  for_each_work<T>(g, s, [&](const Work& work) {
    Sums<T::kTokens> sums = {};
    fence_registers(sums[0]), fence_registers(sums[1]);
    int running = -1;  // the stage whose last step may not be complete
    const auto release = [&] {
      ring.empty[running].arrive_if(running >= 0 && threadIdx.x % 32 == 0);
    };
    for (int k = work.first; k < work.end; ++k, at.advance()) {
      ring.full[at.stage].wait(at.phase);
      if (!s.has_map) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      const Dequantizer<W> dequantize(ring.codes[at.stage][warp], ring.groups[at.stage][warp],
                                      g.layout);
      const uint64_t x = smem_descriptor<T::kTokens>(ring.x[at.stage]);
      if constexpr (T::kScalesSums) {
        add_scaled_stage<T>(sums, dequantize, x);
        ring.empty[at.stage].arrive_as_warp();
      } else {
        start_stage<T>(sums, dequantize, x, release);
        running = at.stage;
      }
    }
    wgmma_wait<0>(sums[0]), fence_registers(sums[1]);
    release();
    Epilogue<T::kTokens, W::kFp8Inputs>(g, work.tile, work.strip + warp)(sums, work.split);
  });
}

template <class T>
__global__ void __launch_bounds__(T::kThreads, T::kBlocksPerSm)
    quant_gemm_kernel(const __grid_constant__ Gemm g, const __grid_constant__ Schedule s) {
  extern __shared__ __align__(1024) Bf16x8 shared[];
  auto& ring = *reinterpret_cast<typename T::Ring*>(shared);
  if (threadIdx.x < T::kStages) {
    ring.full[threadIdx.x].init(1 + (s.has_map ? 1 : 64));
    ring.empty[threadIdx.x].init(T::kStrips);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  __syncthreads();
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);  // known to be uniform this way
  if (warp < 4) {
    if constexpr (T::kMovesRegisters)
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(T::kTokens > 160 ? 24 : 40));
    if (warp == 0) load_weights<T>(g, s, ring);
    if (warp == 1 && s.has_map) load_tokens<T>(g, s, ring);
    if (warp >= 2 && !s.has_map) gather_tokens<T>(g, s, ring);
  } else {
    if constexpr (T::kMovesRegisters)
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(T::kTokens > 160 ? 240 : 232));
    consume<T>(g, s, ring, warp - 4);
  }
}

// One dimension of an array of 32-bit words: how many entries it has, the bytes from one to the
// next, and how many of them a copy takes.
struct Dimension {
  int64_t size, stride;
  int box;
};

// Describes an array to the copy engine. The words of the first dimension lie side by side.
CUtensorMap make_map(const void* data, const Dimension (&dimensions)[4], bool is_swizzled);

template <class T>
void run(const Gemm& g, int band, bool has_map) {
  using W = typename T::Weights;
  Schedule s{};
  const auto map_strips = [&](int64_t start, int words, int box_words, int rows, int box_rows) {
    return make_map(g.weights.data + start,
                    {{words, 4, box_words},
                     {rows, 4 * words, box_rows},
                     {g.layout.strips, 4 * words * rows, T::kStrips},
                     {g.weights.count, g.weights.stride, 1}},
                    false);
  };
  constexpr int kRows = sizeof(typename W::Codes) / 512;
  s.codes = map_strips(0, 128, 128, W::count(g.layout) * kRows, kRows);
  if (const int words = g.layout.groups * group_bytes(W::kElement) / 4) {
    s.groups = map_strips(g.layout.scales, words, sizeof(typename W::Groups) / 4, 1, 1);
  }
  s.has_map = has_map && g.per_token == 1 && !g.expert_rows.counts;
  if (s.has_map) {
    const Dimension one{1, int64_t{g.row_bytes} * g.tokens, 1};
    s.x = make_map(g.x, {{g.row_bytes / 4, 4, 32}, {g.tokens, g.row_bytes, T::kTokens}, one, one},
                   true);
  }
  s.band = band;
  s.across = ceil_div(g.layout.strips, T::kStrips) * g.splits;
  s.items = count_tiles(g, T::kTokens) * s.across;
  launch_with_large_smem<quant_gemm_kernel<T>, sizeof(typename T::Ring)>(
      std::min(s.items, T::kBlocksPerSm * num_sms()), T::kThreads, g, s);
  reduce_splits(g);
}

}  // namespace tandem::hopper
