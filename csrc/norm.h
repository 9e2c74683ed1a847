// RMSNorm by a team, for both back ends. The including file has defined narrow for Act.
#pragma once

#include <cmath>

#include "kernels.h"

namespace tandem {

template <class Team, class T>
HOST_DEVICE float inverse_rms(const Team& team, const T* x, float eps, int width) {
  float squares = 0;
  for (int i = team.rank; i < width; i += team.size) squares += widen(x[i]) * widen(x[i]);
  return 1 / sqrtf(team.sum(squares) / width + eps);
}

// `out` may be `x`.
template <class Team, class T>
HOST_DEVICE void normalize(const Team& team, const T* x, const Bf16* weight, float eps, Act* out,
                           int width) {
  const float scale = inverse_rms(team, x, eps, width);
  for (int i = team.rank; i < width; i += team.size) {
    out[i] = narrow(widen(x[i]) * scale * widen(weight[i]));
  }
}

struct NormInPlace {
  Act* x;  // [tokens, width]
  const Bf16* weight;
  float eps;
  int width;

  template <class Team>
  HOST_DEVICE void operator()(const Team& team, int64_t t) const {
    normalize(team, x + t * width, weight, eps, x + t * width, width);
  }
};

}  // namespace tandem
