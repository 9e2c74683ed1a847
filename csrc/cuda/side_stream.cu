// A second stream for each thread, for work that can run beside the rest. In a capture it becomes a
// branch of the graph.
#include "launch.cuh"

namespace tandem {
namespace {

constexpr int kMaxSmallTokens = 64;

struct SideStream {
  cudaStream_t stream;
  cudaEvent_t event;

  SideStream() {
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  }
  ~SideStream() { cudaEventDestroy(event), cudaStreamDestroy(stream); }

  void order(cudaStream_t earlier, cudaStream_t later) const {
    check(cudaEventRecord(event, earlier));
    check(cudaStreamWaitEvent(later, event));
  }
};

const SideStream& side() {
  static thread_local const SideStream own;
  return own;
}

}  // namespace

void enter_side_stream(int tokens) {
  side().order(cudaStreamPerThread, side().stream);
  current_stream = side().stream, is_in_background = tokens > kMaxSmallTokens;
}

void leave_side_stream() { current_stream = cudaStreamPerThread, is_in_background = false; }

void join_side_stream() { side().order(side().stream, cudaStreamPerThread); }

}  // namespace tandem
