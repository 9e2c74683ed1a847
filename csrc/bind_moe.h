// Bindings for the ops of packed.h and experts.h.
#pragma once

#include "bind.h"
#include "moe.h"

namespace tandem::binding {

int64_t packed_bytes(int rows, int columns, int bits) {
  REQUIRE(bits == 4 || bits == 8 || bits == 16) << bits << " bits";
  return tandem::packed_bytes(rows, columns, bits);
}

void pack_matrix(Tensor plain, int bits, Tensor packed, int index) {
  const int rows = size(plain, 0), columns = size(plain, 1);
  const int64_t stride = packed_bytes(rows, columns, bits);
  REQUIRE(index >= 0) << "matrix " << index;
  tandem::pack_matrix(data<Bf16>("plain", plain, {rows, columns}), rows, columns, bits,
                      data<char>("packed", packed, {index + 1, stride}) + index * stride);
}

Members members(const Tensor& counts, const Tensor& rows, int matrices, int tokens) {
  const int capacity = size(rows, 1);
  REQUIRE(tokens <= capacity) << tokens << " tokens for members of " << capacity;
  return {data<int>("counts", counts, {matrices}), data<int>("members", rows, {matrices, capacity}),
          capacity};
}

void multiply_packed(Tensor x, Tensor packed, int bits, Optional<Tensor> bias, Tensor out,
                     int tokens, Optional<Tensor> counts, Optional<Tensor> member_rows, int chosen,
                     int sharers, Tensor workspace, bool deterministic) {
  const int count = size(packed, 0), rows = size(out, 1), columns = size(x, 1);
  const int64_t stride = packed_bytes(rows, columns, bits);
  const int per_token = counts.has_value() ? chosen : count;
  REQUIRE(tokens > 0 && sharers > 0 && per_token % sharers == 0) << sharers << " sharers";
  tandem::multiply_packed(
      {data<Act>("x", x, {tokens * per_token / sharers, columns}),
       {data<char>("packed", packed, {count, stride}), stride, count, rows, columns, bits},
       data<Bf16>("bias", bias, {rows}),
       data<Act>("out", out, {tokens * per_token, rows}),
       tokens,
       per_token,
       sharers,
       counts.has_value() ? members(counts.value(), member_rows.value(), count, tokens)
                          : Members{}},
      scratch(workspace, deterministic));
}

void route(Tensor token_rows, Tensor logits, Optional<Tensor> bias, bool sigmoid, int groups,
           int kept_groups, Tensor shares, Tensor counts, Tensor member_rows, int tokens) {
  const int experts = size(counts, 0), chosen = size(shares, 1);
  REQUIRE(groups > 0 && experts % groups == 0 && chosen <= experts / groups * kept_groups)
      << chosen << " of " << experts << " experts from " << kept_groups << " of " << groups;
  tandem::route({data<int>("token_rows", token_rows, {tokens}),
                 data<float>("logits", logits, {tokens, 2 * experts}),
                 data<float>("bias", bias, {experts}), experts, chosen, groups, kept_groups,
                 sigmoid, data<float>("shares", shares, {tokens, chosen}),
                 members(counts, member_rows, experts, tokens)},
                tokens);
}

void mix(Tensor token_rows, Tensor results, Tensor shares, Tensor counts,
         Optional<double> least_total, float scale, bool adds, Tensor out, int tokens) {
  const int experts = size(counts, 0), chosen = size(shares, 1), width = size(out, 1);
  tandem::mix({data<int>("token_rows", token_rows, {tokens}),
               data<Act>("results", results, {tokens * chosen, width}),
               data<float>("shares", shares, {tokens, chosen}), experts, chosen, width,
               static_cast<float>(least_total.value_or(-1)), scale, adds,
               data<Act>("out", out, {tokens, width}), data<int>("counts", counts, {experts})},
              tokens);
}

}  // namespace tandem::binding

EXPORT(packed_bytes, binding::packed_bytes)
EXPORT(pack_matrix, binding::pack_matrix)
EXPORT(multiply_packed, binding::multiply_packed)
EXPORT(route, binding::route)
EXPORT(mix, binding::mix)
