// The warps of quant_gemm_hopper.cuh that fill its ring with weights and tokens.
#pragma once

#include "quant_gemm_hopper_schedule.cuh"

namespace tandem::hopper {

// Whether the first projection has written all the inputs of this expert's second.
__device__ inline bool has_inputs(const Gemm& g, int matrix) {
  if (!g.expert_rows.is_reused || g.input_order) return false;
  int finished;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];"
               : "=r"(finished)
               : "l"(g.expert_rows.finished + matrix)
               : "memory");
  return __all_sync(kFullWarp, finished == g.size(matrix) * g.width);
}

// Each method is one warp's part in a work item.
template <class T>
struct Producer {
  using W = typename T::Weights;
  const Gemm& g;
  const Schedule& s;
  typename T::Ring& ring;
  RingPosition<T::kStages> at, oldest;
  int started = 0;

  __device__ void load_weights(const Work& work) {
    const int bytes =
        sizeof ring.codes[0] + (g.layout.groups ? sizeof ring.groups[0] >> s.groups_shift : 0);
#pragma unroll 1
    for (int k = work.first; k < work.end; ++k, at.advance()) {
      Barrier& full = ring.full[at.stage];
      if (started++ >= s.in_flight) ring.full[oldest.stage].wait(oldest.phase), oldest.advance();
      ring.empty[at.stage].wait(at.phase - 1);
      if (elect_one()) {
        full.arrive_and_expect(bytes);
#pragma unroll
        for (int i = 0; i < W::kTiles; ++i) {
          const int row = (k * W::kTiles + i) * W::kBits / 4;
          copy_box(ring.codes[at.stage][i], &s.codes, {0, row, work.strip, work.tile.matrix}, full,
                   s.reads_weights_once);
        }
        const int4 groups{W::groups_offset(g.layout, k) / 4, 0, work.strip >> s.groups_shift,
                          work.tile.matrix};
        if (g.layout.groups) copy_box(ring.groups[at.stage], &s.groups, groups, full);
      }
      __syncwarp();
    }
  }

  __device__ void load_tokens(const Work& work) {
    wait_for_prior_kernels();
#pragma unroll 1
    for (int k = work.first; k < work.end; ++k, at.advance()) {
      ring.empty[at.stage].wait(at.phase - 1);
      if (elect_one()) {
        Barrier& full = ring.full[at.stage];
        full.arrive_and_expect(s.x_bytes);
        copy_box(ring.x[at.stage], &s.x, {32 * k, work.tile.first, work.tile.matrix, 0}, full);
      }
      __syncwarp();
    }
  }

  // Two warps share it.
  __device__ void gather_tokens(const Work& work) {
    const int own = threadIdx.x % 64 / 8, vec = threadIdx.x % 8;
    constexpr int kEach = (T::kTokens / 8 + 7) / 8;
    start_next_kernel();
    int starts[kEach];  // in vecs of x; the eight lanes that share tokens each look up some of them
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int token = work.tile.first + own + 8 * (8 * i + vec);
      starts[i] = -1;
      if (token < work.tile.end)
        starts[i] = g.row(work.tile.matrix, token) / g.per_input * (g.row_stride / 16);
    }
    if (!T::kUsesMma || !has_inputs(g, work.tile.matrix)) wait_for_prior_kernels();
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
      (T::kUsesMma ? ring.full : ring.gathered)[at.stage].arrive_after_copies();
    }
  }

  // wgmma may read gathered tokens only after a fence, which would hold up the consumers.
  __device__ void fence_tokens(const Work& work) {
    wait_for_prior_kernels();
#pragma unroll 1
    for (int k = work.first; k < work.end; ++k, at.advance()) {
      ring.gathered[at.stage].wait(at.phase);
      fence_async_proxy();
      ring.full[at.stage].arrive_as_warp();
    }
  }
};

// The four warps share the code that finds their work, so it is fetched once, and before the
// weights crowd the memory.
template <class T>
__device__ void produce(const Gemm& g, const Schedule& s, typename T::Ring& ring, int warp) {
  if (s.has_map ? warp > 1 : warp == 1 && T::kUsesMma) return;
  Producer<T> producer{g, s, ring};
  for_each_work<T>(g, s, [&](const Work& work) {
    if (warp == 0) return producer.load_weights(work);
    if (s.has_map) return producer.load_tokens(work);
    warp == 1 ? producer.fence_tokens(work) : producer.gather_tokens(work);
  });
  wait_all_copies();
}

}  // namespace tandem::hopper
