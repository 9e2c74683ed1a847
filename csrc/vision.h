// The ops of a vision tower. Its rows are patches, and a frame's patches lie end to end.
#pragma once

#include <cmath>

#include "kernels.h"

namespace tandem {

// Mirrors ops.vision.ACTIVATIONS.
enum Activation : int { kGelu, kTanhGelu, kQuickGelu, kActivations };

// Both approximations are x * sigmoid(x * (linear + cubic * x^2)).
struct Gate {
  float linear, cubic;
};

HOST_DEVICE Gate gate_of(Activation kind) {
  return kind == kQuickGelu ? Gate{1.702f, 0} : Gate{1.59576912f, 1.59576912f * 0.044715f};
}

struct PatchPosition {
  int offset, pitch;  // in bytes: of the patch's first pixel, and from a line of pixels to the next
  int row, column;    // among its frame's patches
};

struct PatchifyParams {
  const uint8_t* pixels;  // RGB
  const PatchPosition* positions;
  const float* palette;  // [3, 256]
  Act* out;              // [patches, width]: red, green and blue squares, then zeros
  int side, width;

  HOST_DEVICE float value(const PatchPosition& position, int color, int y, int x) const {
    return palette[256 * color + pixels[position.offset + y * position.pitch + 3 * x + color]];
  }
};

// A patch's position embedding is a weighted sum of some rows of a table.
struct EmbedPositionsParams {
  const Bf16* table;     // [rows, width]
  const int* indices;    // [patches, taps]
  const float* weights;  // [patches, taps]
  float* out;            // [patches, width]
  int taps, width;

  HOST_DEVICE float value(int64_t patch, int i) const {
    float sum = 0;
    for (int64_t tap = patch * taps; tap < (patch + 1) * taps; ++tap) {
      sum += weights[tap] * to_float(table[int64_t{indices[tap]} * width + i]);
    }
    return sum;
  }
};

// out = (scale * the mean of a token's patches - bias) * weight. A patch is residual + delta.
struct PoolPatchesParams {
  const float* residual;      // may be null
  const Act* delta;           // [tokens * count, width]
  const Bf16 *bias, *weight;  // both or neither may be null
  float* out;                 // [tokens, width]
  float scale;
  int count, width;

  HOST_DEVICE float value(int64_t token, int i) const {
    float sum = 0;
    for (int64_t patch = token * count; patch < (token + 1) * count; ++patch) {
      sum += (residual ? residual[patch * width + i] : 0) + to_float(delta[patch * width + i]);
    }
    const float pooled = sum / count * scale;
    return bias ? (pooled - to_float(bias[i])) * to_float(weight[i]) : pooled;
  }
};

struct LayerNormParams {
  float* residual;  // this or `delta` may be null
  const Act* delta;
  const Bf16 *weight, *bias;
  float eps;
  Act* out;
  int width;
};

// 2D RoPE. Value i of a head pairs with value i + head_dim / 2: the first half of the pairs rotate
// by the patch's row, and the others by its column.
struct VisionRopeParams {
  Act* qkv;  // [patches, 3, heads, head_dim]
  const PatchPosition* positions;
  const float* frequencies;  // [head_dim / 4]
  int heads, head_dim;

  HOST_DEVICE float angle(const PatchPosition& position, int pair) const {
    const int each = head_dim / 4;
    return (pair < each ? position.row : position.column) * frequencies[pair % each];
  }
};

// An RMSNorm of each query, key and value, and then 2D RoPE in another layout: the first half of a
// head rotates by the column and the second by the row, and each has its pairs within itself.
struct VisionNormRopeParams {
  VisionRopeParams rope;
  const Bf16* weights;  // [2, head_dim], for queries and keys; values have none
  float eps, query_scale;

  HOST_DEVICE float angle(const PatchPosition& position, int pair) const {
    const int each = rope.head_dim / 4;
    return (pair < each ? position.column : position.row) * rope.frequencies[pair % each];
  }

  // `part` is 0, 1 or 2 for a query, key or value. `squares` is the sum over all of its head.
  template <class Round>
  HOST_DEVICE void apply(Act* head, int part, int pair, float squares, float cos, float sin,
                         Round round) const {
    const int dim = rope.head_dim, low = pair + (pair < dim / 4 ? 0 : dim / 4),
              high = low + dim / 4;
    const float scale = (part ? 1 : query_scale) / sqrtf(squares / dim + eps);
    float x = to_float(head[low]) * scale, y = to_float(head[high]) * scale;
    if (part < 2) {
      const float a = x * to_float(weights[part * dim + low]);
      const float b = y * to_float(weights[part * dim + high]);
      x = a * cos - b * sin, y = b * cos + a * sin;
    }
    head[low] = round(x), head[high] = round(y);
  }
};

// Some of a frame's queries, for one head.
struct FrameTile {
  int first_key, keys, head;
  int first_query, queries;  // none if `queries` is not positive
};

struct VisionAttentionParams {
  const Act* qkv;     // [patches, 3, heads, head_dim]
  const int* starts;  // [frames + 1]
  Act* out;           // [patches, heads, head_dim]
  int frames, patches, heads, head_dim;

  HOST_DEVICE int64_t stride() const { return 3 * heads * head_dim; }
  // `part` is 0, 1 or 2 for the query, key or value.
  HOST_DEVICE const Act* vector(int patch, int part, int head) const {
    return qkv + patch * stride() + (part * heads + head) * head_dim;
  }
  HOST_DEVICE Act* result(int64_t patch, int head) const {
    return out + (patch * heads + head) * head_dim;
  }

  // An upper bound. Neighbouring tiles read the same keys.
  HOST_DEVICE int tiles(int size) const { return (patches / size + frames) * heads; }

  HOST_DEVICE FrameTile tile(int number, int size) const {
    const int each = patches / size + frames, own = number % each;
    const auto first_tile = [&](int frame) { return starts[frame] / size + frame; };
    int low = 0, high = frames;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      (first_tile(middle) <= own ? low : high) = middle;
    }
    const int keys = starts[low + 1] - starts[low], skipped = (own - first_tile(low)) * size;
    return {starts[low], keys, number / each, starts[low] + skipped, min_int(size, keys - skipped)};
  }
};

void patchify(const PatchifyParams& params, int patches);
void embed_positions(const EmbedPositionsParams& params, int patches);
void pool_patches(const PoolPatchesParams& params, int tokens);
void layer_norm(const LayerNormParams& params, int rows);
void activate(Act* x, Activation kind, int width, int rows);
void vision_rope(const VisionRopeParams& params, int patches);
void vision_norm_rope(const VisionNormRopeParams& params, int patches);
void vision_attention(const VisionAttentionParams& params);

}  // namespace tandem
