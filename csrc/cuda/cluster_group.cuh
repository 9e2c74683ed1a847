// Hopper's thread group for the ops that pass over a row of logits: a cluster of thread blocks.
//
// One block alone reads too slowly for a small batch. In a large one, few rows are under way at a
// time, so only a row's first pass goes to memory. The cluster has the same size for every batch,
// and so a sum has the same order. common_ops.cu documents the methods.
#pragma once

#include "../sampling.h"
#include "hopper.cuh"

namespace tandem {

// Every lane gets the result. `op` must be commutative.
template <class T, class Op>
__device__ T warp_reduce(T value, Op op) {
#pragma unroll
  for (int step = 16; step; step /= 2) value = op(value, __shfl_xor_sync(kFullWarp, value, step));
  return value;
}

__device__ inline Candidate warp_reduce(Candidate own, ArgMax) {
  const auto ordered = [](int bits) { return bits < 0 ? bits ^ INT_MAX : bits; };  // and back
  const int key = ordered(__float_as_int(own.value + 0.f));
  const int largest = __reduce_max_sync(kFullWarp, key);
  return {__int_as_float(ordered(largest)),
          __reduce_min_sync(kFullWarp, key == largest ? own.token : INT_MAX)};
}

class ClusterGroup {
 public:
  static constexpr int kBlocks = 8, kBlockSize = 512, size = kBlocks * kBlockSize;
  const int rank = blockIdx.x % kBlocks * kBlockSize + threadIdx.x;

  __device__ ClusterGroup() {
    // synccheck loses track of these two if different lanes initialize them.
    if (threadIdx.x == 0) inbox(0).full.init(1), inbox(1).full.init(1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    meet_in_cluster();
  }

  __device__ void sync() const { __syncwarp(), arrive_in_cluster(), wait_in_cluster(); }
  __device__ void atomic_store(float* target, float value) const { atomicExch(target, value); }
  __device__ void atomic_add(float* target, float value) const { atomicAdd(target, value); }

  template <bool Unrolled = true, class Visit>
  __device__ void for_each(const float* values, int count, Visit visit) const {
    if (count % 4 || !is_aligned(values)) return for_each_unaligned(values, count, visit);
    for_each_four<Unrolled>(values, count, [&](int i, float4 x) {
      visit(i, x.x), visit(i + 1, x.y), visit(i + 2, x.z), visit(i + 3, x.w);
    });
  }

  template <class Map>
  __device__ void transform(const float* in, float* out, int count, Map map) const {
    if (count % 4 || !is_aligned(in) || !is_aligned(out)) {
      return for_each_unaligned(in, count, [&](int i, float x) { out[i] = map(i, x); });
    }
    for_each_four<true>(in, count, [&](int i, float4 x) {
      *reinterpret_cast<float4*>(out + i) = {map(i, x.x), map(i + 1, x.y), map(i + 2, x.z),
                                             map(i + 3, x.w)};
    });
  }

  __device__ double sum_exp(const float* values, int count, float threshold, float top,
                            float scale) const {
    const float slope = 1.44269504f * scale;
    float own = 0;
    for_each(values, count,
             [&](int, float x) { own += x >= threshold ? fast_exp2((x - top) * slope) : 0; });
    return sum(double{own});
  }

  // Each warp sends its result to every block. Two inboxes take turns: a warp can be one reduction
  // ahead of another, which is still reading, but never two.
  template <class T, class Op>
  __device__ T reduce(T value, Op op) const {
    const int lane = threadIdx.x % 32;
    Inbox& box = inbox(reductions_ % 2);
    __syncwarp();
    value = warp_reduce(value, op);
    if (threadIdx.x == 0) box.full.arrive_and_expect(sizeof box.values);
    if (lane < kBlocks) send(value, box, lane);
    box.full.wait(reductions_++ / 2);
    __syncwarp();
    value = box.read<T>(lane);
#pragma unroll
    for (int warp = 32; warp < kWarps; warp += 32) value = op(value, box.read<T>(warp + lane));
    return warp_reduce(value, op);
  }

  template <class T>
  __device__ T sum(T value) const {
    return reduce(value, [](T a, T b) { return a + b; });
  }

 private:
  static constexpr int kWarps = size / 32;

  struct Inbox {
    uint64_t values[kWarps];
    Barrier full;

    template <class T>
    __device__ T read(int warp) const {
      const uint64_t bits = values[warp];
      T value;
      memcpy(&value, &bits, sizeof value);
      return value;
    }
  };

  static __device__ Inbox& inbox(int turn) {
    __shared__ Inbox inboxes[2];
    return inboxes[turn];
  }

  template <class T>
  __device__ void send(T value, Inbox& box, int block) const {
    static_assert(sizeof(T) <= sizeof(uint64_t));
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    asm volatile(
        "{ .reg .u32 a, b; mapa.shared::cluster.u32 a, %0, %2; mapa.shared::cluster.u32 b, %1, %2; "
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [a], %3, [b]; }"
        :
        : "r"(shared_address(box.values + rank / 32)), "r"(box.full.address()), "r"(block),
          "l"(bits)
        : "memory");
  }

  static __device__ bool is_aligned(const float* values) {
    return reinterpret_cast<uintptr_t>(values) % sizeof(float4) == 0;
  }

  template <bool Unrolled, class Visit>
  __device__ void for_each_four(const float* values, int count, Visit visit) const {
    constexpr int kAtOnce = Unrolled ? 5 : 1, kStride = 4 * size;
    NO_UNROLL for (int first = 4 * rank; first < count; first += kAtOnce * kStride) {
      const auto* own = reinterpret_cast<const float4*>(values + first);
      float4 loaded[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * kStride < count) loaded[i] = own[i * size];
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * kStride < count) visit(first + i * kStride, loaded[i]);
      }
    }
  }

  // A thread has the same share as above, so a row's address has no effect on a sum.
  template <class Visit>
  __device__ void for_each_unaligned(const float* values, int count, Visit visit) const {
    NO_UNROLL for (int first = 4 * rank; first < count; first += 4 * size) {
      float loaded[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) loaded[i] = values[min_int(first + i, count - 1)];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first + i < count) visit(first + i, loaded[i]);
      }
    }
  }

  mutable int reductions_ = 0;
};

}  // namespace tandem
