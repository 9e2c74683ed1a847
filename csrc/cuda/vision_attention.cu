// Attention within frames. A tile is 128 of a frame's queries for one head, and a warp has 16 of
// them. A row sums over its frame's keys in order, so its bits do not depend on other frames.
#include "../vision.h"
#include "attention_warp.cuh"
#if TANDEM_ARCH == 90
#include "attention_pipeline.cuh"
#endif

namespace tandem {
namespace {

constexpr int kRows = 128;

// Starts to copy keys (part 1) or values (2) from the frame's `first` on, with zeros past its end.
template <int Dim, int Keys, int Threads>
__device__ void copy_tile(const FrameAttention& job, const FrameTile& tile, int part, int first,
                          Octet* target) {
  constexpr int kParts = Dim / 8;
  const Bf16* source = job.vector(tile.first_key + first, part, tile.head);
  const int stride = job.stride(), left = tile.keys - first;
#pragma unroll
  for (int start = 0; start < Keys * kParts; start += Threads) {
    const int key = (start + threadIdx.x) / kParts, octet = (start + threadIdx.x) % kParts;
    if (start + Threads > Keys * kParts && key >= Keys) break;
    copy_async(target + tile_index<Keys>(key, octet),
               source + min(key, left - 1) * stride + 8 * octet, key < left);
  }
}

// For the warp whose rows start at `first`. Rows past the end repeat the last.
template <int Dim>
__device__ void begin(WarpAttention<Dim>& warp, const FrameAttention& job, const FrameTile& tile,
                      int first) {
  warp.first_key = 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = min(first + half * 8 + int(threadIdx.x) % 32 / 4, tile.queries - 1);
    warp.position[half] = tile.keys - 1;
    warp.set_query(half, job.vector(tile.first_query + row, 0, tile.head));
  }
}

template <int Dim>
__device__ void finish(const WarpAttention<Dim>& warp, const FrameAttention& job,
                       const FrameTile& tile, int first) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first + half * 8 + threadIdx.x % 32 / 4;
    warp.finish(half, job.result(tile.first_query + row, tile.head), row < tile.queries);
  }
}

#if TANDEM_ARCH == 90
using namespace staged;

// Each multiprocessor has one block, and the blocks take the tiles in turn.
template <class Visit>
__device__ void each_own_tile(const FrameAttention& job, Visit visit) {
  for (int number = blockIdx.x, stage = 0; number < job.tiles(kRows); number += gridDim.x) {
    const FrameTile tile = job.tile(number, kRows);
    if (tile.queries <= 0) continue;
    const int count = ceil_div(tile.keys, kKeys);
    visit(tile, stage, count);
    stage += 2 * count;
  }
}

template <int Dim>
__global__ void __launch_bounds__(kThreads, 1)
    frames_kernel(const __grid_constant__ FrameAttention job) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Stages<Dim>*>(memory);
  if (threadIdx.x == 0) shared.prepare();
  __syncthreads();
  follow_earlier_kernels();
  if (threadIdx.x < kGroupThreads) {
    become_loader();
    each_own_tile(job, [&](const FrameTile& tile, int stage, int count) {
#pragma unroll 1
      for (int i = 0; i < 2 * count; ++i, ++stage) {
        Octet* target = shared.await_room(stage);
        copy_tile<Dim, kKeys, kGroupThreads>(job, tile, 1 + i % 2, i / 2 * kKeys, target);
        shared.filled[stage % kStages].arrive_after_copies();
      }
    });
    await_all_copies();
  } else {
    become_computer();
    const int first = first_row();
    each_own_tile(job, [&](const FrameTile& tile, int stage, int count) {
      if (first / 64 * 64 >= tile.queries) return shared.skip(stage, count);
      WarpAttention<Dim> warp;
      begin(warp, job, tile, first);
      attend(warp, shared, stage, count);
      finish(warp, job, tile, first);
    });
  }
}

template <int Dim>
void run(const FrameAttention& job) {
  const int blocks = least(job.tiles(kRows), multiprocessors());
  launch_with_memory<frames_kernel<Dim>, sizeof(Stages<Dim>)>(blocks, kThreads, job);
}
#else
constexpr int kKeys = 64, kThreads = 2 * kRows;

template <int Dim>
using Stage = Octet[2][tile_size(kKeys, Dim)];  // keys and values

// A block has one tile, and fetches the next keys while it works on these.
template <int Dim>
__global__ void __launch_bounds__(kThreads)
    frames_kernel(const __grid_constant__ FrameAttention job) {
  extern __shared__ Octet memory[];
  auto* stages = reinterpret_cast<Stage<Dim>*>(memory);
  follow_earlier_kernels();
  const FrameTile tile = job.tile(blockIdx.x, kRows);
  if (tile.queries <= 0) return;
  const auto fetch = [&](int first) {
    for (int part = 0; part < 2 && first < tile.keys; ++part) {
      copy_tile<Dim, kKeys, kThreads>(job, tile, 1 + part, first, stages[first / kKeys % 2][part]);
    }
  };
  fetch(0);
  WarpAttention<Dim> warp;
  begin(warp, job, tile, threadIdx.x / 32 * 16);
  for (int first = 0; first < tile.keys; first += kKeys) {
    await_all_copies();
    __syncthreads();  // these keys have landed for all, and all are done with those before
    fetch(first + kKeys);
    const auto& [keys, values] = stages[first / kKeys % 2];
    float scores[kKeys / 8][4] = {};
    warp.template score<kKeys>(scores, keys);
    warp.template add_values<kKeys>(scores, values, first);
  }
  finish(warp, job, tile, threadIdx.x / 32 * 16);
}

template <int Dim>
void run(const FrameAttention& job) {
  launch_with_memory<frames_kernel<Dim>, 2 * sizeof(Stage<Dim>)>(job.tiles(kRows), kThreads, job);
}
#endif

}  // namespace

void attend_frames(const FrameAttention& job) {
  if (job.head_dim == 64) return run<64>(job);
  if (job.head_dim == 80) return run<80>(job);
  throw std::invalid_argument("the head size must be 64 or 80");
}

}  // namespace tandem
