// The kernel of quant_gemm for more than a few tokens on Hopper. Its blocks loop over work items,
// and are warp-specialized. The first warpgroup is the producer: it streams weights and tokens
// through a ring of stages. Each consumer warp has a strip. wgmma reads FP8 and bfloat16 weights
// where they lie; a warp dequantizes the others into registers while the tensor cores work on the
// step before. A wgmma takes little less time for 16 tokens than for 64, so the tiling of 16 uses
// mma.
//
// Without split-K every tiling adds up an output in the same order. That mma and wgmma then give
// the same bits is not documented; tests/ops/test_moe.py checks it.
#pragma once

#include "quant_gemm_dequantize.cuh"
#include "quant_gemm_hopper_producer.cuh"

namespace tandem::hopper {

// The descriptor of one half of a consumer's strips, for a step of 32 bytes.
template <class T>
__device__ uint64_t describe_weights(const typename T::Ring& ring, int stage, int warp, int step,
                                     int half) {
  using W = typename T::Weights;
  constexpr uint64_t kNextColumns = 8, kNextRows = sizeof(typename W::Tile) / 32;  // in vecs
  constexpr int kSteps = 4 / W::kTiles;
  const Bf16x8* first = ring.codes[stage][step / kSteps][warp / 4 * 4];
  const int offset = half * kNextRows / 2 + step % kSteps * 2 * kNextColumns;
  return unswizzled_descriptor(first, kNextColumns, kNextRows) + offset;
}

// Both leave their last wgmma running, and call `release` when the stage before is complete.
template <class T, class Release>
__device__ void start_dequantized_stage(Sums<T::kTokens>& sums,
                                        const Dequantizer<typename T::Weights>& dequantize,
                                        uint64_t x, Release release) {
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    // Not after the commit: the next stage's loads then run beside the last two steps.
    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
    if (step == 1) release();
    uint32_t a[2][4];
    dequantize(a[0], step, 0), dequantize(a[1], step, 1);
    fence_registers(a);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    wgmma(sums[0], a[0], x + 2 * step, true), wgmma(sums[1], a[1], x + 2 * step, true);
    wgmma_commit();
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
  constexpr int kParts = T::kTokens > 128 ? 2 : 1,
                kVecs = T::kTokens / 8 / kParts;  // for registers
#pragma unroll
  for (int piece = 0; piece < 2 * kParts; ++piece) {
    const int half = piece / kParts, first = piece % kParts * kVecs;
    float unscaled[kVecs][4];
    wgmma_fence(unscaled);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      wgmma<false, true>(unscaled, weights(step, half), x + 64 * first + 2 * step, step > 0);
    }
    wgmma_commit();
    wgmma_wait<0>(unscaled);
#pragma unroll
    for (int i = 0; i < 4 * kVecs; ++i) {
      float& sum = sums[half][first + i / 4][i % 4];
      sum = fmaf(unscaled[i / 4][i % 4], scales[2 * half + i / 2 % 2], sum);
    }
  }
}

// For the first `Vecs` times eight tokens.
template <int Vecs, class W>
__device__ void add_stage_by_mma(Sums<16>& sums, const Dequantizer<W>& dequantize,
                                 const Bf16x8* x) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int step = 0; step < 4; step += 2) {
    uint32_t a[4], b[Vecs][4];
#pragma unroll
    for (int vec = 0; vec < Vecs; ++vec) {
      ldmatrix<false>(b[vec], x + tile_index<16>(8 * vec + lane % 8, 2 * step + lane / 8));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      dequantize(a, step + i / 2, i % 2);
#pragma unroll
      for (int vec = 0; vec < Vecs; ++vec) {
        mma(sums[i % 2][vec], a, b[vec][i & 2], b[vec][(i & 2) + 1]);
      }
    }
  }
}

// A warp reports its strip of the first projection.
__device__ inline void count_finished(const Gemm& g, TokenTile tile, int strip) {
  const int rows = min(kStripRows, g.weights.rows - strip * kStripRows);
  __syncwarp();
  if (g.expert_rows.is_reused || rows <= 0 || threadIdx.x % 32) return;
  asm volatile(
      "red.release.gpu.global.add.s32 [%0], %1;" ::"l"(g.expert_rows.finished + tile.matrix),
      "r"((tile.end - tile.first) * (rows >> g.weights.is_gated))
      : "memory");
}

// The blocks of a cluster each have one split of the same work, and no other. Each leaves its sums
// where its ring was, and adds up those of all for a share of the tokens.
template <class T, class Finish>
__device__ void sum_in_cluster(const Gemm& g, const Work& work, const Sums<T::kTokens>& sums,
                               const Finish& finish, typename T::Ring& ring) {
  constexpr int kFours = T::kStrips * kStripRows / 4, kConsumers = 32 * T::kStrips;
  auto& all = reinterpret_cast<float4(&)[T::kTokens][kFours + 1]>(ring);  // + 1 for the banks
  static_assert(sizeof all <= offsetof(typename T::Ring, full));
  const int thread = threadIdx.x - 128, own = thread % kFours;
  const OutputWriter writer(g, work.tile.matrix, work.strip * kStripRows + 4 * own);
  asm volatile("bar.sync 1, %0;" ::"n"(kConsumers) : "memory");
  int i = 0;
  finish.for_each(sums, [&](int, float4 four) {
    all[i / 2 * 8 + thread % 4 * 2 + i % 2][thread / 4] = four, ++i;
  });
  arrive_in_cluster(), wait_in_cluster();
  const int tokens = work.tile.end - work.tile.first;
#pragma unroll 2
  for (int token = 4 * work.split + thread / kFours; token < tokens; token += 4 * g.splits) {
    float4 parts[kMaxSplits], sum{};
#pragma unroll
    for (int split = 0; split < kMaxSplits; ++split) {
      parts[split] = split < g.splits ? load_from_block(&all[token][own], split) : float4{};
    }
    for (const float4& part : parts) sum = sum + part;
    writer.write(g.row(work.tile.matrix, work.tile.first + token), sum);
  }
  meet_in_cluster();  // a block's memory must outlast the others' reads
}

template <class T>
__device__ void consume(const Gemm& g, const Schedule& s, typename T::Ring& ring, int warp) {
  using W = typename T::Weights;
  RingPosition<T::kStages> at;
  for_each_work<T>(g, s, [&](const Work& work) {
    // Routed blocks start after the routing, and so after all that read their outputs' old values.
    if (!T::kUsesMma) wait_for_prior_kernels();
    // Behind the weights' copies its loads are slow, so they start now if registers allow.
    constexpr bool kHasRoom =
        T::kTokens * T::kBlocksPerSm * (1 + T::kScalesSums) <= (T::kBlocksPerSm > 1 ? 64
                                                                : T::kScalesSums    ? 192
                                                                                    : 128);
    Epilogue<T::kTokens, W::kFp8Inputs> finish(g, work.strip + warp);
    if (kHasRoom) finish.load(work.tile);
    if (!kHasRoom && T::kTokens <= 128) finish.prefetch(work.tile);
    Sums<T::kTokens> sums = {};
    fence_registers(sums[0]), fence_registers(sums[1]);
    int running = -1;  // the stage whose last step may not be complete
    const auto release = [&] { ring.empty[max(running, 0)].arrive_if(running >= 0); };
    for (int left = work.end - work.first; left > 0; --left, at.advance()) {
      ring.full[at.stage].wait(at.phase);
      const uint64_t x = smem_descriptor<T::kTokens>(ring.x[at.stage]);
      const auto& groups = ring.groups[at.stage][W::kFp8Inputs ? warp >> s.groups_shift : warp];
      const auto weights = [&](int step, int half) {
        return describe_weights<T>(ring, at.stage, warp, step, half);
      };
      if constexpr (T::kScalesSums) {
        add_scaled_stage<T>(sums, weights, x, load_fp8_scales(groups, g.layout));
        ring.empty[at.stage].arrive();
        continue;
      } else if constexpr (T::kUsesMma) {
        const Dequantizer<W> dequantize(ring.codes[at.stage][0][warp], groups, g.layout);
        const bool is_half = work.tile.end - work.tile.first <= 8;
        is_half ? add_stage_by_mma<1>(sums, dequantize, ring.x[at.stage])
                : add_stage_by_mma<2>(sums, dequantize, ring.x[at.stage]);
        ring.empty[at.stage].arrive();
        continue;
      } else if constexpr (W::kIsOperand) {
        start_stage<T>(sums, weights, x, release);
      } else {
        start_dequantized_stage<T>(sums, {ring.codes[at.stage][0][warp], groups, g.layout}, x,
                                   release);
      }
      running = at.stage;
    }
    if constexpr (!T::kUsesMma) wgmma_wait<0>(sums[0]), fence_registers(sums[1]), release();
    if (!kHasRoom) finish.load(work.tile);
    if constexpr (T::kCanSumInCluster) {
      if (s.sums_in_cluster) return sum_in_cluster<T>(g, work, sums, finish, ring);
    }
    finish(sums, work.split);
    if (T::kUsesMma) count_finished(g, work.tile, work.strip + warp);
  });
  if (blockIdx.x == gridDim.x - 1) wait_for_prior_kernels();  // even if it had no work
}

template <class T>
__global__ void __launch_bounds__(T::kThreads, T::kBlocksPerSm)
    quant_gemm_kernel(const __grid_constant__ Gemm g, const __grid_constant__ Schedule s) {
  extern __shared__ __align__(1024) Bf16x8 shared[];
  auto& ring = *reinterpret_cast<typename T::Ring*>(shared);
  if (threadIdx.x < T::kStages) {
    ring.full[threadIdx.x].init(T::kUsesMma ? 1 + 64 : 2);
    ring.gathered[threadIdx.x].init(64);
    ring.empty[threadIdx.x].init(32 * T::kStrips);
    fence_async_proxy();
  }
  if (threadIdx.x == 32) {
    prefetch_map(&s.codes);
    if (g.layout.groups) prefetch_map(&s.groups);
    if (s.has_map) prefetch_map(&s.x);
  }
  __syncthreads();
  g.wait_for_routing();
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);  // known to be uniform this way
  if (warp < 4) {
    if constexpr (T::kMovesRegisters) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(40));
    produce<T>(g, s, ring, warp);
  } else {
    if constexpr (T::kMovesRegisters)
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(232));
    consume<T>(g, s, ring, warp - 4);
  }
}

}  // namespace tandem::hopper
