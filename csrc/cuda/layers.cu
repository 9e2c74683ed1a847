// The per-token ops: gather, embed, RMSNorm and the gated activations. blockIdx.x is the token.
#include "folded_norm.cuh"

namespace tandem {
namespace {

constexpr int kThreads = 256;

__global__ void gather_kernel(const int* indices, const Bf16x8* x, Bf16x8* out, int vecs) {
  wait_for_prior_kernels();
  const int64_t from = indices[blockIdx.x], to = blockIdx.x;
  if (from < 0) return;
  for (int i = threadIdx.x; i < vecs; i += kThreads) out[to * vecs + i] = x[from * vecs + i];
}

__global__ void embed_kernel(const int* ids, const Bf16x8* table, float scale, F32x8* out,
                             int vecs) {
  wait_for_prior_kernels();
  const int64_t from = ids[blockIdx.x], to = blockIdx.x;
  for (int i = threadIdx.x; i < vecs; i += kThreads) {
    const Bf16x8 stored = table[from * vecs + i];
    F32x8 x;
    for (int j = 0; j < 8; ++j) x.at[j] = scale * to_float(stored.at[j]);
    out[to * vecs + i] = x;
  }
}

// Each call in a kernel needs a `Use` of its own, which gives it its own shared memory.
template <int Threads, int Use>
__device__ float inverse_rms(float squares, float eps, int vecs) {
  __shared__ float of_warp[Threads / 32];
  squares = warp_sum(squares);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = squares;
  __syncthreads();
  squares = warp_sum<Threads / 32>(of_warp[threadIdx.x % (Threads / 32)]);
  return rsqrtf(squares / (8 * vecs) + eps);
}

// The second pass of a norm. `kept` and `weights` are the thread's first vecs.
template <int Threads>
__device__ void write_normed(const ResidualNorm& norm, F32x8 kept, Bf16x8 weights, float squares,
                             Bf16x8* out, int vecs) {
  const int64_t start = int64_t{blockIdx.x} * vecs;
  const float scale = inverse_rms<Threads, 0>(squares, norm.eps, vecs);
  for (int i = threadIdx.x; i < vecs; i += Threads) {
    if (i >= Threads) kept = as_vecs(norm.residual)[start + i], weights = as_vecs(norm.weight)[i];
    Bf16x8 y;
    for (int j = 0; j < 8; ++j) {
      y.at[j] = to_act(kept.at[j] * scale * (to_float(weights.at[j]) + norm.offset));
    }
    out[start + i] = y;
  }
}

// A thread's first vec stays in registers. Any others it reads back in the second pass.
template <int Threads>
__global__ void rms_norm_kernel(const ResidualNorm norm, Bf16x8* out, int vecs) {
  const Bf16x8 weights = threadIdx.x < vecs ? as_vecs(norm.weight)[threadIdx.x] : Bf16x8{};
  wait_for_prior_kernels();
  const int64_t start = int64_t{blockIdx.x} * vecs;
  float squares = 0;
  F32x8 kept;
  for (int i = threadIdx.x; i < vecs; i += Threads) {
    F32x8 x = as_vecs(norm.residual)[start + i];
    if (norm.delta) {
      const Bf16x8 d = as_vecs(norm.delta)[start + i];
      for (int j = 0; j < 8; ++j) x.at[j] += to_float(d.at[j]);
      as_vecs(norm.residual)[start + i] = x;
    }
    for (int j = 0; j < 8; ++j) squares += x.at[j] * x.at[j];
    if (i < Threads) kept = x;
  }
  write_normed<Threads>(norm, kept, weights, squares, out, vecs);
}

// The same, with a pass before for the delta's own norm. The first vecs of all are loaded at once.
template <int Threads>
__global__ void __launch_bounds__(Threads, 1024 / Threads)
    double_rms_norm_kernel(const ResidualNorm norm, Bf16x8* out, int vecs) {
  const int own = min(static_cast<int>(threadIdx.x), vecs - 1);
  const Bf16x8 weights = as_vecs(norm.weight)[own];
  Bf16x8 delta_weights = as_vecs(norm.delta_weight)[own];
  const float scalar = norm.scalar ? to_float(*norm.scalar) : 1;
  wait_for_prior_kernels();
  F32x8* residual = as_vecs(norm.residual) + int64_t{blockIdx.x} * vecs;
  const Bf16x8* deltas = as_vecs(norm.delta) + int64_t{blockIdx.x} * vecs;
  F32x8 x = residual[own], kept;
  Bf16x8 delta = deltas[own];
  float squares = 0;
  for (int i = threadIdx.x; i < vecs; i += Threads) {
    const Bf16x8 d = i < Threads ? delta : deltas[i];
    for (int j = 0; j < 8; ++j) squares += to_float(d.at[j]) * to_float(d.at[j]);
  }
  const float scale = inverse_rms<Threads, 1>(squares, norm.eps, vecs);
  squares = 0;
  for (int i = threadIdx.x; i < vecs; i += Threads) {
    if (i >= Threads)
      x = residual[i], delta = deltas[i], delta_weights = as_vecs(norm.delta_weight)[i];
    for (int j = 0; j < 8; ++j) {
      const float weight = to_float(delta_weights.at[j]) + norm.offset;
      x.at[j] = fmaf(to_float(delta.at[j]) * scale, weight, x.at[j]) * scalar;
      squares += x.at[j] * x.at[j];
    }
    residual[i] = x;
    if (i < Threads) kept = x;
  }
  write_normed<Threads>(norm, kept, weights, squares, out, vecs);
}

__global__ void fold_norm_kernel(const FoldedNorm fold, int vecs) {
  const int i = blockIdx.y * blockDim.x + threadIdx.x;
  const Bf16x8 weights = as_vecs(fold.norm.weight)[min(i, vecs - 1)];
  wait_for_prior_kernels();
  const int64_t token = blockIdx.x, at = token * vecs + i;
  float squares = 0;
  if (i < vecs) {
    const Bf16* delta = fold.norm.delta;
    squares = fold_vec(fold, at, as_vecs(fold.norm.residual)[at],
                       delta ? as_vecs(delta)[at] : Bf16x8{}, weights, delta);
  }
  squares = warp_sum<kSquaresVecs>(squares);
  if (i < vecs && i % kSquaresVecs == 0) {
    fold.squares[token * ceil_div(vecs, kSquaresVecs) + i / kSquaresVecs] = squares;
  }
}

template <bool IsSwiglu>
__global__ void swiglu_kernel(const Bf16x8* gate_up, const TokenScales scales,
                              const GatedActivation activation, Bf16x8* out, int vecs) {
  wait_for_prior_kernels();
  const int64_t token = blockIdx.x;
  const int i = blockIdx.y * kThreads + threadIdx.x;
  const Bf16x8* own = gate_up + 2 * token * vecs + min(i, vecs - 1);
  const Bf16x8 gate = own[0], up = own[vecs];
  const float scale = block_token_scale(scales, token);
  if (i < vecs) out[token * vecs + i] = gate_vec<IsSwiglu>(activation, scale, gate, up);
}

}  // namespace

void gather(const int* indices, const Bf16* x, Bf16* out, int width, int count) {
  require_multiple_of_8(width);
  launch(gather_kernel, count, kThreads, indices, as_vecs(x), as_vecs(out), width / 8);
}

void embed(const int* ids, Matrix table, float scale, float* out, int tokens) {
  require_multiple_of_8(table.columns);
  launch(embed_kernel, tokens, kThreads, ids, as_vecs(table.data), scale, as_vecs(out),
         table.columns / 8);
}

void rms_norm(const ResidualNorm& norm, Bf16* out, int width, int tokens) {
  require_multiple_of_8(width);
  const int threads = width <= 1024 ? 128 : 512;
  const auto single = threads == 128 ? rms_norm_kernel<128> : rms_norm_kernel<512>;
  const auto twice = threads == 128 ? double_rms_norm_kernel<128> : double_rms_norm_kernel<512>;
  launch(norm.delta_weight ? twice : single, tokens, threads, norm, as_vecs(out), width / 8);
}

void fold_norm(const FoldedNorm& fold, int width, int tokens) {
  require_multiple_of_8(width);
  launch(fold_norm_kernel, dim3(tokens, ceil_div(width / 8, 128)), 128, fold, width / 8);
}

void swiglu(const Bf16* gate_up, TokenScales scales, GatedActivation activation, Bf16* out,
            int width, int tokens) {
  require_multiple_of_8(width);
  launch(activation.is_swiglu() ? swiglu_kernel<true> : swiglu_kernel<false>,
         dim3(tokens, ceil_div(width / 8, kThreads)), kThreads, as_vecs(gate_up), scales,
         activation, as_vecs(out), width / 8);
}

}  // namespace tandem
