// Bindings for the op of multimodal_merge.h.
#pragma once

#include "bind.h"
#include "multimodal_merge.h"

namespace tandem::binding {

MultimodalMerge unpack_merge(const Bytes& bound, const Tensor& cache, const Tensor& marks,
                             const Tensor& firsts, const Tensor& residual, int feature, int entries,
                             int tokens) {
  MultimodalMerge op{};
  op.step = unbind(bound, entries, tokens).step;
  op.entries = entries, op.feature = feature;
  op.width = size(residual, 1), op.cache_width = size(cache, 1);
  REQUIRE(feature < op.cache_width / op.width) << "the cache's rows have no feature " << feature;
  op.firsts = data<int>("firsts", firsts, {entries});
  op.marks = reinterpret_cast<const Mark*>(data<int>("marks", marks, {tokens, 4}));
  op.cache = data<Act>("cache", cache, {1, op.cache_width});
  op.residual = data<float>("residual", residual, {tokens, op.width});
  return op;
}

void multimodal_merge(Bytes bound, Tensor cache, Tensor marks, Tensor firsts, Tensor text_rows,
                      Tensor vision_rows, Optional<Tensor> last_keys, int pad_id, Tensor residual,
                      int entries, int tokens) {
  MultimodalMerge op = unpack_merge(bound, cache, marks, firsts, residual, 0, entries, tokens);
  op.text_rows = data<int>("text_rows", text_rows, {tokens});
  op.vision_rows = data<int>("vision_rows", vision_rows, {tokens});
  op.last_keys = data<int>("last_keys", last_keys, {tokens});
  op.pad_id = pad_id;
  tandem::multimodal_merge(op, tokens);
}

void add_deepstack(Bytes bound, Tensor cache, Tensor marks, Tensor firsts, int layer,
                   Tensor residual, int entries, int tokens) {
  REQUIRE(layer >= 0) << "layer " << layer;
  tandem::multimodal_merge(
      unpack_merge(bound, cache, marks, firsts, residual, 1 + layer, entries, tokens), tokens);
}

}  // namespace tandem::binding

EXPORT(multimodal_merge, binding::multimodal_merge)
EXPORT(add_deepstack, binding::add_deepstack)
