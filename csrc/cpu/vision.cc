// A vision tower's per-patch ops.
#include "../vision.h"

#include <cmath>
#include <vector>

#include "thread_pool.h"
#include "vec.h"

namespace tandem {
namespace {

// A task takes a run of rows, so that a thread reads memory in long stretches.
void each_row(int rows, const std::function<void(int64_t)>& visit) {
  constexpr int kRun = 16;
  parallel_for(ceil_div(rows, kRun), [&](int run) {
    for (int row = run * kRun; row < min_int(rows, (run + 1) * kRun); ++row) visit(row);
  });
}

template <class Params>
void fill_rows(const Params& params, int rows) {
  each_row(rows, [&](int64_t row) {
    for (int i = 0; i < params.width; ++i)
      params.out[row * params.width + i] = params.value(row, i);
  });
}

// The cosine and sine of each of a patch's pairs.
struct Rotations {
  std::vector<float> cos, sin;

  template <class Params>
  Rotations(const Params& params, const PatchPosition& position, int pairs)
      : cos(pairs), sin(pairs) {
    for (int i = 0; i < pairs; ++i) {
      const float angle = params.angle(position, i);
      cos[i] = std::cos(angle), sin[i] = std::sin(angle);
    }
  }
};

}  // namespace

void patchify(const PatchifyParams& params, int patches) {
  each_row(patches, [&](int64_t patch) {
    float *out = params.out + patch * params.width, *end = out + params.width;
    for (int line = 0; line < 3 * params.side; ++line) {
      const int color = line / params.side, y = line % params.side;
      for (int x = 0; x < params.side; ++x) {
        *out++ = params.value(params.positions[patch], color, y, x);
      }
    }
    while (out < end) *out++ = 0;
  });
}

void embed_positions(const EmbedPositionsParams& params, int patches) {
  fill_rows(params, patches);
}

void pool_patches(const PoolPatchesParams& params, int tokens) { fill_rows(params, tokens); }

void layer_norm(const LayerNormParams& params, int rows) {
  const int width = params.width;
  each_row(rows, [&](int64_t row) {
    float* residual = params.residual ? params.residual + row * width : nullptr;
    const float* delta = params.delta ? params.delta + row * width : nullptr;
    for (int i = 0; residual && delta && i < width; ++i) residual[i] += delta[i];
    const float* x = residual ? residual : delta;
    Vec sums{};
    for (int i = 0; i < width; i += kLanes) sums += load(x + i, width - i);
    const float mean = sum_lanes(sums) / width;
    float* out = params.out + row * width;
    for (int i = 0; i < width; ++i) out[i] = x[i] - mean;
    const float scale = 1 / std::sqrt(dot(out, out, width) / width + params.eps);
    for (int i = 0; i < width; ++i) {
      out[i] = out[i] * scale * to_float(params.weight[i]) + to_float(params.bias[i]);
    }
  });
}

void activate(float* all, Activation kind, int width, int rows) {
  each_row(rows, [=](int64_t row) {
    float* x = all + row * width;
    if (kind == kGelu) {
      for (int i = 0; i < width; ++i) x[i] *= 0.5f * std::erfc(-0.70710678f * x[i]);
      return;
    }
    const Gate gate = gate_of(kind);
    for (int i = 0; i < width; i += kLanes) {
      const Vec v = load(x + i, width - i);
      // The bound avoids denormal results, on which the next matmul would be slow.
      const Vec power = v * multiply_add(v * v, splat(-gate.cubic), splat(-gate.linear));
      store(x + i, v / (1 + exponential(power > splat(40) ? splat(40) : power)), width - i);
    }
  });
}

void vision_rope(const VisionRopeParams& params, int patches) {
  const int pairs = params.head_dim / 2;
  each_row(patches, [&](int64_t patch) {
    const auto [cos, sin] = Rotations(params, params.positions[patch], pairs);
    for (int h = 0; h < 2 * params.heads; ++h) {
      float* head = params.qkv + (patch * 3 * params.heads + h) * params.head_dim;
      for (int i = 0; i < pairs; ++i) {
        const float x = head[i], y = head[i + pairs];
        head[i] = x * cos[i] - y * sin[i];
        head[i + pairs] = y * cos[i] + x * sin[i];
      }
    }
  });
}

void vision_norm_rope(const VisionNormRopeParams& params, int patches) {
  const int heads = params.rope.heads, dim = params.rope.head_dim;
  each_row(patches, [&](int64_t patch) {
    const auto [cos, sin] = Rotations(params, params.rope.positions[patch], dim / 2);
    for (int h = 0; h < 3 * heads; ++h) {
      float* head = params.rope.qkv + (patch * 3 * heads + h) * dim;
      const float squares = dot(head, head, dim);
      for (int i = 0; i < dim / 2; ++i) {
        params.apply(head, h / heads, i, squares, cos[i], sin[i], [](float x) { return x; });
      }
    }
  });
}

}  // namespace tandem
