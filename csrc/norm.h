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

// `out` may be `x`. `offset` is added to the weights.
template <class ThreadGroup, class T>
HOST_DEVICE void normalize(const ThreadGroup& threads, const T* x, const Bf16* weight, float eps,
                           Act* out, int width, float offset = 0) {
  const float scale = inverse_rms(threads, x, eps, width);
  for (int i = threads.rank; i < width; i += threads.size) {
    out[i] = to_act(to_float(x[i]) * scale * (to_float(weight[i]) + offset));
  }
}

struct NormInPlace {
  Act* x;  // [tokens, width]
  const Bf16* weight;
  float eps, offset;
  int width;

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int64_t t) const {
    normalize(threads, x + t * width, weight, eps, x + t * width, width, offset);
  }
};

struct SumRmsNorms {
  SumRmsNormsParams pair;

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int64_t t) const {
    Act* x = pair.x + t * pair.width;
    const Act* y = pair.y + t * pair.width;
    const float x_scale = inverse_rms(threads, x, pair.eps, pair.width);
    const float y_scale = inverse_rms(threads, y, pair.eps, pair.width);
    for (int i = threads.rank; i < pair.width; i += threads.size) {
      x[i] = to_act(to_float(x[i]) * x_scale * (to_float(pair.x_weight[i]) + pair.offset) +
                    to_float(y[i]) * y_scale * (to_float(pair.y_weight[i]) + pair.offset));
    }
  }
};

}  // namespace tandem
