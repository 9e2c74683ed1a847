// The binding for the op of multimodal_merge.h.
#pragma once

#include "bind.h"
#include "multimodal_merge.h"

namespace tandem::binding {

void multimodal_merge(Bytes bound, Tensor cache, Tensor marks, Tensor firsts, Tensor text_rows,
                      Tensor vision_rows, Optional<Tensor> last_keys, Tensor residual, int entries,
                      int tokens) {
  const int width = size(residual, 1), cache_width = size(cache, 1);
  REQUIRE(width <= cache_width) << "the cache's rows have only " << cache_width << " values";
  tandem::multimodal_merge(
      {unbind(bound, entries, tokens).step, entries, data<int>("firsts", firsts, {entries}),
       reinterpret_cast<const Mark*>(data<int>("marks", marks, {tokens, 4})),
       data<Act>("cache", cache, {1, cache_width}),
       data<float>("residual", residual, {tokens, width}), width, cache_width,
       data<int>("text_rows", text_rows, {tokens}), data<int>("vision_rows", vision_rows, {tokens}),
       data<int>("last_keys", last_keys, {tokens})},
      tokens);
}

}  // namespace tandem::binding

EXPORT(multimodal_merge, binding::multimodal_merge)
