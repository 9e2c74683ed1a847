// The warps of quant_gemm_hopper.cuh that fill its ring with weights and tokens.
#pragma once

#include "quant_gemm_hopper_schedule.cuh"

namespace tandem::hopper {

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
      ring.empty[at.stage].wait(at.phase - 1);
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

// Two warps.
template <class T>
__device__ void gather_tokens(const Gemm& g, const Schedule& s, typename T::Ring& ring) {
  const int own = threadIdx.x % 64 / 8, vec = threadIdx.x % 8;
  constexpr int kEach = (T::kTokens / 8 + 7) / 8;
  Position<T::kStages> at;
  for_each_work<T>(g, s, [&](const Work& work) {
    start_next_kernel();
    int starts[kEach];  // in vecs of x; the eight lanes that share tokens each look up some of them
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int token = work.tile.first + own + 8 * (8 * i + vec);
      starts[i] = -1;
      if (token < work.tile.end)
        starts[i] = g.row(work.tile.matrix, token) / g.rows_per_input * (g.row_bytes / 16);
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

}  // namespace tandem::hopper
