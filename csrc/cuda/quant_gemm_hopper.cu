// Launches the kernel of quant_gemm_hopper.cuh: chooses its tiling, and whether to split K.
#if TANDEM_ARCH == 90
#include "quant_gemm_hopper.cuh"

namespace tandem {
namespace hopper {

CUtensorMap make_map(const void* data, const Dimension (&dimensions)[4], bool is_swizzled) {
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
             box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             is_swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS)
    throw std::runtime_error("no tensor map: error " + std::to_string(result));
  return map;
}

}  // namespace hopper

void quant_gemm_hopper(const Gemm& g, Workspace workspace) {
#ifndef HARNESS
  dispatch_element(g.weights.format.element, [&](auto element) {
    using W = StageWeights<element(), element() == Element::kFp8>;
    if constexpr (W::kFp8Inputs) {
      if (g.layout.groups) return hopper::run<hopper::Tiling<W, true, 128, 2, 1>>(g, 8, true);
    }
    hopper::run<hopper::Tiling<W, false, 128, 2, 1>>(g, 8, true);
  });
#endif
}

}  // namespace tandem
#endif
