// Tiles of bfloat16 in shared memory: how they are laid out, filled and multiplied.
#pragma once

#include "launch.cuh"

namespace tandem {

// Where a vec lies in a tile of `Rows` rows. The tile is cut into subtiles of eight vecs a row, and
// the XOR spreads each column over all memory banks. This is wgmma's 128-byte swizzle.
template <int Rows>
__device__ inline int tile_index(int row, int vec) {
  return (vec / 8 * Rows + row) * 8 + (vec % 8 ^ row % 8);
}

// A tile's size in vecs. The last subtile is whole, even where the rows end sooner.
constexpr int tile_size(int rows, int width) { return rows * 8 * ((width + 63) / 64); }

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts the copy of a vec, or writes zeros if it is not `wanted`.
__device__ inline void copy_async(void* target, const void* source, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(target)), "l"(source), "r"(wanted ? 16 : 0)
               : "memory");
}

__device__ inline void copy_async(float* target, const float* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(target)), "l"(source)
               : "memory");
}

__device__ inline void commit_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `Pending` of this thread's copy groups are in flight.
template <int Pending>
__device__ inline void wait_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

__device__ inline void wait_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Loads four 8x8 matrices; each lane names one row of one of them.
template <bool Transpose>
__device__ inline void ldmatrix(uint32_t (&m)[4], const Bf16x8* row) {
  if constexpr (Transpose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row)));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row)));
  }
}

// Item j of lane l trades places with item l of lane j, in each group of four lanes.
__device__ inline void transpose_among_four(uint32_t (&items)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int step = 1 + i / 2, low = i % 2 * (3 - step);
    const bool is_upper = threadIdx.x & step;
    const uint32_t got =
        __shfl_xor_sync(kFullWarp, is_upper ? items[low] : items[low + step], step);
    items[low] = is_upper ? got : items[low];
    items[low + step] = is_upper ? items[low + step] : got;
  }
}

// c[16x8] += a[16x16] * b[16x8]
__device__ inline void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The same for a[16x32] and b[32x8] in E4M3, from Ada on.
__device__ inline void mma_fp8(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

}  // namespace tandem
