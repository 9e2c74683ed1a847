// As much of NCCL's API as Tandem calls, for ranks that share one GPU, which NCCL refuses.
// Data goes through the host and the file that FAKE_NCCL_FILE names, in steps that a graph can
// hold.
#include <cuda_bf16.h>
#include <cuda_runtime.h>
#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <cstring>

constexpr size_t kBytes = 32 << 20;

struct Shared {
  std::atomic<long> arrivals;
  char parts[kBytes];
};

struct Communicator {
  int rank, size;
  Shared* shared;
  char* pinned;
  long barriers;
  std::atomic<bool> is_aborted;

  void barrier() {
    ++shared->arrivals, ++barriers;
    while (shared->arrivals < barriers * size && !is_aborted) sched_yield();
  }
};

struct Call {
  Communicator* c;
  size_t bytes;
  bool sums;
};

void on_host(void* argument) {
  const auto [c, bytes, sums] = *static_cast<Call*>(argument);
  std::memcpy(c->shared->parts + c->rank * bytes, c->pinned, bytes);
  c->barrier();
  std::memcpy(c->pinned, c->shared->parts, c->size * bytes);
  c->barrier();
  auto* x = reinterpret_cast<__nv_bfloat16*>(c->pinned);
  for (size_t i = bytes / 2; sums && i < c->size * bytes / 2; ++i) {
    x[i % (bytes / 2)] = float(x[i % (bytes / 2)]) + float(x[i]);
  }
}

int run(const void* in, void* out, Call call, cudaStream_t stream) {
  if (call.c->size * call.bytes > kBytes) return 1;
  const size_t back = call.sums ? call.bytes : call.c->size * call.bytes;
  return cudaMemcpyAsync(call.c->pinned, in, call.bytes, cudaMemcpyDefault, stream) ||
         cudaLaunchHostFunc(stream, on_host, new Call(call)) ||  // a graph may keep it for ever
         cudaMemcpyAsync(out, call.c->pinned, back, cudaMemcpyDefault, stream);
}

struct UniqueId {
  char internal[128];
};

extern "C" {

const char* ncclGetErrorString(int) { return "the fake NCCL failed"; }

int ncclGetUniqueId(UniqueId* id) {
  std::strncpy(id->internal, std::getenv("FAKE_NCCL_FILE"), sizeof id->internal - 1);
  return truncate(id->internal, 0) || truncate(id->internal, sizeof(Shared));
}

int ncclCommInitRank(Communicator** created, int size, UniqueId id, int rank) {
  const int file = open(id.internal, O_RDWR);
  void* shared = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  *created = new Communicator{rank, size, static_cast<Shared*>(shared)};
  return shared == MAP_FAILED || cudaMallocHost(&(*created)->pinned, kBytes);
}

int ncclAllGather(const void* in, void* out, size_t count, int type, Communicator* c,
                  cudaStream_t stream) {
  return type != 1 || run(in, out, {c, count, false}, stream);
}

int ncclAllReduce(const void* in, void* out, size_t count, int type, int op, Communicator* c,
                  cudaStream_t stream) {
  return type != 9 || op != 0 || run(in, out, {c, 2 * count, true}, stream);
}

int ncclCommAbort(Communicator* c) { return c->is_aborted = true, 0; }
}
