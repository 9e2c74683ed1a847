// Bindings for the ops of vision.h.
#pragma once

#include "bind.h"
#include "vision.h"

namespace tandem::binding {

const PatchPosition* unpack_positions(const Tensor& positions, int patches) {
  return reinterpret_cast<const PatchPosition*>(data<int>("positions", positions, {patches, 4}));
}

int head_size(const Tensor& qkv, int heads) {
  REQUIRE(heads > 0 && size(qkv, 1) % (3 * 8 * heads) == 0)
      << size(qkv, 1) << " values for " << heads << " heads";
  return size(qkv, 1) / (3 * heads);
}

void patchify(Tensor pixels, Tensor positions, Tensor palette, int side, Tensor out, int patches) {
  const int width = size(out, 1);
  REQUIRE(0 < side && 3 * side * side <= width) << "no room for a patch of side " << side;
  tandem::patchify({data<uint8_t>("pixels", pixels, {1}), unpack_positions(positions, patches),
                    data<float>("palette", palette, {3, 256}),
                    data<Act>("out", out, {patches, width}), side, width},
                   patches);
}

void embed_positions(Tensor table, Tensor indices, Tensor weights, Tensor out, int patches) {
  const int taps = size(indices, 1), width = size(out, 1);
  tandem::embed_positions(
      {data<Bf16>("table", table, {1, width}), data<int>("indices", indices, {patches, taps}),
       data<float>("weights", weights, {patches, taps}), data<float>("out", out, {patches, width}),
       taps, width},
      patches);
}

void pool_patches(Optional<Tensor> residual, Tensor delta, int count, float scale,
                  Optional<Tensor> bias, Optional<Tensor> weight, Tensor out, int tokens) {
  const int width = size(out, 1), patches = tokens * count;
  REQUIRE(count > 0) << count << " patches a token";
  REQUIRE(bias.has_value() == weight.has_value()) << "give both a bias and a weight, or neither";
  tandem::pool_patches({data<float>("residual", residual, {patches, width}),
                        data<Act>("delta", delta, {patches, width}),
                        data<Bf16>("bias", bias, {width}), data<Bf16>("weight", weight, {width}),
                        data<float>("out", out, {tokens, width}), scale, count, width},
                       tokens);
}

void layer_norm(Optional<Tensor> residual, Optional<Tensor> delta, Tensor weight, Tensor bias,
                float eps, Tensor out, int rows) {
  const int width = size(out, 1);
  REQUIRE(residual.has_value() || delta.has_value()) << "nothing to normalize";
  tandem::layer_norm(
      {data<float>("residual", residual, {rows, width}), data<Act>("delta", delta, {rows, width}),
       data<Bf16>("weight", weight, {width}), data<Bf16>("bias", bias, {width}), eps,
       data<Act>("out", out, {rows, width}), width},
      rows);
}

void activate(Tensor x, int kind, int rows) {
  const int width = size(x, 1);
  REQUIRE(0 <= kind && kind < kActivations) << "activation " << kind;
  tandem::activate(data<Act>("x", x, {rows, width}), static_cast<Activation>(kind), width, rows);
}

VisionRopeParams unpack_vision_rope(const Tensor& qkv, int heads, const Tensor& positions,
                                    const Tensor& frequencies, int patches) {
  const int dim = head_size(qkv, heads);
  return {data<Act>("qkv", qkv, {patches, 3 * heads * dim}), unpack_positions(positions, patches),
          data<float>("frequencies", frequencies, {dim / 4}), heads, dim};
}

void vision_rope(Tensor qkv, int heads, Tensor positions, Tensor frequencies, int patches) {
  tandem::vision_rope(unpack_vision_rope(qkv, heads, positions, frequencies, patches), patches);
}

void vision_norm_rope(Tensor qkv, int heads, Tensor positions, Tensor frequencies, Tensor weights,
                      float eps, float query_scale, int patches) {
  const VisionRopeParams rope = unpack_vision_rope(qkv, heads, positions, frequencies, patches);
  tandem::vision_norm_rope(
      {rope, data<Bf16>("weights", weights, {2 * rope.head_dim}), eps, query_scale}, patches);
}

void vision_attention(Tensor qkv, int heads, Tensor starts, int frames, Tensor out, int patches) {
  const int dim = head_size(qkv, heads);
  REQUIRE(0 < frames && frames <= patches) << frames << " frames of " << patches << " patches";
  tandem::vision_attention(
      {data<Act>("qkv", qkv, {patches, 3 * heads * dim}), data<int>("starts", starts, {frames + 1}),
       data<Act>("out", out, {patches, heads * dim}), frames, patches, heads, dim});
}

}  // namespace tandem::binding

EXPORT(patchify, binding::patchify)
EXPORT(embed_positions, binding::embed_positions)
EXPORT(pool_patches, binding::pool_patches)
EXPORT(layer_norm, binding::layer_norm)
EXPORT(activate, binding::activate)
EXPORT(vision_rope, binding::vision_rope)
EXPORT(vision_norm_rope, binding::vision_norm_rope)
EXPORT(vision_attention, binding::vision_attention)
