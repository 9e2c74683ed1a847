// How attention runs on Hopper. A block's first four warps only load: they stream 128 keys, then
// their values, and so on, through six stages of shared memory. Two more groups of four warps take
// 64 rows each. While the tensor cores add up one stage's values, a group runs the softmax of the
// next keys.
#pragma once

#include "attention_warp.cuh"
#include "hopper.cuh"

namespace tandem::staged {

constexpr int kKeys = 128, kStages = 6, kGroupThreads = 128, kThreads = 3 * kGroupThreads;

// Stages are numbered from the start of the kernel, and so are the barriers' rounds.
template <int Dim>
struct Stages {
  Octet stages[kStages][tile_size(kKeys, Dim)];
  Barrier filled[kStages], drained[kStages];

  __device__ void prepare() {
    for (int s = 0; s < kStages; ++s) filled[s].expect(kGroupThreads), drained[s].expect(8);
  }
  __device__ Octet* await_room(int stage) {
    drained[stage % kStages].await(stage / kStages - 1);
    return stages[stage % kStages];
  }
  __device__ uint64_t await_stage(int stage) {
    filled[stage % kStages].await(stage / kStages);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    return describe<kKeys>(stages[stage % kStages]);
  }
  __device__ void release(int stage) { drained[stage % kStages].arrive_as_warp(); }
  // For a group that has no rows.
  __device__ void skip(int stage, int count) {
    for (int i = 0; i < 2 * count; ++i) await_stage(stage + i), release(stage + i);
  }
};

// The loading warps give up registers for the others.
__device__ inline void become_loader() { asm volatile("setmaxnreg.dec.sync.aligned.u32 56;"); }
__device__ inline void become_computer() { asm volatile("setmaxnreg.inc.sync.aligned.u32 224;"); }

// A computing warp's. The shuffle tells the compiler that its lanes agree.
__device__ inline int first_row() {
  return __shfl_sync(kFullWarp, (threadIdx.x - kGroupThreads) / 32 * 16, 0);
}

// Runs `count` pairs of stages, from `stage` on, past a warp of a group.
template <int Dim>
__device__ void attend(WarpAttention<Dim>& warp, Stages<Dim>& shared, int stage, int count) {
  float scores[kKeys / 8][4], decay[2];
  uint32_t weights[kKeys / 16][4];
  const auto start_scores = [&](int i) {
    const uint64_t keys = shared.await_stage(stage + 2 * i);
    open_products(scores);
#pragma unroll
    for (int d = 0; d < Dim / 16; ++d) {
      start_product<false>(scores, warp.query[d], keys + tile_index<kKeys>(0, 2 * d), d > 0);
    }
    close_products();
  };
  const auto start_values = [&](int i) {
    const uint64_t values = shared.await_stage(stage + 2 * i + 1);
    open_products(warp.out);
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) {
      start_product<true>(warp.out, weights[k], values + tile_index<kKeys>(16 * k, 0), true);
    }
    close_products();
  };

  start_scores(0);
  await_products<0>(scores);
  shared.release(stage);
  warp.weigh(scores, 0, decay);
  narrow_weights(scores, weights);
  for (int i = 1; i < count; ++i) {
    start_scores(i);
    start_values(i - 1);
    await_products<1>(scores);
    shared.release(stage + 2 * i);
    warp.weigh(scores, i * kKeys, decay);
    await_products<0>(warp.out);
    shared.release(stage + 2 * i - 1);
    warp.rescale(decay);
    narrow_weights(scores, weights);
  }
  start_values(count - 1);
  await_products<0>(warp.out);
  shared.release(stage + 2 * count - 1);
}

}  // namespace tandem::staged
