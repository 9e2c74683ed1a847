// Bindings for the ops of vision.h.
#pragma once

#include "bind.h"
#include "vision.h"

namespace tandem::binding {

const Place* places_in(const Tensor& places, int patches) {
  return reinterpret_cast<const Place*>(data<int>("places", places, {patches, 4}));
}

int head_size(const Tensor& qkv, int heads) {
  REQUIRE(heads > 0 && size(qkv, 1) % (3 * 8 * heads) == 0)
      << size(qkv, 1) << " values for " << heads << " heads";
  return size(qkv, 1) / (3 * heads);
}

void cut_patches(Tensor pixels, Tensor places, Tensor palette, int side, Tensor out, int patches) {
  const int width = size(out, 1);
  REQUIRE(0 < side && 3 * side * side <= width) << "no room for a patch of side " << side;
  tandem::cut_patches({data<uint8_t>("pixels", pixels, {1}), places_in(places, patches),
                       data<float>("palette", palette, {3, 256}),
                       data<Act>("out", out, {patches, width}), side, width},
                      patches);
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

void rotate_patches(Tensor qkv, int heads, Tensor places, Tensor frequencies, int patches) {
  const int dim = head_size(qkv, heads);
  tandem::rotate_patches(
      {data<Act>("qkv", qkv, {patches, 3 * heads * dim}), places_in(places, patches),
       data<float>("frequencies", frequencies, {dim / 4}), heads, dim},
      patches);
}

void attend_frames(Tensor qkv, int heads, Tensor starts, int frames, Tensor out, int patches) {
  const int dim = head_size(qkv, heads);
  REQUIRE(0 < frames && frames <= patches) << frames << " frames of " << patches << " patches";
  tandem::attend_frames(
      {data<Act>("qkv", qkv, {patches, 3 * heads * dim}), data<int>("starts", starts, {frames + 1}),
       data<Act>("out", out, {patches, heads * dim}), frames, patches, heads, dim});
}

}  // namespace tandem::binding

EXPORT(cut_patches, binding::cut_patches)
EXPORT(layer_norm, binding::layer_norm)
EXPORT(activate, binding::activate)
EXPORT(rotate_patches, binding::rotate_patches)
EXPORT(attend_frames, binding::attend_frames)
