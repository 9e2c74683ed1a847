// A vision tower's ops that treat each patch by itself.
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
    for (int row = run * kRun; row < least(rows, (run + 1) * kRun); ++row) visit(row);
  });
}

}  // namespace

void cut_patches(const Cutting& job, int patches) {
  each_row(patches, [&](int64_t patch) {
    float *out = job.out + patch * job.width, *end = out + job.width;
    for (int line = 0; line < 3 * job.side; ++line) {
      const int color = line / job.side, y = line % job.side;
      for (int x = 0; x < job.side; ++x) *out++ = job.value(job.places[patch], color, y, x);
    }
    while (out < end) *out++ = 0;
  });
}

void layer_norm(const LayerNorm& job, int rows) {
  const int width = job.width;
  each_row(rows, [&](int64_t row) {
    float* residual = job.residual ? job.residual + row * width : nullptr;
    const float* delta = job.delta ? job.delta + row * width : nullptr;
    for (int i = 0; residual && delta && i < width; ++i) residual[i] += delta[i];
    const float* x = residual ? residual : delta;
    Vec sums{};
    for (int i = 0; i < width; i += kLanes) sums += load(x + i, width - i);
    const float mean = sum_lanes(sums) / width;
    float* out = job.out + row * width;
    for (int i = 0; i < width; ++i) out[i] = x[i] - mean;
    const float scale = 1 / std::sqrt(dot(out, out, width) / width + job.eps);
    for (int i = 0; i < width; ++i) {
      out[i] = out[i] * scale * widen(job.weight[i]) + widen(job.bias[i]);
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
      // The bound keeps results normal: the next matmul would be slow on any that are not.
      const Vec power = v * multiply_add(v * v, splat(-gate.cubic), splat(-gate.linear));
      store(x + i, v / (1 + exponential(power > splat(40) ? splat(40) : power)), width - i);
    }
  });
}

void rotate_patches(const PatchRotation& job, int patches) {
  const int pairs = job.head_dim / 2;
  each_row(patches, [&](int64_t patch) {
    std::vector<float> cos(pairs), sin(pairs);
    for (int i = 0; i < pairs; ++i) {
      const float angle = job.angle(job.places[patch], i);
      cos[i] = std::cos(angle), sin[i] = std::sin(angle);
    }
    for (int h = 0; h < 2 * job.heads; ++h) {
      float* head = job.qkv + (patch * 3 * job.heads + h) * job.head_dim;
      for (int i = 0; i < pairs; ++i) {
        const float x = head[i], y = head[i + pairs];
        head[i] = x * cos[i] - y * sin[i];
        head[i + pairs] = y * cos[i] + x * sin[i];
      }
    }
  });
}

}  // namespace tandem
