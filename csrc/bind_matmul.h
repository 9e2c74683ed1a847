// Bindings for the matmul in bfloat16, and for the ops that may take it over.
#pragma once

#include "bind.h"
#include "bind_quant_gemm.h"

namespace tandem::binding {

// Those of a folded norm, as ops.matmul.TokenScales has them.
TokenScales unpack_scales(const Optional<Tensor>& squares, int width, float eps, int tokens) {
  if (!squares.has_value()) return {};
  const int groups = ceil_div(width, kSquaresColumns);
  return {data<float>("squares", squares, {tokens, groups}), width, 1.f / width, eps};
}

Product unpack_product(const Tensor& x, const Tensor& weight, int rows, int tokens) {
  const int columns = size(x, 1);
  return {data<Act>("x", x, {tokens, columns}), matrix(weight, rows, columns), tokens};
}

void matmul(Tensor x, Tensor weight, Optional<Tensor> bias, Tensor out, int tokens,
            Tensor workspace, bool deterministic) {
  const int rows = size(out, 1), columns = size(x, 1);
  const bool out_is_float = out.dtype() == dtype_of<float>();
  void* target = out_is_float ? static_cast<void*>(data<float>("out", out, {tokens, rows}))
                              : data<Act>("out", out, {tokens, rows});
  REQUIRE(!bias.has_value() || out.dtype() == dtype_of<Act>()) << "logits take no bias";
  tandem::matmul(data<Act>("x", x, {tokens, columns}), matrix(weight, rows, columns),
                 data<Bf16>("bias", bias, {rows}), target, out_is_float, tokens,
                 unpack_workspace(workspace, deterministic));
}

void swiglu(Tensor gate_up, Optional<Tensor> squares, int norm_width, float eps, Bytes activation,
            Tensor out, int tokens) {
  const int width = size(out, 1);
  tandem::swiglu(data<Act>("gate_up", gate_up, {tokens, 2 * width}),
                 unpack_scales(squares, norm_width, eps, tokens), unpack_activation(activation),
                 data<Act>("out", out, {tokens, width}), width, tokens);
}

void gated_matmul(Tensor x, Tensor weight, Optional<Tensor> bias, Optional<Tensor> squares,
                  int norm_width, float eps, Bytes activation, Tensor halves, Tensor out,
                  int tokens, Tensor workspace, bool deterministic) {
  const int width = size(out, 1);
  REQUIRE(!bias.has_value() || !squares.has_value()) << "a folded norm would scale the bias";
  if (!bias.has_value() &&
      try_gated_gemm(unpack_product(x, weight, 2 * width, tokens),
                     unpack_scales(squares, norm_width, eps, tokens), unpack_activation(activation),
                     data<Act>("out", out, {tokens, width}), deterministic)) {
    return;
  }
  matmul(x, weight, bias, halves, tokens, workspace, deterministic);
  swiglu(halves, squares, norm_width, eps, activation, out, tokens);
}

void fold_norm(Optional<Tensor> x, Optional<Tensor> matrix, Tensor residual, Optional<Tensor> delta,
               Tensor weight, float eps, Tensor out, float offset, Tensor squares, int tokens,
               Tensor workspace, bool deterministic) {
  const int width = size(out, 1);
  const FoldedNorm fold{
      unpack_norm(residual, delta, weight, eps, offset, {}, {}, width, tokens),
      data<Act>("out", out, {tokens, width}),
      data<float>("squares", squares, {tokens, ceil_div(width, kSquaresColumns)})};
  if (x.has_value()) {
    REQUIRE(matrix.has_value() && delta.has_value()) << "x needs a matrix and a delta";
    if (try_residual_gemm(unpack_product(*x, *matrix, width, tokens), fold, deterministic)) return;
    matmul(*x, *matrix, {}, *delta, tokens, workspace, deterministic);
  }
  tandem::fold_norm(fold, width, tokens);
}

}  // namespace tandem::binding

EXPORT(matmul, binding::matmul)
EXPORT(swiglu, binding::swiglu)
EXPORT(gated_matmul, binding::gated_matmul)
EXPORT(fold_norm, binding::fold_norm)
