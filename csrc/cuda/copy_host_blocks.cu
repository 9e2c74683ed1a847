// Copies KV blocks to and from the host tier. It launches no kernel: the copy engines do the work,
// so a step keeps every multiprocessor.
#include <algorithm>
#include <vector>

#include "launch.cuh"

namespace tandem {
namespace {

// A step's own small copies share the engines, and may queue behind so much.
constexpr int64_t kBytesInFlight = 16 << 20;
constexpr int64_t kMaxPitch = INT32_MAX;  // cudaDevAttrMaxPitch

void copy_as_matrices(const HostCopy& copy, int first, int end) {
  const int64_t width = copy.pool.plane_bytes, pitch = copy.pool.blocks * width;
  for (int i = first; i < end; ++i) {
    check(cudaMemcpy2DAsync(copy.target(i, 0), copy.to_host ? width : pitch, copy.source(i, 0),
                            copy.to_host ? pitch : width, width, copy.layers, cudaMemcpyDefault,
                            cudaStreamPerThread));
  }
}

void copy_by_layer(const HostCopy& copy, int first, int end) {
  std::vector<void*> targets, sources;
  for (int i = first; i < end; ++i) {
    for (int layer = 0; layer < copy.layers; ++layer) {
      targets.push_back(copy.target(i, layer));
      sources.push_back(copy.source(i, layer));
    }
  }
  std::vector<size_t> sizes(targets.size(), copy.pool.plane_bytes);
#if CUDART_VERSION >= 13000
  cudaMemcpyAttributes attributes{cudaMemcpySrcAccessOrderStream};
  size_t from = 0;
  check(cudaMemcpyBatchAsync(targets.data(), sources.data(), sizes.data(), sizes.size(),
                             &attributes, &from, 1, cudaStreamPerThread));
#else
  for (size_t i = 0; i < sizes.size(); ++i) {
    check(
        cudaMemcpyAsync(targets[i], sources[i], sizes[i], cudaMemcpyDefault, cudaStreamPerThread));
  }
#endif
}

}  // namespace

void copy_host_blocks(const HostCopy& copy) {
  const bool has_small_pitch = copy.pool.blocks * copy.pool.plane_bytes <= kMaxPitch;
  const int part = std::max<int64_t>(kBytesInFlight / (copy.layers * copy.pool.plane_bytes), 1);
  for (int first = 0; first < copy.count; first += part) {
    const int end = min_int(first + part, copy.count);
    (has_small_pitch ? copy_as_matrices : copy_by_layer)(copy, first, end);
    check(cudaStreamSynchronize(cudaStreamPerThread));
  }
}

}  // namespace tandem
