// Compiles the ops of common_ops.h for a GPU, where a thread group is one thread block or, on
// Hopper and over logits, a cluster of them. Every thread must reach each call to sync, reduce, sum
// and exclusive_scan.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "launch.cuh"
// After launch.cuh, which defines `to_act`.
#include "../batch_ops.h"
#include "../expert_parallel.h"
#include "../lora.h"
#include "../mla.h"
#include "../moe.h"
#if TANDEM_ARCH >= 90
#include "cluster_group.cuh"
#endif

namespace tandem {

const char* instruction_set() {
  static const std::string name = "sm_" + std::to_string(TANDEM_ARCH);
  return name.c_str();
}

template <int Size>
struct ThreadGroup {
  static constexpr int size = Size, lanes = 32;  // the first `lanes` threads are a warp
  int rank;

  __device__ void sync() const { __syncthreads(); }
  __device__ void atomic_store(float* target, float value) const { atomicExch(target, value); }
  __device__ void atomic_add(float* target, float value) const { atomicAdd(target, value); }
  __device__ int fetch_increment(int* counter) const { return atomicAdd(counter, 1); }

  // Scratch that starts out as these values: a copy in faster memory, if they are few enough.
  __device__ float* scratch_copy(float* values, int count) const {
    __shared__ float copy[1024];
    if (count > 1024) return values;
    for (int i = rank; i < count; i += size) copy[i] = values[i];
    sync();
    return copy;
  }

  // Calls visit(i, values[i]) for this thread's share, in order, with several loads in flight.
  // `Unrolled` is false if `visit` is long. That matters to a cluster, whose threads have small
  // shares: it would take longer to fetch the code than to run it.
  template <bool Unrolled = true, class Visit>
  __device__ void for_each(const float* values, int count, Visit visit) const {
    constexpr int kAtOnce = 8;
    int first = rank;
    for (; first + (kAtOnce - 1) * size < count; first += kAtOnce * size) {
      float loaded[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) loaded[i] = values[first + i * size];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) visit(first + i * size, loaded[i]);
    }
    for (; first < count; first += size) visit(first, values[first]);
  }

  // out[i] = map(i, in[i]), for the same share.
  template <class Map>
  __device__ void transform(const float* in, float* out, int count, Map map) const {
    for_each(in, count, [&](int i, float x) { out[i] = map(i, x); });
  }

  // The sum of e^((x - top) * scale) over the values at or above `threshold`.
  __device__ double sum_exp(const float* values, int count, float threshold, float top,
                            float scale) const {
    float own = 0;
    for_each(values, count,
             [&](int, float x) { own += x >= threshold ? __expf((x - top) * scale) : 0; });
    return sum(double{own});
  }

  // Every thread gets the result.
  template <class T, class Op>
  __device__ T reduce(T value, Op op) const {
    using Reduce = cub::BlockReduce<T, size>;
    __shared__ typename Reduce::TempStorage storage;
    __shared__ T result;
    value = Reduce(storage).Reduce(value, op);
    if (rank == 0) result = value;
    sync();
    value = result;
    sync();
    return value;
  }

  template <class T>
  __device__ T sum(T value) const {
    return reduce(value, [](T a, T b) { return a + b; });
  }

  // For the first `lanes` threads alone: the value that one of them has.
  __device__ float of_lane(float value, int lane) const {
    return __shfl_sync(kFullWarp, value, lane);
  }

  // For the first `lanes` threads alone: the lowest index among those with the largest key.
  __device__ int best_of_lanes(float key, int index) const {
    const int bits = __float_as_int(key + 0.f), ordered = bits < 0 ? bits ^ INT_MAX : bits;
    const bool is_largest = ordered == __reduce_max_sync(kFullWarp, ordered);
    return __reduce_min_sync(kFullWarp, is_largest ? index : INT_MAX);
  }

  // Returns `total` plus the values of the lower ranks, and adds all the values to `total`.
  __device__ int exclusive_scan(int value, int& total) const {
    using Scan = cub::BlockScan<int, size, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ typename Scan::TempStorage storage;
    int before, all;
    Scan(storage).ExclusiveSum(value, before, all);
    sync();
    before += total;
    total += all;
    return before;
  }
};

template <class ThreadGroup, class Op>
__device__ void run_group(const ThreadGroup& threads, const Op& op) {
  wait_for_prior_kernels();
  op(threads, blockIdx.x);
}

// No later kernel starts until the step is packed, so attention finds its keys without waiting.
template <class ThreadGroup>
__device__ void run_group(const ThreadGroup& threads, const Pack& op) {
  wait_without_starting_next();
  op(threads, blockIdx.x);
  __threadfence();
}

// Likewise, so that LoRA's kernels find their adapters.
template <class ThreadGroup>
__device__ void run_group(const ThreadGroup& threads, const GroupByAdapter& op) {
  wait_without_starting_next();
  op(threads, blockIdx.x);
  __threadfence();
}

template <class ThreadGroup>
__device__ void run_group(const ThreadGroup& threads, const MoeRoute& op) {
  // The weights of a whole layer have gone through the cache since these were used.
  if (blockIdx.x < op.tokens) prefetch_to_l2(op.token_rows + blockIdx.x);
  if (const int e = 8 * threads.rank; e < op.experts) {
    if (!op.topk_ids) prefetch_to_l2(op.expert_rows.counts + e);
    if (op.expert_tokens) prefetch_to_l2(op.expert_tokens + e);
    if (op.bias) prefetch_to_l2(op.bias + e);
    if (op.logit_bias) prefetch_to_l2(op.logit_bias + e);
    if (op.expert_scales) prefetch_to_l2(op.expert_scales + e);
  }
  // The experts' blocks can do nothing before the routing, and would keep the shared ones' waiting.
  wait_before_next_kernel();
  op(threads, blockIdx.x);
}

template <class ThreadGroup>
__device__ void run_group(const ThreadGroup& threads, const MoeListRows& op) {
  wait_before_next_kernel();  // as for MoeRoute
  op(threads, blockIdx.x);
}

template <class ThreadGroup>
__device__ void run_group(const ThreadGroup& threads, const CacheLatents& op) {
  const CacheLatentsParams& p = op.params;
  const int row = __ldcg(op.s.step.token_rows + blockIdx.x), first = 16 * threads.rank;
  const int position = __ldcg(op.s.step.positions + blockIdx.x);
  if (first < p.query_rank) prefetch_to_l2(p.rope.q_norm + first);
  if (first < p.cache.head_dim) prefetch_to_l2(p.rope.k_norm + first);
  if (first < p.cache.rope_dim) prefetch_to_l2(p.rope.frequencies + first / 2);
  if (row >= 0 && !first) prefetch_to_l2(op.s.batch.blocks_of(row) + position / p.cache.block_size);
  wait_for_prior_kernels();
  op(threads, blockIdx.x);
}

// The step's weights have pushed a row's state out of the cache, and each read of it depends on the
// one before.
__device__ inline void prefetch_row(const Batch& batch, const Entry* entry) {
  const int row = __ldcg(&entry->row);
  if (row < 0) return;
  const Settings& settings = batch.settings[row];
  prefetch_to_l2(&settings.seed), prefetch_to_l2(&settings.penalized);
  prefetch_to_l2(settings.end_tokens), prefetch_to_l2(&settings.stop_sequences);
  prefetch_to_l2(batch.length + row), prefetch_to_l2(batch.status + row);
  prefetch_to_l2(batch.num_blocks + row);
}

template <class ThreadGroup>
__device__ void run_group(const ThreadGroup& threads, const Advance& op) {
  if (threads.rank < op.entries) prefetch_row(op.batch, op.step.entries + threads.rank);
  prefetch_to_l2(op.batch.free_head), prefetch_to_l2(op.batch.free_tail);
  prefetch_to_l2(op.batch.table_parts), prefetch_to_l2(op.step.reports);
  wait_for_prior_kernels();
  op(threads, blockIdx.x);
}

template <int Size, class Op>
__global__ void __launch_bounds__(Size, 1024 / Size) thread_group_kernel(const Op op) {
  run_group(ThreadGroup<Size>{static_cast<int>(threadIdx.x)}, op);
}

template <int Size = 1024, class Op>
void launch_groups(int count, const Op& op) {
  launch(thread_group_kernel<Size, Op>, count, Size, op);
}

#if TANDEM_ARCH >= 90
template <class Op>
__global__ void __launch_bounds__(ClusterGroup::kBlockSize, 1024 / ClusterGroup::kBlockSize)
    cluster_kernel(const Op op) {
  const int index = blockIdx.x / ClusterGroup::kBlocks;
  if constexpr (std::is_same_v<Op, Sample>) {
    if (threadIdx.x == 0) prefetch_row(op.batch, op.step.entries + index / op.step.width);
  }
  const ClusterGroup threads;
  wait_for_prior_kernels();
  op(threads, index);
}
#endif

template <class Op>
void launch_over_logits(int count, const Op& op) {
#if TANDEM_ARCH >= 90
  const Grid grid(count * ClusterGroup::kBlocks, ClusterGroup::kBlocks);
  launch(cluster_kernel<Op>, grid, ClusterGroup::kBlockSize, op);
#else
  launch_groups(count, op);
#endif
}

}  // namespace tandem

#include "../common_ops.h"
