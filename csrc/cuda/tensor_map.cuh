// Describes arrays to Hopper's copy engine.
#pragma once

#include <cuda.h>

#include "launch.cuh"

namespace tandem {

// One dimension of an array of 32-bit words: how many entries it has, the bytes from one to the
// next, and how many of them a copy takes.
struct Dimension {
  int64_t size, stride;
  int box;
};

// The words of the first dimension lie side by side.
inline CUtensorMap make_map(const void* data, const Dimension (&dimensions)[4],
                            CUtensorMapSwizzle swizzle) {
  static const auto encode = [] {
    void* function;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault));
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  cuuint64_t sizes[4], strides[4];
  cuuint32_t box[4], steps[] = {1, 1, 1, 1};
  for (int i = 0; i < 4; ++i) {
    sizes[i] = dimensions[i].size, strides[i] = dimensions[i].stride, box[i] = dimensions[i].box;
  }
  CUtensorMap map;
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT32, 4, const_cast<void*>(data), sizes, strides + 1,
             box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS)
    throw std::runtime_error("no tensor map: error " + std::to_string(result));
  return map;
}

// For boxes of 64 columns of so many rows, which arrive as tiles.cuh lays them out.
inline CUtensorMap make_matrix_map(Matrix matrix, int rows) {
  const int64_t row = 2 * matrix.columns;
  const Dimension words{matrix.columns / 2, 4, 32}, one{1, row * matrix.rows, 1};
  return make_map(matrix.data, {words, {matrix.rows, row, rows}, one, one},
                  CU_TENSOR_MAP_SWIZZLE_128B);
}

}  // namespace tandem
