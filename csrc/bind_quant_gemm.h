// Bindings for the ops of quant_gemm.h and round_weight.h.
#pragma once

#include "bind.h"
#include "round_weight.h"

namespace tandem::binding {

QuantFormat unpack_format(int element, int group_size) {
  const QuantFormat format{static_cast<Element>(element), group_size};
  REQUIRE(0 <= element && format.element <= Element::kFp4 && format.is_supported())
      << "element " << element << " in groups of " << group_size;
  return format;
}

MatrixShape unpack_shape(int element, int group_size, int rows, int columns, bool is_gated) {
  REQUIRE(rows > 0 && columns > 0 && !(is_gated && rows % 2)) << rows << " x " << columns;
  return {unpack_format(element, group_size), rows, columns, is_gated};
}

PlainWeight unpack_plain(const MatrixShape& shape, const Tensor& codes,
                         const Optional<Tensor>& scales, const Optional<Tensor>& zeros,
                         const Optional<Tensor>& row_scales) {
  const int rows = shape.rows, groups = shape.format.groups(shape.columns);
  const bool is_bf16 = shape.format.element == Element::kBf16;
  REQUIRE(scales.has_value() == (groups > 0)) << "scales go with groups";
  REQUIRE(zeros.has_value() == shape.format.is_integer()) << "zeros go with integers";
  REQUIRE(!(is_bf16 && row_scales.has_value())) << "bfloat16 has no row_scales";
  return {is_bf16 ? static_cast<void*>(data<Bf16>("codes", codes, {rows, shape.columns}))
                  : data<char>("codes", codes, {rows, shape.columns}),
          data<float>("scales", scales, {rows, groups}),
          data<float>("zeros", zeros, {rows, groups}),
          data<float>("row_scales", row_scales, {rows})};
}

int64_t quant_weight_bytes(int element, int group_size, int rows, int columns, bool is_gated) {
  return tandem::quant_weight_bytes(unpack_shape(element, group_size, rows, columns, is_gated));
}

int64_t quant_scratch_bytes(int element, int group_size, int rows, int columns, bool is_gated,
                            bool is_reordered, int input_rows, int output_rows) {
  return tandem::quant_scratch_bytes(unpack_shape(element, group_size, rows, columns, is_gated),
                                     is_reordered, input_rows, output_rows);
}

void round_weight(Tensor weight, int element, int group_size, Tensor codes, Optional<Tensor> scales,
                  Optional<Tensor> zeros, Optional<Tensor> row_scales,
                  Optional<Tensor> importance) {
  const MatrixShape shape = unpack_shape(element, group_size, size(weight, 0), size(weight, 1), 0);
  const bool is_fp8 = shape.format.element == Element::kFp8 && !group_size;
  REQUIRE(is_fp8 || shape.format.is_integer()) << "no rounding to element " << element;
  REQUIRE(row_scales.has_value() == is_fp8) << "row_scales go with FP8";
  tandem::round_weight({data<Bf16>("weight", weight, {shape.rows, shape.columns}),
                        data<float>("importance", importance, {shape.columns}), shape.columns,
                        shape.format, unpack_plain(shape, codes, scales, zeros, row_scales)},
                       shape.rows);
}

void measure_columns(Tensor weight, Tensor out) {
  const int rows = size(weight, 0), columns = size(weight, 1);
  float* squares = data<float>("out", out, {2, columns});
  tandem::measure_columns(
      {data<Bf16>("weight", weight, {rows, columns}), rows, columns, squares, squares + columns});
}

void pack_weight(Tensor codes, Optional<Tensor> scales, Optional<Tensor> zeros,
                 Optional<Tensor> row_scales, int element, int group_size, int rows, int columns,
                 bool is_gated, Tensor packed, int index) {
  const MatrixShape shape = unpack_shape(element, group_size, rows, columns, is_gated);
  const int64_t stride = tandem::quant_weight_bytes(shape);
  REQUIRE(index >= 0) << "matrix " << index;
  tandem::pack_weight(unpack_plain(shape, codes, scales, zeros, row_scales), shape,
                      data<char>("packed", packed, {index + 1, stride}) + index * stride);
}

ExpertRows unpack_expert_rows(const Tensor& counts, const Tensor& rows, const Tensor& finished,
                              int matrices, int tokens, bool is_reused) {
  const int capacity = size(rows, 1);
  REQUIRE(tokens <= capacity) << tokens << " tokens for expert_rows of " << capacity;
  return {data<int>("counts", counts, {matrices}),
          data<int>("expert_rows", rows, {matrices, capacity}),
          data<int>("finished", finished, {matrices}),
          capacity,
          is_reused,
          matrices};
}

GatedActivation unpack_activation(const Bytes& packed) {
  GatedActivation activation;
  REQUIRE(packed.size() == sizeof activation) << "not a gated activation";
  std::memcpy(&activation, packed.data(), sizeof activation);
  return activation;
}

ResidualNorm unpack_norm(const Tensor& residual, const Optional<Tensor>& delta,
                         const Tensor& weight, float eps, float offset,
                         const Optional<Tensor>& delta_weight, const Optional<Tensor>& scalar,
                         int width, int tokens) {
  REQUIRE(delta.has_value() || !delta_weight.has_value()) << "delta_weight needs a delta";
  REQUIRE(delta_weight.has_value() || !scalar.has_value()) << "scalar needs a delta_weight";
  return {data<float>("residual", residual, {tokens, width}),
          data<Act>("delta", delta, {tokens, width}),
          data<Bf16>("weight", weight, {width}),
          eps,
          offset,
          data<Bf16>("delta_weight", delta_weight, {width}),
          data<Bf16>("scalar", scalar, {1})};
}

QuantGemmParams unpack_gemm(const Tensor& x, const Optional<Tensor>& input_scales,
                            const Tensor& packed, const MatrixShape& shape,
                            const Optional<Tensor>& input_order, const Bytes& activation,
                            bool has_scale_blocks, const Optional<Tensor>& bias, const Tensor& out,
                            int tokens, int per_token, int rows_per_input,
                            const Optional<Tensor>& scratch) {
  const int count = size(packed, 0), rows = shape.rows, columns = shape.columns;
  const int spare = shape.format.element == Element::kBf16 ? size(x, 1) - columns : 0;
  const int width = input_order.has_value() || (spare > 0 && spare % 8 == 0) ? size(x, 1) : columns;
  REQUIRE(tokens > 0 && rows_per_input > 0 && per_token % rows_per_input == 0)
      << rows_per_input << " rows per input";
  const int output_rows = tokens * per_token, input_rows = output_rows / rows_per_input;
  const int64_t stride = tandem::quant_weight_bytes(shape);
  const int64_t scratch_bytes =
      tandem::quant_scratch_bytes(shape, input_order.has_value(), input_rows, output_rows);
  REQUIRE(scratch.has_value() || !scratch_bytes) << "no scratch of " << scratch_bytes << " bytes";
  const bool is_rounded = input_scales.has_value();
  REQUIRE(!is_rounded ||
          (has_fp8_inputs() && shape.format.element == Element::kFp8 && !input_order.has_value()))
      << "these weights take no FP8 inputs";
  return {is_rounded
              ? reinterpret_cast<Act*>(data<char>("x", x, {input_rows, fp8_row_bytes(width)}))
              : data<Act>("x", x, {input_rows, width}),
          width,
          data<int>("input_order", input_order, {count, columns}),
          QuantWeights{shape, data<char>("packed", packed, {count, stride}), stride, count,
                       has_scale_blocks},
          data<Bf16>("bias", bias, {rows}),
          data<Act>("out", out, {output_rows, shape.outputs()}),
          tokens,
          per_token,
          rows_per_input,
          ExpertRows{},
          data<char>("scratch", scratch, {scratch_bytes}),
          unpack_activation(activation),
          data<float>("input_scales", input_scales, {input_rows})};
}

void quant_gemm(Tensor x, Optional<Tensor> input_scales, Tensor packed, int element, int group_size,
                int rows, int columns, bool is_gated, Optional<Tensor> input_order,
                Bytes activation, bool has_scale_blocks, Optional<Tensor> bias, Tensor out,
                int tokens, Optional<Tensor> counts, Optional<Tensor> row_lists,
                Optional<Tensor> finished, int experts, int top_k, int rows_per_input,
                bool is_reused, Optional<Tensor> scratch, Tensor workspace, bool deterministic) {
  const MatrixShape shape = unpack_shape(element, group_size, rows, columns, is_gated);
  const int count = size(packed, 0), per_token = counts.has_value() ? top_k : count;
  QuantGemmParams p =
      unpack_gemm(x, input_scales, packed, shape, input_order, activation, has_scale_blocks, bias,
                  out, tokens, per_token, rows_per_input, scratch);
  if (counts.has_value()) {
    p.bias = data<Bf16>("bias", bias, {count * rows});
    p.expert_rows = unpack_expert_rows(counts.value(), row_lists.value(), finished.value(), count,
                                       tokens, is_reused);
    p.expert_rows.experts = experts;
  }
  tandem::quant_gemm(p, unpack_workspace(workspace, deterministic));
}

void norm_quant_gemm(Tensor residual, Optional<Tensor> delta, Tensor weight, float eps, Tensor x,
                     float offset, Optional<Tensor> delta_weight, Optional<Tensor> scalar,
                     Tensor packed, int element, int group_size, int rows, int columns,
                     bool is_gated, Optional<Tensor> input_order, Bytes activation,
                     bool has_scale_blocks, Optional<Tensor> bias, Tensor out, int tokens,
                     Optional<Tensor> scratch, Tensor workspace, bool deterministic) {
  REQUIRE(size(packed, 0) == 1) << size(packed, 0) << " matrices after a norm";
  const MatrixShape shape = unpack_shape(element, group_size, rows, columns, is_gated);
  const QuantGemmParams p = unpack_gemm(x, {}, packed, shape, input_order, activation,
                                        has_scale_blocks, bias, out, tokens, 1, 1, scratch);
  tandem::norm_quant_gemm(
      unpack_norm(residual, delta, weight, eps, offset, delta_weight, scalar, p.width, tokens), p,
      unpack_workspace(workspace, deterministic));
}

#ifdef TANDEM_CUDA
void round_to_fp8(Tensor x, Tensor codes, Tensor scales, int rows) {
  const int columns = size(x, 1);
  REQUIRE(has_fp8_inputs() && rows > 0) << "cannot round " << rows << " rows to FP8";
  tandem::round_to_fp8(data<Act>("x", x, {rows, columns}), rows, columns,
                       data<char>("codes", codes, {rows, fp8_row_bytes(columns)}),
                       data<float>("scales", scales, {rows}));
}
#endif

}  // namespace tandem::binding

EXPORT(quant_weight_bytes, binding::quant_weight_bytes)
EXPORT(quant_scratch_bytes, binding::quant_scratch_bytes)
EXPORT(has_fp8_inputs, tandem::has_fp8_inputs)
EXPORT(round_weight, binding::round_weight)
EXPORT(measure_columns, binding::measure_columns)
EXPORT(pack_weight, binding::pack_weight)
EXPORT(quant_gemm, binding::quant_gemm)
EXPORT(norm_quant_gemm, binding::norm_quant_gemm)
#ifdef TANDEM_CUDA
EXPORT(round_to_fp8, binding::round_to_fp8)
#endif
