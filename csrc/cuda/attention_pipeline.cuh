// The warp-specialized attention pipeline on Hopper. A block's first warpgroup is the producer: it
// streams 128 keys, then their values, and so on, through six stages of shared memory. Two consumer
// warpgroups take 64 rows each. While the tensor cores accumulate one stage's values, a consumer
// runs the softmax of the next keys.
//
// Heads wider than 128 have as many times fewer keys in a stage. Their sums take the registers that
// queries would, so those stay in shared memory, and leave room for five stages.
#pragma once

#include "attention_warp.cuh"
#include "hopper.cuh"

namespace tandem::pipeline {

constexpr int kKeys = 128, kStages = 6, kGroupThreads = 128, kThreads = 3 * kGroupThreads;

// Stages are numbered from the start of the kernel, and so are the barriers' phases.
template <int Dim>
struct Stages {
  static constexpr bool kWide = Dim > 128;
  static constexpr int kStageKeys = kWide ? kKeys * 128 / Dim : kKeys, kCount = kWide ? 5 : kStages;
  Bf16x8 stages[kCount][tile_size(kStageKeys, Dim)];
  Barrier full[kCount], empty[kCount];

  __device__ void prepare() {
    for (int s = 0; s < kCount; ++s) full[s].init(kGroupThreads), empty[s].init(8);
  }
  __device__ Bf16x8* wait_empty(int stage) {
    empty[stage % kCount].wait(stage / kCount - 1);
    return stages[stage % kCount];
  }
  __device__ uint64_t wait_full(int stage) {
    full[stage % kCount].wait(stage / kCount);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    return smem_descriptor<kStageKeys>(stages[stage % kCount]);
  }
  __device__ void release(int stage) { empty[stage % kCount].arrive_as_warp(); }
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

// What a consumer of wide heads needs besides its warp's registers.
struct WideRows {
  uint64_t queries;   // the descriptor of its 64 rows
  int subtile;        // from one subtile of the queries to the next, in vecs
  int column;         // the first of the values that it sums
  Barrier* finished;  // each thread arrives once the queries have been read for the last time
};

// One consumer warp attends to `count` pairs of key and value stages, from `stage` on. The first
// key is at position `first`.
template <int Dim, int Columns>
__device__ void attend(WarpAttention<Columns>& warp, Stages<Dim>& shared, int stage, int count,
                       ScoreScale scale = WarpAttention<Dim>::kDefaultScale, int first = 0,
                       WideRows wide = {}) {
  constexpr bool kWide = Stages<Dim>::kWide;
  constexpr int kKeys = Stages<Dim>::kStageKeys, kParts = kWide ? Columns / 128 : 1;
  float scores[kKeys / 8][4], correction[2];
  uint32_t weights[kKeys / 16][4];
  const auto start_scores = [&](int i) {
    const uint64_t keys = shared.wait_full(stage + 2 * i);
    wgmma_fence(scores);
#pragma unroll
    for (int d = 0; d < Dim / 16; ++d) {
      const uint64_t part = keys + tile_index<kKeys>(0, 2 * d);
      if constexpr (kWide) {
        wgmma<false>(scores, wide.queries + (d / 4 * wide.subtile + d % 4 * 2), part, d > 0);
      } else {
        wgmma<false>(scores, warp.query[d], part, d > 0);
      }
    }
    wgmma_commit();
  };
  const auto run_softmax = [&](int i) {
    shared.release(stage + 2 * i);
    if constexpr (kWide) wide.finished->arrive_if(i == count - 1);
    warp.online_softmax(scores, first + i * kKeys, correction, scale);
  };
  const auto start_values = [&](int i) {
    const uint64_t values = shared.wait_full(stage + 2 * i + 1) + wide.column / 8 * kKeys;
    auto& parts = reinterpret_cast<float (&)[kParts][Columns / 8 / kParts][4]>(warp.out);
    wgmma_fence(warp.out);
#pragma unroll
    for (int j = 0; j < kKeys / 16 * kParts; ++j) {
      const int k = j / kParts, part = j % kParts;
      wgmma<true>(parts[part], weights[k], values + tile_index<kKeys>(16 * k, 16 * part), true);
    }
    wgmma_commit();
  };

  start_scores(0);
  wgmma_wait<0>(scores);
  run_softmax(0);
  weights_to_bf16(scores, weights);
  for (int i = 1; i < count; ++i) {
    start_scores(i);
    start_values(i - 1);
    wgmma_wait<1>(scores);
    run_softmax(i);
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
