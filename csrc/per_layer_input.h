// The ops of per-layer embeddings, for both back ends. One thread group handles one token. The
// including file has defined `to_act`.
#pragma once

#include "kernels.h"
#include "norm.h"

namespace tandem {

// Adds the RMSNorm of any delta to the residual, and gives the sum as activations, with no norm.
struct AddNormed {
  AddNormedParams p;

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int64_t t) const {
    const int64_t start = t * p.width;
    const float scale = p.delta ? inverse_rms(threads, p.delta + start, p.eps, p.width) : 0;
    for (int i = threads.rank; i < p.width; i += threads.size) {
      float& x = p.residual[start + i];
      if (p.delta) x += to_float(p.delta[start + i]) * scale * to_float(p.weight[i]);
      p.out[start + i] = to_act(x);
    }
  }
};

// gates = activation(gates) * the token's input for one layer. That is the sum of the layer's parts
// of two vectors, over the root of 2: the normed projection, and the scaled row of the table.
struct GateLayerInput {
  GateLayerInputParams p;

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int64_t t) const {
    const int64_t id = p.ids[t];
    const Act* projected = p.projected + (t * p.layers + p.layer) * p.width;
    const Bf16* embedded = p.table + (id * p.layers + p.layer) * p.width;
    const float scale = inverse_rms(threads, projected, p.eps, p.width);
    for (int i = threads.rank; i < p.width; i += threads.size) {
      const float input = to_float(projected[i]) * scale * to_float(p.norm[i]) +
                          to_float(embedded[i]) * p.table_scale;
      Act& out = p.gates[t * p.width + i];
      const float gate = to_float(out);
      const float exponent = gate * (p.activation.slope + p.activation.cubic * gate * gate);
      out = to_act(gate / (1 + expf(-exponent)) * input * 0.70710678f);
    }
  }
};

}  // namespace tandem
