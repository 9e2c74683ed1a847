// Wrappers for Hopper's mbarrier and wgmma instructions.
#pragma once

#include "tiles.cuh"

namespace tandem {

// An mbarrier. It completes a phase each time that the expected number of arrivals is in.
struct Barrier {
  uint64_t state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  __device__ void arrive_as_warp() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive();
  }
  // Arrives once this thread's copies so far have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }
  // Phases count from 0, and phase -1 is complete at the start.
  __device__ void wait(int phase) {
    for (int complete = 0; !complete;) {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
          : "=r"(complete)
          : "r"(address()), "r"(phase & 1)
          : "memory");
    }
  }
  __device__ uint32_t address() const { return shared_address(this); }
};

// The wgmma descriptor of an operand in a tile of `Rows` rows, which must start at a multiple of
// 1,024 bytes.
template <int Rows>
__device__ inline uint64_t smem_descriptor(const Bf16x8* tile) {
  constexpr uint64_t kSubtile = Rows * 8, kEightRows = 64, kSwizzle128 = 1;  // strides in vecs
  return shared_address(tile) / 16 | kSubtile << 16 | kEightRows << 32 | kSwizzle128 << 62;
}

#define TANDEM_4(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define TANDEM_16(i) TANDEM_4(i), TANDEM_4(i + 1), TANDEM_4(i + 2), TANDEM_4(i + 3)
#define TANDEM_FIRST_32                                                                        \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24," \
  "%25,%26,%27,%28,%29,%30,%31"
#define TANDEM_INPUTS \
  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{add}), "n"(int{BHasRowsOfN})

// Starts c[64 x N] = a[64 x 16] * b[16 x N], plus c if `add`. Each warp has 16 rows of a and c,
// laid out as for `mma`. The rows of b's tile run along K (the 16), unless `BHasRowsOfN`.
template <bool BHasRowsOfN, int Vecs>
__device__ inline void wgmma(float (&c)[Vecs][4], const uint32_t (&a)[4], uint64_t b, bool add) {
  static_assert(Vecs == 8 || Vecs == 10 || Vecs == 16);
  if constexpr (Vecs == 8) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %37, 0;"
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" TANDEM_FIRST_32
        "}, {%32,%33,%34,%35}, %36, p, 1, 1, %38; }"
        : TANDEM_16(0), TANDEM_16(4)
        : TANDEM_INPUTS);
  } else if constexpr (Vecs == 10) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %45, 0;"
        "wgmma.mma_async.sync.aligned.m64n80k16.f32.bf16.bf16 {" TANDEM_FIRST_32
        ",%32,%33,%34,%35,%36,%37,%38,%39}, {%40,%41,%42,%43}, %44, p, 1, 1, %46; }"
        : TANDEM_16(0), TANDEM_16(4), TANDEM_4(8), TANDEM_4(9)
        : TANDEM_INPUTS);
  } else {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %69, 0;"
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" TANDEM_FIRST_32
        ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,"
        "%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}, {%64,%65,%66,%67}, %68, p, 1, 1, %70; }"
        : TANDEM_16(0), TANDEM_16(4), TANDEM_16(8), TANDEM_16(12)
        : TANDEM_INPUTS);
  }
}

// The same for N = 64, with `a` in a tile too. The rows of both tiles run along K.
__device__ inline void wgmma(float (&c)[8][4], uint64_t a, uint64_t b, bool add) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %34, 0;"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" TANDEM_FIRST_32
      "}, %32, %33, p, 1, 1, 0, 0; }"
      : TANDEM_16(0), TANDEM_16(4)
      : "l"(a), "l"(b), "r"(int{add}));
}

// Keeps the compiler from moving its own use of these registers across this point.
template <int Vecs>
__device__ inline void fence_registers(float (&c)[Vecs][4]) {
#pragma unroll
  for (int i = 0; i < Vecs; ++i) asm volatile("" : TANDEM_4(i)::"memory");
}

template <int Vecs>
__device__ inline void wgmma_fence(float (&c)[Vecs][4]) {
  fence_registers(c);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until `c` is complete, and at most `Pending` later wgmma groups are not.
template <int Pending, int Vecs>
__device__ inline void wgmma_wait(float (&c)[Vecs][4]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
  fence_registers(c);
}

}  // namespace tandem
