// Clamps activations, for both back ends. One thread group handles one row.
#pragma once

#include "kernels.h"

namespace tandem {

struct Clamp {
  ClampParams p;

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int64_t row) const {
    const float low = to_float(p.bounds[0]), high = to_float(p.bounds[1]);
    for (int i = threads.rank; i < p.width; i += threads.size) {
      const float x = to_float(p.x[row * p.width + i]), raised = x < low ? low : x;  // keeps a NaN
      p.out[row * p.out_width + i] = to_act(raised > high ? high : raised);
    }
  }
};

}  // namespace tandem
