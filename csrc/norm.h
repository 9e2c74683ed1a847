// RMSNorm by a thread group, for both back ends. The including file has defined `to_act`.
#pragma once

#include <cmath>

#include "kernels.h"

namespace tandem {

template <class ThreadGroup, class T>
HOST_DEVICE float inverse_rms(const ThreadGroup& threads, const T* x, float eps, int width) {
  float squares = 0;
  for (int i = threads.rank; i < width; i += threads.size) {
    squares += to_float(x[i]) * to_float(x[i]);
  }
  return 1 / sqrtf(threads.sum(squares) / width + eps);
}

// `out` may be `x`.
template <class ThreadGroup, class T>
HOST_DEVICE void normalize(const ThreadGroup& threads, const T* x, const Bf16* weight, float eps,
                           Act* out, int width) {
  const float scale = inverse_rms(threads, x, eps, width);
  for (int i = threads.rank; i < width; i += threads.size) {
    out[i] = to_act(to_float(x[i]) * scale * to_float(weight[i]));
  }
}

struct NormInPlace {
  Act* x;  // [tokens, width]
  const Bf16* weight;
  float eps;
  int width;

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int64_t t) const {
    normalize(threads, x + t * width, weight, eps, x + t * width, width);
  }
};

}  // namespace tandem
