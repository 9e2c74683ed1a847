// For kernels that run beside others.
#pragma once

#include "launch.cuh"

namespace tandem {

// An SM divides its memory between L1 and shared memory for the first block that it gets, and
// cannot change that until it is idle. By default it sets aside only what that kernel can use.
template <auto Kernel>
void leave_smem_for_others() {
  static const cudaError_t result = cudaFuncSetAttribute(
      Kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared);
  check(result);
}

}  // namespace tandem
