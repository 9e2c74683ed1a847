// What an EAGLE-3 head needs besides the ops of the decoder and of mtp.h, for both back ends. One
// thread group handles one packed token. The including file has defined `to_act`.
#pragma once

#include "kernels.h"
#include "norm.h"

namespace tandem {

// Copies the target's residual stream into its columns of the head's input.
struct CaptureResidual {
  CaptureResidualParams p;

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int64_t t) const {
    const float* from = p.residual + t * p.width;
    Act* to = p.out + t * p.out_width;
    if (p.weight) return normalize(threads, from, p.weight, p.eps, to, p.width);
    for (int i = threads.rank; i < p.width; i += threads.size) to[i] = to_act(from[i]);
  }
};

// The residual has the token's embedding before, and the state that the layer adds to after. Each
// thread writes only the values that it has read.
struct Eagle3Inputs {
  Eagle3InputsParams p;

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int64_t t) const {
    float* residual = p.residual + t * p.width;
    const Act* previous = p.previous + t * p.width;
    Act *left = p.out + 2 * t * p.width, *right = left + p.width;
    normalize(threads, residual, p.embedding_weight, p.eps, left, p.width);
    normalize(threads, previous, p.hidden_weight, p.eps, right, p.width);
    const Act* start = p.norm_before_residual ? right : previous;
    for (int i = threads.rank; i < p.width; i += threads.size) residual[i] = to_float(start[i]);
  }
};

}  // namespace tandem
