// The warp-specialized attention pipeline on Hopper. A block's first warpgroup is the producer: it
// streams 128 keys, then their values, and so on, through six stages of shared memory. Two consumer
// warpgroups take 64 rows each. While the tensor cores accumulate one stage's values, a consumer
// runs the softmax of the next keys.
#pragma once

#include "attention_warp.cuh"
#include "hopper.cuh"

namespace tandem::pipeline {

constexpr int kKeys = 128, kStages = 6, kGroupThreads = 128, kThreads = 3 * kGroupThreads;

// Stages are numbered from the start of the kernel, and so are the barriers' phases.
template <int Dim>
struct Stages {
  Bf16x8 stages[kStages][tile_size(kKeys, Dim)];
  Barrier full[kStages], empty[kStages];

  __device__ void prepare() {
    for (int s = 0; s < kStages; ++s) full[s].init(kGroupThreads), empty[s].init(8);
  }
  __device__ Bf16x8* wait_empty(int stage) {
    empty[stage % kStages].wait(stage / kStages - 1);
    return stages[stage % kStages];
  }
  __device__ uint64_t wait_full(int stage) {
    full[stage % kStages].wait(stage / kStages);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    return smem_descriptor<kKeys>(stages[stage % kStages]);
  }
  __device__ void release(int stage) { empty[stage % kStages].arrive_as_warp(); }
  // Releases stages unread, for a consumer that has no rows.
  __device__ void skip(int stage, int count) {
    for (int i = 0; i < 2 * count; ++i) wait_full(stage + i), release(stage + i);
  }
};

// The producer gives up registers to the consumers.
__device__ inline void become_producer() { asm volatile("setmaxnreg.dec.sync.aligned.u32 56;"); }
__device__ inline void become_consumer() { asm volatile("setmaxnreg.inc.sync.aligned.u32 224;"); }

// A consumer warp's first row. The shuffle tells the compiler that it is warp-uniform.
__device__ inline int first_row() {
  return __shfl_sync(kFullWarp, (threadIdx.x - kGroupThreads) / 32 * 16, 0);
}

// One consumer warp attends to `count` pairs of key and value stages, from `stage` on.
template <int Dim>
__device__ void attend(WarpAttention<Dim>& warp, Stages<Dim>& shared, int stage, int count) {
  float scores[kKeys / 8][4], correction[2];
  uint32_t weights[kKeys / 16][4];
  const auto start_scores = [&](int i) {
    const uint64_t keys = shared.wait_full(stage + 2 * i);
    wgmma_fence(scores);
#pragma unroll
    for (int d = 0; d < Dim / 16; ++d) {
      wgmma<false>(scores, warp.query[d], keys + tile_index<kKeys>(0, 2 * d), d > 0);
    }
    wgmma_commit();
  };
  const auto start_values = [&](int i) {
    const uint64_t values = shared.wait_full(stage + 2 * i + 1);
    wgmma_fence(warp.out);
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) {
      wgmma<true>(warp.out, weights[k], values + tile_index<kKeys>(16 * k, 0), true);
    }
    wgmma_commit();
  };

  start_scores(0);
  wgmma_wait<0>(scores);
  shared.release(stage);
  warp.online_softmax(scores, 0, correction);
  weights_to_bf16(scores, weights);
  for (int i = 1; i < count; ++i) {
    start_scores(i);
    start_values(i - 1);
    wgmma_wait<1>(scores);
    shared.release(stage + 2 * i);
    warp.online_softmax(scores, i * kKeys, correction);
    wgmma_wait<0>(warp.out);
    shared.release(stage + 2 * i - 1);
    warp.rescale(correction);
    weights_to_bf16(scores, weights);
  }
  start_values(count - 1);
  wgmma_wait<0>(warp.out);
  shared.release(stage + 2 * count - 1);
}

}  // namespace tandem::pipeline
