// The routing of moe_fused.cu. Each block works out all of it for itself, a warp for each token, so
// that no block waits for another before it starts to read its weights.
#pragma once

#include "../moe.h"
#include "launch.cuh"

namespace tandem::fused_experts {

constexpr int kMaxTokens = 8, kMaxRows = 128;

// A thread group, as in common_ops.cu, of one warp. Its values are in shared memory already.
struct WarpGroup {
  static constexpr int size = 32, lanes = 32;
  int rank;

  __device__ void sync() const { __syncwarp(); }
  __device__ int fetch_increment(int* counter) const { return atomicAdd(counter, 1); }
  __device__ float* scratch_copy(float* values, int) const { return values; }
  __device__ float sum(float value) const { return warp_sum(value); }
  __device__ float of_lane(float x, int lane) const { return __shfl_sync(kFullWarp, x, lane); }

  template <class Op>
  __device__ float reduce(float value, Op op) const {
    for (int step = 16; step; step /= 2) value = op(value, __shfl_xor_sync(kFullWarp, value, step));
    return value;
  }

  __device__ int best_of_lanes(float key, int index) const {
    const int bits = __float_as_int(key + 0.f), ordered = bits < 0 ? bits ^ INT_MAX : bits;
    const bool is_largest = ordered == __reduce_max_sync(kFullWarp, ordered);
    return __reduce_min_sync(kFullWarp, is_largest ? index : INT_MAX);
  }
};

inline int routing_scratch_bytes(const MoeRoute& route) {
  return (3 + 2 * route.tokens) * route.experts * sizeof(float);
}

// In shared memory. A row is a token with one of its experts.
struct Choices {
  int token_rows[kMaxTokens];
  int experts[kMaxRows];  // -1 for a token that is skipped
  float weights[kMaxRows];
  int active[kMaxRows], active_count;  // each chosen expert once

  // For the whole block, before the wait for prior kernels. Gives the op on shared memory.
  __device__ MoeRoute prepare(MoeRoute op, float* scratch) {
    const auto keep = [&](const float* values, int index) -> const float* {
      float* copy = scratch + index * op.experts;
      NO_UNROLL
      for (int e = threadIdx.x; values && e < op.experts; e += blockDim.x) copy[e] = values[e];
      return values ? copy : nullptr;
    };
    op.logit_bias = keep(op.logit_bias, 0), op.bias = keep(op.bias, 1);
    op.expert_scales = keep(op.expert_scales, 2);
    op.logits = scratch + 3 * op.experts, op.stride = 2 * op.experts;
    op.token_rows = token_rows, op.topk_ids = experts, op.topk_weights = weights;
    op.expert_tokens = nullptr;
    return op;
  }

  // For the whole block, which must then meet.
  __device__ void choose(const MoeRoute& route, const MoeRoute& own) {
    const int row = threadIdx.x < route.tokens ? __ldcg(route.token_rows + threadIdx.x) : 0;
    NO_UNROLL
    for (int i = threadIdx.x; i < own.stride; i += blockDim.x) {
      float logits[kMaxTokens];
#pragma unroll
      for (int t = 0; t < kMaxTokens; ++t) {
        logits[t] = t < route.tokens ? __ldcg(route.logits + t * route.stride + i) : 0;
      }
#pragma unroll
      for (int t = 0; t < kMaxTokens; ++t) {
        if (t < route.tokens) own.logits[t * own.stride + i] = logits[t];
      }
    }
    if (threadIdx.x < route.tokens) token_rows[threadIdx.x] = row;
    __syncthreads();
    NO_UNROLL
    for (int token = threadIdx.x / 32; token < route.tokens; token += blockDim.x / 32) {
      own(WarpGroup{static_cast<int>(threadIdx.x % 32)}, token);
    }
  }

  // For one warp of one block: writes what later kernels read.
  __device__ void publish(const MoeRoute& route) const {
    NO_UNROLL
    for (int row = threadIdx.x % 32; row < route.tokens * route.top_k; row += 32) {
      if (experts[row] < 0) continue;
      route.topk_weights[row] = weights[row];
      if (route.expert_tokens) atomicAdd(route.expert_tokens + experts[row], 1);
    }
  }

  // For one warp: fills `active`, and returns how many there are.
  __device__ int list_active(const MoeRoute& route) {
    const int lane = threadIdx.x % 32, rows = route.tokens * route.top_k;
    int count = 0;
    NO_UNROLL
    for (int first = 0; first < rows; first += 32) {
      const int expert = first + lane < rows ? experts[first + lane] : -1;
      bool is_new = __ffs(__match_any_sync(kFullWarp, expert)) - 1 == lane && expert >= 0;
#pragma unroll 4
      for (int i = 0; i < count; ++i) is_new &= active[i] != expert;
      const unsigned lanes = __ballot_sync(kFullWarp, is_new);
      __syncwarp();  // the loop may read whole vectors
      if (is_new) active[count + __popc(lanes & (1u << lane) - 1)] = expert;
      count += __popc(lanes);
      __syncwarp();
    }
    if (lane == 0) active_count = count;
    return count;
  }

  // For one warp: writes the rows of an expert, and returns how many it has.
  __device__ int list_rows(const MoeRoute& route, int expert, int* rows) const {
    const int lane = threadIdx.x % 32;
    int count = 0;
    NO_UNROLL
    for (int row = lane; row - lane < route.tokens * route.top_k; row += 32) {
      const bool is_own = row < route.tokens * route.top_k && experts[row] == expert;
      const unsigned lanes = __ballot_sync(kFullWarp, is_own);
      if (is_own) rows[count + __popc(lanes & (1u << lane) - 1)] = row;
      count += __popc(lanes);
    }
    return count;
  }
};

}  // namespace tandem::fused_experts
