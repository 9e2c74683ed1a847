// The per-token ops: gather, embed, RMSNorm and SwiGLU. blockIdx.x is the token.
#include "launch.cuh"

namespace tandem {
namespace {

constexpr int kThreads = 256;

__global__ void gather_kernel(const int* indices, const Bf16x8* x, Bf16x8* out, int vecs) {
  wait_for_prior_kernels();
  const int64_t from = indices[blockIdx.x], to = blockIdx.x;
  if (from < 0) return;
  for (int i = threadIdx.x; i < vecs; i += kThreads) out[to * vecs + i] = x[from * vecs + i];
}

__global__ void embed_kernel(const int* ids, const Bf16x8* table, F32x8* out, int vecs) {
  wait_for_prior_kernels();
  const int64_t from = ids[blockIdx.x], to = blockIdx.x;
  for (int i = threadIdx.x; i < vecs; i += kThreads) {
    const Bf16x8 stored = table[from * vecs + i];
    F32x8 x;
    for (int j = 0; j < 8; ++j) x.at[j] = to_float(stored.at[j]);
    out[to * vecs + i] = x;
  }
}

// A thread's first vec stays in registers. Any others it reads back in the second pass.
template <int Threads>
__global__ void rms_norm_kernel(F32x8* residual, const Bf16x8* delta, const Bf16x8* weight,
                                float eps, Bf16x8* out, int vecs) {
  Bf16x8 scales = threadIdx.x < vecs ? weight[threadIdx.x] : Bf16x8{};
  wait_for_prior_kernels();
  const int64_t start = int64_t{blockIdx.x} * vecs;
  float squares = 0;
  F32x8 kept;
  for (int i = threadIdx.x; i < vecs; i += Threads) {
    F32x8 x = residual[start + i];
    if (delta) {
      const Bf16x8 d = delta[start + i];
      for (int j = 0; j < 8; ++j) x.at[j] += to_float(d.at[j]);
      residual[start + i] = x;
    }
    for (int j = 0; j < 8; ++j) squares += x.at[j] * x.at[j];
    if (i < Threads) kept = x;
  }
  __shared__ float of_warp[Threads / 32];
  squares = warp_sum(squares);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = squares;
  __syncthreads();
  squares = warp_sum<Threads / 32>(of_warp[threadIdx.x % (Threads / 32)]);
  const float scale = rsqrtf(squares / (8 * vecs) + eps);
  for (int i = threadIdx.x; i < vecs; i += Threads) {
    if (i >= Threads) kept = residual[start + i], scales = weight[i];
    Bf16x8 y;
    for (int j = 0; j < 8; ++j) y.at[j] = to_act(kept.at[j] * scale * to_float(scales.at[j]));
    out[start + i] = y;
  }
}

__global__ void swiglu_kernel(const Bf16x8* gate_up, Bf16x8* out, int vecs) {
  wait_for_prior_kernels();
  const int64_t token = blockIdx.x;
  const int i = blockIdx.y * kThreads + threadIdx.x;
  if (i >= vecs) return;
  Bf16x8 gate = gate_up[2 * token * vecs + i];
  const Bf16x8 up = gate_up[(2 * token + 1) * vecs + i];
  for (int j = 0; j < 8; ++j) {
    gate.at[j] = to_act(swiglu_of(to_float(gate.at[j]), to_float(up.at[j])));
  }
  out[token * vecs + i] = gate;
}

}  // namespace

void gather(const int* indices, const Bf16* x, Bf16* out, int width, int count) {
  require_multiple_of_8(width);
  launch(gather_kernel, count, kThreads, indices, as_vecs(x), as_vecs(out), width / 8);
}

void embed(const int* ids, Matrix table, float* out, int tokens) {
  require_multiple_of_8(table.columns);
  launch(embed_kernel, tokens, kThreads, ids, as_vecs(table.data), as_vecs(out), table.columns / 8);
}

void rms_norm(float* residual, const Bf16* delta, const Bf16* weight, float eps, Bf16* out,
              int width, int tokens) {
  require_multiple_of_8(width);
  const int threads = width <= 1024 ? 128 : 512;
  launch(threads == 128 ? rms_norm_kernel<128> : rms_norm_kernel<512>, tokens, threads,
         as_vecs(residual), as_vecs(delta), as_vecs(weight), eps, as_vecs(out), width / 8);
}

void swiglu(const Bf16* gate_up, Bf16* out, int width, int tokens) {
  require_multiple_of_8(width);
  launch(swiglu_kernel, dim3(tokens, ceil_div(width / 8, kThreads)), kThreads, as_vecs(gate_up),
         as_vecs(out), width / 8);
}

}  // namespace tandem
