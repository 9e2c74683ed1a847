// The per-token ops: gather, RMSNorm and SwiGLU. One task is one token.
#include <cmath>

#include "../kernels.h"
#include "thread_pool.h"
#include "vec.h"

namespace tandem {
namespace {

void normalize(const float* x, const Bf16* weight, float eps, float* out, int width) {
  const float scale = 1 / std::sqrt(dot(x, x, width) / width + eps);
  for (int i = 0; i < width; ++i) out[i] = x[i] * scale * to_float(weight[i]);
}

}  // namespace

void gather(const int* indices, const float* x, float* out, int width, int count) {
  for (int64_t i = 0; i < count; ++i) {
    if (indices[i] >= 0) std::memcpy(out + i * width, x + int64_t{indices[i]} * width, 4u * width);
  }
}

void rms_norm(float* residual, const float* delta, const Bf16* weight, float eps, float* out,
              int width, int tokens) {
  parallel_for(tokens, [&](int64_t t) {
    float* x = residual + t * width;
    for (int i = 0; delta && i < width; ++i) x[i] += delta[t * width + i];
    normalize(x, weight, eps, out + t * width, width);
  });
}

void swiglu(const float* gate_up, float* out, int width, int tokens) {
  parallel_for(tokens, [&](int64_t t) {
    const float* gates = gate_up + t * 2 * width;
    for (int i = 0; i < width; i += kLanes) {
      const Vec gate = load(gates + i, width - i), up = load(gates + width + i, width - i);
      store(out + t * width + i, swiglu_of(gate, up), width - i);
    }
  });
}

}  // namespace tandem
