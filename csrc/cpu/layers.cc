// The per-token ops: gather, RMSNorm and the gated activations.
#include <cmath>

#include "../kernels.h"
#include "thread_pool.h"
#include "vec.h"

namespace tandem {
namespace {

float inverse_rms(const float* x, float eps, int width) {
  return 1 / std::sqrt(dot(x, x, width) / width + eps);
}

void add_normed_delta(const ResidualNorm& norm, const float* delta, float* x, int width) {
  const float scale = inverse_rms(delta, norm.eps, width);
  const float scalar = norm.scalar ? to_float(*norm.scalar) : 1;
  for (int i = 0; i < width; ++i) {
    x[i] = (x[i] + delta[i] * scale * (to_float(norm.delta_weight[i]) + norm.offset)) * scalar;
  }
}

}  // namespace

void gather(const int* indices, const float* x, float* out, int width, int count) {
  for (int64_t i = 0; i < count; ++i) {
    if (indices[i] >= 0) std::memcpy(out + i * width, x + int64_t{indices[i]} * width, 4u * width);
  }
}

void rms_norm(const ResidualNorm& norm, float* out, int width, int tokens) {
  parallel_for_tokens(tokens, [&](int64_t t) {
    float* x = norm.residual + t * width;
    if (norm.delta_weight) {
      add_normed_delta(norm, norm.delta + t * width, x, width);
    } else if (norm.delta) {
      for (int i = 0; i < width; ++i) x[i] += norm.delta[t * width + i];
    }
    const float scale = inverse_rms(x, norm.eps, width), offset = norm.offset;
    for (int i = 0; i < width; ++i) {
      out[t * width + i] = x[i] * scale * (to_float(norm.weight[i]) + offset);
    }
  });
}

void fold_norm(const FoldedNorm& fold, int width, int tokens) {
  rms_norm(fold.norm, fold.out, width, tokens);
}

void swiglu(const float* gate_up, TokenScales, GatedActivation activation, float* out, int width,
            int tokens) {
  parallel_for_tokens(tokens, [&](int64_t t) {
    const float* gates = gate_up + t * 2 * width;
    for (int i = 0; i < width; i += kLanes) {
      const Vec gate = load(gates + i, width - i), up = load(gates + width + i, width - i);
      store(out + t * width + i, gated(activation, gate, up), width - i);
    }
  });
}

bool try_gated_gemm(Product, TokenScales, GatedActivation, float*, bool) { return false; }
bool try_residual_gemm(Product, const FoldedNorm&, bool) { return false; }

}  // namespace tandem
