// What the gated delta rule's kernels share: a head's pages, and its matrix in registers.
#pragma once

#include "../gated_delta.h"
#include "tiles.cuh"

namespace tandem {

constexpr int kHeadSize = 128, kHeadVecs = kHeadSize / 8, kTaps = 4;
constexpr int kMaxStatePages = 192;  // of one value head

// Whether an entry's settled tokens run in chunks, and only the rest token by token.
HOST_DEVICE bool runs_in_chunks(const GatedDeltaParams& p, int entry, const RowSpan& span) {
  return p.scratch && entry >= p.decodes && span.settled > span.begin;
}

// Leaves the outputs of those tokens, and the matrices of their states and snapshots.
void gated_delta_chunks(const GatedDeltaParams& p);

// The pages of one copy of a value head's state, in shared memory, since finding one is slow.
struct StatePages {
  char* pages[kMaxStatePages];
  int first_byte, shift;

  // By one warp.
  __device__ void find(const GatedDeltaParams& p, int row, int copy, int head) {
    const int start = p.state_start(head), first = start >> p.cache.page_shift;
    const int last = (start + p.layout.bytes - 1) >> p.cache.page_shift;
#pragma unroll 1
    for (int i = threadIdx.x % 32; i <= last - first; i += 32) {
      pages[i] = p.state_page(row, copy, head, first + i);
    }
    if (threadIdx.x % 32 == 0) first_byte = p.cache.in_page(start), shift = p.cache.page_shift;
  }

  template <class T>
  __device__ T* at(int offset) const {
    const int byte = first_byte + offset;
    return reinterpret_cast<T*>(pages[byte >> shift] + (byte & ((1 << shift) - 1)));
  }
};

// An entry of the log. Its key is in the order of `key_place`.
struct alignas(16) Update {
  float key[kHeadSize], delta[kHeadSize], decay, beta, spare[2];
};

// Where a key's element goes, so that a lane finds those of two 8-column tiles in 16 bytes.
__device__ inline int key_place(int element) {
  return element / 16 * 16 + element % 8 / 2 * 4 + element % 16 / 8 * 2 + element % 2;
}

// A warp's 16 rows of a head's matrix, laid out as the sums of `mma`: a lane has parts of the rows
// lane / 4 and 8 more. In the pool they lie as in registers, so that accesses are contiguous.
struct MatrixRows {
  float at[kHeadVecs][4] = {};

  __device__ static int offset(int warp, int tile) {
    return ((warp * kHeadVecs + tile) * 32 + threadIdx.x % 32) * sizeof(float4);
  }

  __device__ void load(const StatePages& state, int warp) {
#pragma unroll
    for (int i = 0; i < kHeadVecs; ++i) {
      const float4 x = __ldcg(state.at<float4>(offset(warp, i)));
      at[i][0] = x.x, at[i][1] = x.y, at[i][2] = x.z, at[i][3] = x.w;
    }
  }

  __device__ void store(const StatePages& state, int warp) const {
#pragma unroll
    for (int i = 0; i < kHeadVecs; ++i) {
      __stcg(state.at<float4>(offset(warp, i)), {at[i][0], at[i][1], at[i][2], at[i][3]});
    }
  }

  // New and replayed updates both come here, so they round alike. key(i) gives the lane's four
  // elements for the tiles 2 i and 2 i + 1.
  template <class Key>
  __device__ void apply(Key key, float2 delta, float decay) {
#pragma unroll
    for (int i = 0; i < kHeadVecs / 2; ++i) {
      const float4 x = key(i);
      const float k[4] = {x.x, x.y, x.z, x.w};
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        float& value = at[2 * i + j / 4][j % 4];
        value = fmaf(k[j / 4 * 2 + j % 2], j % 4 < 2 ? delta.x : delta.y, __fmul_rn(value, decay));
      }
    }
  }

  // The products of the lane's two rows with a vector that is given likewise.
  template <class Vector>
  __device__ float2 times(Vector vector) const {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < kHeadVecs / 2; ++i) {
      const float4 x = vector(i);
      const float k[4] = {x.x, x.y, x.z, x.w};
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        sums[j % 4] = fmaf(at[2 * i + j / 4][j % 4], k[j / 4 * 2 + j % 2], sums[j % 4]);
      }
    }
    return {warp_sum<4>(sums[0] + sums[1]), warp_sum<4>(sums[2] + sums[3])};
  }
};

// A vec of the convolution's input, which is in the state's history before the span. `part` is 0
// for q, 1 for k and 2 for v.
__device__ inline int history_offset(const GatedDeltaParams& p, int position, int part, int vec) {
  return p.layout.input_at(position) + (part * kHeadVecs + vec) * sizeof(Bf16x8);
}

__device__ inline const Bf16x8* projected_vecs(const GatedDeltaParams& p, int64_t token, int head,
                                               int part) {
  return as_vecs(p.projected + token * p.stride + p.column(head, part));
}

}  // namespace tandem
