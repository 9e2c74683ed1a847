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

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), dim3 grid, int threads, int shared_bytes,
            const Arguments&... arguments) {
  kernel<<<grid, threads, shared_bytes, cudaStreamPerThread>>>(arguments...);
  check(cudaGetLastError());
}

__device__ inline Bf16 narrow(float x) { return {__bfloat16_as_ushort(__float2bfloat16(x))}; }

// Eight activations: one 16-byte access.
struct alignas(16) Octet {
  Bf16 at[8];
};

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
