// Launching, error checks and bfloat16 conversions for all CUDA kernels.
#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "../kernels.h"

namespace tandem {

constexpr unsigned kFullWarp = 0xffffffff;

inline thread_local cudaStream_t current_stream = cudaStreamPerThread;
inline bool is_on_side_stream() { return current_stream != cudaStreamPerThread; }
// Large work on the side stream, which must leave room for the main one. Its kernels do not start
// early, since their blocks would fill SMs while they wait.
inline thread_local bool is_in_background = false;

inline void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

inline int num_sms() {
  static const int count = [] {
    int device, count;
    check(cudaGetDevice(&device));
    check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device));
    return count;
  }();
  return count;
}

// Programmatic dependent launch: from Hopper on, a kernel starts once every block of the one before
// has called this or ended.
__device__ inline void start_next_kernel() {
#if TANDEM_ARCH >= 90
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Until this returns, prior kernels may still read and write. Some thread of each kernel must call
// it, or the kernel could end before the one before it.
__device__ inline void wait_without_starting_next() {
#if TANDEM_ARCH >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void wait_for_prior_kernels() {
  start_next_kernel(), wait_without_starting_next();
}

// No kernel starts until the step is packed, so the step can be read before the wait for prior
// kernels. This comes first, or L1 might still hold an earlier step.
__device__ inline void invalidate_l1() { __threadfence(); }

// The next kernel may then read at once what the kernels before this one wrote.
__device__ inline void wait_before_next_kernel() {
  wait_without_starting_next(), start_next_kernel();
}

__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Each `cluster` neighbours along x run at once, and can read each other's shared memory.
struct Grid {
  dim3 blocks;
  unsigned cluster = 1;

  Grid(dim3 blocks, int cluster = 1) : blocks(blocks), cluster(cluster) {}
  Grid(int blocks, int cluster = 1) : blocks(blocks), cluster(cluster) {}
};

template <class... Parameters, class... Arguments>
void launch_with_smem(void (*kernel)(Parameters...), Grid grid, int threads, size_t shared_bytes,
                      const Arguments&... arguments) {
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                      {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = TANDEM_ARCH >= 90 && !is_in_background;
  attributes[1].val.clusterDim = {grid.cluster, 1, 1};
  const cudaLaunchConfig_t config{grid.blocks,    dim3(threads), shared_bytes,
                                  current_stream, attributes,    grid.cluster > 1 ? 2u : 1u};
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

template <int SharedBytes = 0, class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, int threads, const Arguments&... arguments) {
  launch_with_smem(kernel, grid, threads, SharedBytes, arguments...);
}

// For a kernel that needs more shared memory than the usual 48 KB.
template <auto Kernel, int SharedBytes>
void allow_large_smem() {
  static const cudaError_t allowed =
      cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SharedBytes);
  check(allowed);
}

template <auto Kernel, int SharedBytes, class... Arguments>
void launch_with_large_smem(Grid grid, int threads, const Arguments&... arguments) {
  allow_large_smem<Kernel, SharedBytes>();
  launch<SharedBytes>(Kernel, grid, threads, arguments...);
}

template <class To, class From>
__device__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

HOST_DEVICE Bf16 to_act(float x) { return {__nv_bfloat16_raw(__float2bfloat16(x)).x}; }

__device__ inline uint32_t pack_bf16x2(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float swiglu_of(float gate, float up) {
  return __fdividef(gate, 1 + fast_exp2(-1.44269504f * gate)) * up;
}

// For any activation. `swiglu_of` is faster.
__device__ inline float gated(const GatedActivation& a, float gate, float up) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(gate) : "f"(a.limit));
  asm("min.NaN.f32 %0, %0, %1; max.NaN.f32 %0, %0, %2;" : "+&f"(up) : "f"(a.limit), "f"(-a.limit));
  const float slope = fmaf(-1.44269504f * a.cubic * gate, gate, -1.44269504f * a.slope);
  return __fdividef(gate, 1 + fast_exp2(slope * gate)) * (up + a.shift);
}

// Eight activations, which are one 16-byte access. The kernels call this unit a "vec".
struct alignas(16) Bf16x8 {
  Bf16 at[8];
};

// Eight values of the residual stream.
struct alignas(16) F32x8 {
  float at[8];
};

__device__ inline Bf16x8 to_act(const F32x8& x) {
  uint32_t pairs[4];
  for (int j = 0; j < 4; ++j) pairs[j] = pack_bf16x2(x.at[2 * j], x.at[2 * j + 1]);
  return bit_cast<Bf16x8>(pairs);
}

HOST_DEVICE Bf16x8* as_vecs(Bf16* x) { return reinterpret_cast<Bf16x8*>(x); }
HOST_DEVICE const Bf16x8* as_vecs(const Bf16* x) { return reinterpret_cast<const Bf16x8*>(x); }
HOST_DEVICE F32x8* as_vecs(float* x) { return reinterpret_cast<F32x8*>(x); }

inline void require_multiple_of_8(int width) {
  if (width % 8) throw std::invalid_argument(std::to_string(width) + " is no multiple of 8");
}

// Sum and maximum over each aligned group of `Lanes` lanes.
template <int Lanes = 32>
__device__ inline float warp_sum(float x) {
  for (int step = Lanes / 2; step; step /= 2) x += __shfl_xor_sync(kFullWarp, x, step);
  return x;
}

template <int Lanes = 32>
__device__ inline float warp_max(float x) {
  for (int step = Lanes / 2; step; step /= 2) x = fmaxf(x, __shfl_xor_sync(kFullWarp, x, step));
  return x;
}

}  // namespace tandem
