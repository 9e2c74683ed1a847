// Bindings for the ops of quant_gemm.h.
#pragma once

#include "bind.h"
#include "quant_gemm.h"

namespace tandem::binding {

int64_t quant_weight_bytes(int rows, int columns, int bits) {
  REQUIRE(bits == 4 || bits == 8 || bits == 16) << bits << " bits";
  return tandem::quant_weight_bytes(rows, columns, bits);
}

void quantize_weight(Tensor plain, int bits, Tensor quantized, int index) {
  const int rows = size(plain, 0), columns = size(plain, 1);
  const int64_t stride = quant_weight_bytes(rows, columns, bits);
  REQUIRE(index >= 0) << "matrix " << index;
  tandem::quantize_weight(data<Bf16>("plain", plain, {rows, columns}), rows, columns, bits,
                          data<char>("quantized", quantized, {index + 1, stride}) + index * stride);
}

ExpertRows unpack_expert_rows(const Tensor& counts, const Tensor& rows, int matrices, int tokens) {
  const int capacity = size(rows, 1);
  REQUIRE(tokens <= capacity) << tokens << " tokens for expert_rows of " << capacity;
  return {data<int>("counts", counts, {matrices}),
          data<int>("expert_rows", rows, {matrices, capacity}), capacity};
}

void quant_gemm(Tensor x, Tensor quantized, int bits, Optional<Tensor> bias, Tensor out, int tokens,
                Optional<Tensor> counts, Optional<Tensor> row_lists, int top_k, int rows_per_input,
                Tensor workspace, bool deterministic) {
  const int count = size(quantized, 0), rows = size(out, 1), columns = size(x, 1);
  const int64_t stride = quant_weight_bytes(rows, columns, bits);
  const int per_token = counts.has_value() ? top_k : count;
  REQUIRE(tokens > 0 && rows_per_input > 0 && per_token % rows_per_input == 0)
      << rows_per_input << " rows per input";
  tandem::quant_gemm(
      {data<Act>("x", x, {tokens * per_token / rows_per_input, columns}),
       {data<char>("quantized", quantized, {count, stride}), stride, count, rows, columns, bits},
       data<Bf16>("bias", bias, {rows}),
       data<Act>("out", out, {tokens * per_token, rows}),
       tokens,
       per_token,
       rows_per_input,
       counts.has_value() ? unpack_expert_rows(counts.value(), row_lists.value(), count, tokens)
                          : ExpertRows{}},
      unpack_workspace(workspace, deterministic));
}

}  // namespace tandem::binding

EXPORT(quant_weight_bytes, binding::quant_weight_bytes)
EXPORT(quantize_weight, binding::quantize_weight)
EXPORT(quant_gemm, binding::quant_gemm)
