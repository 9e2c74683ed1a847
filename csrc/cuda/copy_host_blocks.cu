// Copies KV blocks to and from the host tier. It launches no kernel: the copy engines do the work,
// so a step keeps every multiprocessor.
#include <algorithm>
#include <vector>

#include "launch.cuh"

namespace tandem {
namespace {

// An engine stays with one stream until that has no copy left, so a step's own small copies wait
// for the part that is under way.
constexpr int64_t kPartBytes = 8 << 20;
constexpr int64_t kMaxPitch = INT32_MAX;  // cudaDevAttrMaxPitch; past it, a third of the rate
// For pieces this large a batch is about a tenth faster than a strided copy, and more beside steps.
constexpr int64_t kMinBatchedBytes = CUDART_VERSION >= 13000 ? 64 << 10 : INT64_MAX;

// A thread's two streams take turns, so one part is submitted while the other is copied.
struct Streams {
  cudaStream_t at[2];

  Streams() {
    for (auto& stream : at) check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  }
  ~Streams() {
    for (auto stream : at) cudaStreamDestroy(stream);
  }
};

void copy_as_matrices(const HostCopy& copy, int first, int end, cudaStream_t stream) {
  const int64_t width = copy.pool.plane_bytes, pitch = copy.pool.blocks * width;
  for (int i = first; i < end; ++i) {
    check(cudaMemcpy2DAsync(copy.target(i, 0), copy.to_host ? width : pitch, copy.source(i, 0),
                            copy.to_host ? pitch : width, width, copy.layers, cudaMemcpyDefault,
                            stream));
  }
}

void copy_by_layer(const HostCopy& copy, int first, int end, cudaStream_t stream) {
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
                             &attributes, &from, 1, stream));
#else
  for (size_t i = 0; i < sizes.size(); ++i) {
    check(cudaMemcpyAsync(targets[i], sources[i], sizes[i], cudaMemcpyDefault, stream));
  }
#endif
}

}  // namespace

void copy_host_blocks(const HostCopy& copy) {
  thread_local const Streams streams;
  const int64_t width = copy.pool.plane_bytes;
  const bool is_strided = width < kMinBatchedBytes && copy.pool.blocks * width <= kMaxPitch;
  const int part = std::max<int64_t>(kPartBytes / (copy.layers * width), 1);
  for (int first = 0; first < copy.count; first += part) {
    const cudaStream_t stream = streams.at[first / part % 2];
    check(cudaStreamSynchronize(stream));
    const int end = min_int(first + part, copy.count);
    (is_strided ? copy_as_matrices : copy_by_layer)(copy, first, end, stream);
  }
  for (const cudaStream_t stream : streams.at) check(cudaStreamSynchronize(stream));
}

}  // namespace tandem
