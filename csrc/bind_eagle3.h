// Bindings for the ops of eagle3.h.
#pragma once

#include "bind.h"

namespace tandem::binding {

void capture_residual(Tensor residual, Optional<Tensor> weight, float eps, Tensor out, int part,
                      int tokens) {
  const int width = size(residual, 1), parts = size(out, 1) / width;
  REQUIRE(0 <= part && part < parts) << "part " << part << " of " << parts;
  tandem::capture_residual(
      {data<float>("residual", residual, {tokens, width}), data<Bf16>("weight", weight, {width}),
       eps, data<Act>("out", out, {tokens, parts * width}) + part * width, width, parts * width},
      tokens);
}

void eagle3_inputs(Tensor residual, Tensor previous, Tensor embedding_weight, Tensor hidden_weight,
                   float eps, bool norm_before_residual, Tensor out, int tokens) {
  const int width = size(residual, 1);
  tandem::eagle3_inputs({data<float>("residual", residual, {tokens, width}),
                         data<Act>("previous", previous, {tokens, width}),
                         data<Bf16>("embedding_weight", embedding_weight, {width}),
                         data<Bf16>("hidden_weight", hidden_weight, {width}), eps,
                         norm_before_residual, data<Act>("out", out, {tokens, 2 * width}), width},
                        tokens);
}

}  // namespace tandem::binding

EXPORT(capture_residual, binding::capture_residual)
EXPORT(eagle3_inputs, binding::eagle3_inputs)
