// Wrappers for Hopper's mbarrier, bulk copy and wgmma instructions.
#pragma once

#include <type_traits>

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
  // Has no branch, which would make the compiler wait for each wgmma around it.
  __device__ void arrive_if(bool is_wanted) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0]; }"
                 :
                 : "r"(address()), "r"(int{is_wanted})
                 : "memory");
  }
  // The same, at this barrier's place in the cluster's block `rank`.
  __device__ void arrive_in_block_if(int rank, bool is_wanted) {
    asm volatile(
        "{ .reg .pred p; .reg .u32 a; setp.ne.b32 p, %2, 0; mapa.shared::cluster.u32 a, %0, %1; "
        "@p mbarrier.arrive.shared::cluster.b64 _, [a]; }"
        :
        : "r"(address()), "r"(rank), "r"(int{is_wanted})
        : "memory");
  }
  // Arrives once this thread's copies so far have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }
  // Arrives, and holds the phase open until bulk copies have brought `bytes` more.
  __device__ void arrive_and_expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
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

// A place in a ring of stages, and the phase of its barriers.
template <int Stages>
struct RingPosition {
  int stage = 0, phase = 0;

  __device__ void advance() {
    if (++stage == Stages) stage = 0, phase ^= 1;
  }
};

// True in one lane. Unlike a test of the lane, it lets the compiler start copies without a loop.
__device__ inline bool elect_one() {
  int is_elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(is_elected));
  return is_elected;
}

// Stores four 8x8 matrices, as `ldmatrix` would load them.
__device__ inline void stmatrix(Bf16x8* row, const uint32_t (&m)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};"
               :
               : "r"(shared_address(row)), "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
               : "memory");
}

__device__ inline void prefetch_map(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

// Lets wgmma and bulk copies see what ordinary instructions wrote to shared memory.
__device__ inline void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Starts a copy to shared memory, of a multiple of 16 bytes that `barrier` expects.
__device__ inline void copy_bulk(void* target, const void* source, int bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      :
      : "r"(shared_address(target)), "l"(source), "r"(bytes), "r"(barrier.address())
      : "memory");
}

// Runs a copy, with the L2 cache's policy `evict_first` if %7 is set. Otherwise it has none, since
// with even `evict_normal` a line that many blocks read is slower.
#define TANDEM_COPY_BOX(modifiers, operands)                                                   \
  "{ .reg .pred p; .reg .b64 policy; setp.ne.b32 p, %7, 0; "                                   \
  "createpolicy.fractional.L2::evict_first.b64 policy, 1.0; "                                  \
  "@p " TANDEM_TENSOR_COPY modifiers ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], " operands \
  ", policy; @!p " TANDEM_TENSOR_COPY modifiers " [%0], [%1, {%2, %3, %4, %5}], " operands "; }"
#define TANDEM_TENSOR_COPY \
  "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"

// The same for the box at `at` in the array of four dimensions that a CUtensorMap describes. What
// lies outside the array arrives as zeros. L2 evicts first what `is_read_once`, and so keeps
// activations and code.
__device__ inline void copy_box(void* target, const void* map, int4 at, Barrier& barrier,
                                bool is_read_once = false) {
  asm volatile(TANDEM_COPY_BOX("", "[%6]")
               :
               : "r"(shared_address(target)), "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w),
                 "r"(barrier.address()), "r"(int{is_read_once})
               : "memory");
}

// The same into each of a cluster's first `blocks`, where it counts on that block's `barrier`.
__device__ inline void multicast_box(void* target, const void* map, int4 at, Barrier& barrier,
                                     int blocks, bool is_read_once) {
  asm volatile(TANDEM_COPY_BOX(".multicast::cluster", "[%6], %8")
               :
               : "r"(shared_address(target)), "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w),
                 "r"(barrier.address()), "r"(int{is_read_once}),
                 "h"(static_cast<uint16_t>((1 << blocks) - 1))
               : "memory");
}

// Like __syncthreads, for a block's first `threads`.
__device__ inline void sync_first_threads(int threads) {
  asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory");
}

// A barrier for the threads of a cluster that have not ended. Whole warps must call both.
__device__ inline void arrive_in_cluster() {
  asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
}
__device__ inline void wait_in_cluster() {
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// Both at once. It orders no writes to memory, and so need not wait for any.
__device__ inline void meet_in_cluster() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  wait_in_cluster();
}

// The same, but it orders the writes to each block's own shared memory. Before CUDA 12.8, no fence
// does that without also waiting for global memory.
__device__ inline void share_smem_in_cluster() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  meet_in_cluster();
#else
  __syncwarp(), arrive_in_cluster(), wait_in_cluster();
#endif
}

// Reads the same place in the shared memory of the cluster's block `rank`.
__device__ inline float4 load_from_block(const float4* own, int rank) {
  float4 x;
  asm volatile(
      "{ .reg .u32 a; mapa.shared::cluster.u32 a, %4, %5; "
      "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [a]; }"
      : "=f"(x.x), "=f"(x.y), "=f"(x.z), "=f"(x.w)
      : "r"(shared_address(own)), "r"(rank));
  return x;
}

// In vecs, and without the block's rank in its cluster, which an address has in its upper bits.
__device__ inline uint32_t descriptor_start(const Bf16x8* tile) {
  return (shared_address(tile) & 0x3ffff) / 16;
}

// The wgmma descriptor of an operand in a tile of `Rows` rows, which must start at a multiple of
// 1,024 bytes. If such tiles follow each other, `EightRows` is the vecs from one to the next.
template <int Rows, uint64_t EightRows = 64>
__device__ inline uint64_t smem_descriptor(const Bf16x8* tile) {
  constexpr uint64_t kSubtile = Rows * 8, kSwizzle128 = 1;  // strides in vecs
  return descriptor_start(tile) | kSubtile << 16 | EightRows << 32 | kSwizzle128 << 62;
}

// The same for an operand made of pieces of eight rows, with one vec of each. Strides are in vecs.
__device__ inline uint64_t unswizzled_descriptor(const Bf16x8* first, uint64_t next_columns,
                                                 uint64_t next_rows) {
  return descriptor_start(first) | next_columns << 16 | next_rows << 32;
}

#define TANDEM_4(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define TANDEM_8(i) TANDEM_4(i), TANDEM_4(i + 1)
#define TANDEM_16(i) TANDEM_8(i), TANDEM_8(i + 2)
#define TANDEM_32(i) TANDEM_16(i), TANDEM_16(i + 4)
#define TANDEM_FIRST_4 "%0,%1,%2,%3"
#define TANDEM_FIRST_8 TANDEM_FIRST_4 ",%4,%5,%6,%7"
#define TANDEM_FIRST_16 TANDEM_FIRST_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define TANDEM_FIRST_24 TANDEM_FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define TANDEM_FIRST_32 TANDEM_FIRST_24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define TANDEM_FIRST_40 TANDEM_FIRST_32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define TANDEM_FIRST_48 TANDEM_FIRST_40 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define TANDEM_FIRST_64 \
  TANDEM_FIRST_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define TANDEM_FIRST_80 \
  TANDEM_FIRST_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define TANDEM_FIRST_96 \
  TANDEM_FIRST_80 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define TANDEM_FIRST_112 \
  TANDEM_FIRST_96 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define TANDEM_FIRST_128 \
  TANDEM_FIRST_112       \
  ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
// `i0` to `i6` are the numbers of the operands after the sums.
#define TANDEM_WGMMA_OF(kind, sums, a, last, i4, i5, a_operands, ...)                    \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #i5                                    \
               ", 0; wgmma.mma_async.sync.aligned.m64n" kind " {" sums "}, " a ", %" #i4 \
               ", p, 1, 1" last "; }"                                                    \
               : __VA_ARGS__                                                             \
               : a_operands(), "l"(b), "r"(int{is_added}), "n"(int{BHasRowsOfN}))
#define TANDEM_IN_REGISTERS() "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])
#define TANDEM_IN_TILE() "l"(a), "n"(0), "n"(0), "n"(0)
#define TANDEM_WGMMA(n, sums, i0, i1, i2, i3, i4, i5, i6, ...)                                   \
  if constexpr (8 * Vecs == n && std::is_array_v<A>) {                                           \
    TANDEM_WGMMA_OF(#n "k16.f32.bf16.bf16", sums, "{%" #i0 ",%" #i1 ",%" #i2 ",%" #i3 "}",       \
                    ", %" #i6, i4, i5, TANDEM_IN_REGISTERS, __VA_ARGS__);                        \
  } else if constexpr (8 * Vecs == n && IsFp8) {                                                 \
    TANDEM_WGMMA_OF(#n "k32.f32.e4m3.e4m3", sums, "%" #i0, "", i4, i5, TANDEM_IN_TILE,           \
                    __VA_ARGS__);                                                                \
  } else if constexpr (8 * Vecs == n) {                                                          \
    TANDEM_WGMMA_OF(#n "k16.f32.bf16.bf16", sums, "%" #i0, ", 0, %" #i6, i4, i5, TANDEM_IN_TILE, \
                    __VA_ARGS__);                                                                \
  } else

// Starts c[64 x N] = a[64 x K] * b[K x N], plus c if it `is_added`. K is 16 of bfloat16, or 32 of
// FP8. Each warp has 16 rows of c, laid out as for `mma`. So is `a` if it is four registers of
// bfloat16; or else it is a descriptor, like b. Rows of tiles run along K, unless `BHasRowsOfN`.
template <bool BHasRowsOfN = false, bool IsFp8 = false, int Vecs, class A>
__device__ inline void wgmma(float (&c)[Vecs][4], const A& a, uint64_t b, bool is_added) {
  // clang-format off
  TANDEM_WGMMA(8, TANDEM_FIRST_4, 4, 5, 6, 7, 8, 9, 10, TANDEM_4(0))
  TANDEM_WGMMA(16, TANDEM_FIRST_8, 8, 9, 10, 11, 12, 13, 14, TANDEM_8(0))
  TANDEM_WGMMA(32, TANDEM_FIRST_16, 16, 17, 18, 19, 20, 21, 22, TANDEM_16(0))
  TANDEM_WGMMA(48, TANDEM_FIRST_24, 24, 25, 26, 27, 28, 29, 30, TANDEM_16(0), TANDEM_8(4))
  TANDEM_WGMMA(64, TANDEM_FIRST_32, 32, 33, 34, 35, 36, 37, 38, TANDEM_32(0))
  TANDEM_WGMMA(80, TANDEM_FIRST_40, 40, 41, 42, 43, 44, 45, 46, TANDEM_32(0), TANDEM_8(8))
  TANDEM_WGMMA(96, TANDEM_FIRST_48, 48, 49, 50, 51, 52, 53, 54, TANDEM_32(0), TANDEM_16(8))
  TANDEM_WGMMA(128, TANDEM_FIRST_64, 64, 65, 66, 67, 68, 69, 70, TANDEM_32(0), TANDEM_32(8))
  TANDEM_WGMMA(160, TANDEM_FIRST_80, 80, 81, 82, 83, 84, 85, 86, TANDEM_32(0), TANDEM_32(8), TANDEM_16(16))
  TANDEM_WGMMA(192, TANDEM_FIRST_96, 96, 97, 98, 99, 100, 101, 102, TANDEM_32(0), TANDEM_32(8), TANDEM_32(16))
  TANDEM_WGMMA(224, TANDEM_FIRST_112, 112, 113, 114, 115, 116, 117, 118, TANDEM_32(0), TANDEM_32(8), TANDEM_32(16), TANDEM_16(24))
  TANDEM_WGMMA(256, TANDEM_FIRST_128, 128, 129, 130, 131, 132, 133, 134, TANDEM_32(0), TANDEM_32(8), TANDEM_32(16), TANDEM_32(24))
  static_assert(Vecs < 0, "no such N");
  // clang-format on
}

// Keeps the compiler from moving its own use of these registers across this point.
template <int Vecs>
__device__ inline void fence_registers(float (&c)[Vecs][4]) {
#pragma unroll
  for (int i = 0; i < Vecs; ++i) asm volatile("" : TANDEM_4(i)::"memory");
}

template <int Vecs>
__device__ inline void fence_registers(uint32_t (&a)[Vecs][4]) {
#pragma unroll
  for (int i = 0; i < 4 * Vecs; ++i) asm volatile("" : "+r"(a[i / 4][i % 4])::"memory");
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
