// Launching, error checks and bfloat16 conversions for all CUDA kernels.
#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "../kernels.h"

namespace tandem {

constexpr unsigned kFullWarp = 0xffffffff;

inline void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

inline int multiprocessors() {
  static const int count = [] {
    int card, count;
    check(cudaGetDevice(&card));
    check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, card));
    return count;
  }();
  return count;
}

// From Hopper on, a kernel starts while those before it still run. Every thread must call this
// before it writes, or reads what another kernel writes. It lets the next kernel start too.
__device__ inline void follow_earlier_kernels() {
#if TANDEM_ARCH >= 90
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

template <int SharedBytes = 0, class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), dim3 grid, int threads, const Arguments&... arguments) {
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = TANDEM_ARCH >= 90;
  const cudaLaunchConfig_t config{grid, dim3(threads), SharedBytes, cudaStreamPerThread, &early, 1};
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// For a kernel that needs more shared memory than the usual 48 KB.
template <auto Kernel, int SharedBytes, class... Arguments>
void launch_with_memory(dim3 grid, int threads, const Arguments&... arguments) {
  static const cudaError_t allowed =
      cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SharedBytes);
  check(allowed);
  launch<SharedBytes>(Kernel, grid, threads, arguments...);
}

HOST_DEVICE Bf16 narrow(float x) { return {__nv_bfloat16_raw(__float2bfloat16(x)).x}; }

// Eight activations: one 16-byte access.
struct alignas(16) Octet {
  Bf16 at[8];
};

// Eight values of the residual stream.
struct alignas(16) WideOctet {
  float at[8];
};

HOST_DEVICE Octet* octets(Bf16* x) { return reinterpret_cast<Octet*>(x); }
HOST_DEVICE const Octet* octets(const Bf16* x) { return reinterpret_cast<const Octet*>(x); }
HOST_DEVICE WideOctet* octets(float* x) { return reinterpret_cast<WideOctet*>(x); }

inline void require_octets(int width) {
  if (width % 8) throw std::invalid_argument(std::to_string(width) + " is no multiple of 8");
}

// Sum and maximum over each aligned group of `Lanes` lanes.
template <int Lanes = 32>
__device__ inline float lane_sum(float x) {
  for (int step = Lanes / 2; step; step /= 2) x += __shfl_xor_sync(kFullWarp, x, step);
  return x;
}

template <int Lanes = 32>
__device__ inline float lane_max(float x) {
  for (int step = Lanes / 2; step; step /= 2) x = fmaxf(x, __shfl_xor_sync(kFullWarp, x, step));
  return x;
}

}  // namespace tandem
