// The ops that treat each token by itself. blockIdx.x is the token.
#include "launch.cuh"

namespace tandem {
namespace {

constexpr int kThreads = 256;

__global__ void gather_kernel(const int* indices, const Octet* x, Octet* out, int octets) {
  follow_earlier_kernels();
  const int64_t from = indices[blockIdx.x], to = blockIdx.x;
  if (from < 0) return;
  for (int i = threadIdx.x; i < octets; i += kThreads) out[to * octets + i] = x[from * octets + i];
}

__global__ void embed_kernel(const int* ids, const Octet* table, WideOctet* out, int octets) {
  follow_earlier_kernels();
  const int64_t from = ids[blockIdx.x], to = blockIdx.x;
  for (int i = threadIdx.x; i < octets; i += kThreads) {
    const Octet stored = table[from * octets + i];
    WideOctet x;
    for (int j = 0; j < 8; ++j) x.at[j] = widen(stored.at[j]);
    out[to * octets + i] = x;
  }
}

// A thread's first octet stays in registers. Any others it reads back in the second pass.
template <int Threads>
__global__ void rms_norm_kernel(WideOctet* residual, const Octet* delta, const Octet* weight,
                                float eps, Octet* out, int octets) {
  Octet scales = threadIdx.x < octets ? weight[threadIdx.x] : Octet{};
  follow_earlier_kernels();
  const int64_t start = int64_t{blockIdx.x} * octets;
  float squares = 0;
  WideOctet kept;
  for (int i = threadIdx.x; i < octets; i += Threads) {
    WideOctet x = residual[start + i];
    if (delta) {
      const Octet d = delta[start + i];
      for (int j = 0; j < 8; ++j) x.at[j] += widen(d.at[j]);
      residual[start + i] = x;
    }
    for (int j = 0; j < 8; ++j) squares += x.at[j] * x.at[j];
    if (i < Threads) kept = x;
  }
  __shared__ float of_warp[Threads / 32];
  squares = lane_sum(squares);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = squares;
  __syncthreads();
  squares = lane_sum<Threads / 32>(of_warp[threadIdx.x % (Threads / 32)]);
  const float scale = rsqrtf(squares / (8 * octets) + eps);
  for (int i = threadIdx.x; i < octets; i += Threads) {
    if (i >= Threads) kept = residual[start + i], scales = weight[i];
    Octet y;
    for (int j = 0; j < 8; ++j) y.at[j] = narrow(kept.at[j] * scale * widen(scales.at[j]));
    out[start + i] = y;
  }
}

__global__ void swiglu_kernel(const Octet* gate_up, Octet* out, int octets) {
  follow_earlier_kernels();
  const int64_t token = blockIdx.x;
  const int i = blockIdx.y * kThreads + threadIdx.x;
  if (i >= octets) return;
  Octet gate = gate_up[2 * token * octets + i];
  const Octet up = gate_up[(2 * token + 1) * octets + i];
  for (int j = 0; j < 8; ++j) {
    const float g = widen(gate.at[j]);
    gate.at[j] = narrow(__fdividef(g, 1 + __expf(-g)) * widen(up.at[j]));
  }
  out[token * octets + i] = gate;
}

}  // namespace

void gather(const int* indices, const Bf16* x, Bf16* out, int width, int count) {
  require_octets(width);
  launch(gather_kernel, count, kThreads, indices, octets(x), octets(out), width / 8);
}

void embed(const int* ids, Matrix table, float* out, int tokens) {
  require_octets(table.columns);
  launch(embed_kernel, tokens, kThreads, ids, octets(table.data), octets(out), table.columns / 8);
}

void rms_norm(float* residual, const Bf16* delta, const Bf16* weight, float eps, Bf16* out,
              int width, int tokens) {
  require_octets(width);
  const int threads = width <= 1024 ? 128 : 512;
  launch(threads == 128 ? rms_norm_kernel<128> : rms_norm_kernel<512>, tokens, threads,
         octets(residual), octets(delta), octets(weight), eps, octets(out), width / 8);
}

void swiglu(const Bf16* gate_up, Bf16* out, int width, int tokens) {
  require_octets(width);
  launch(swiglu_kernel, dim3(tokens, ceil_div(width / 8, kThreads)), kThreads, octets(gate_up),
         octets(out), width / 8);
}

}  // namespace tandem
