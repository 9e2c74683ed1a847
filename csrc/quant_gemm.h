// Matmul with weights in a back end's own layout, of 16, 8 or 4 bits, and several matrices at once.
//
// Below 16 bits, each output's inputs are cut into groups that share a bfloat16 scale, and a weight
// is a signed integer times that scale.
#pragma once

#include <cmath>

#include "kernels.h"

namespace tandem {

constexpr int kGroup = 64;

// `count` matrices of `rows` outputs and `columns` inputs, `stride` bytes apart.
struct Packed {
  const char* data;
  int64_t stride;
  int count, rows, columns, bits;
};

// Which rows each matrix multiplies. `route` fills it.
struct Members {
  int* counts;  // [matrices]
  int* rows;    // [matrices, capacity], of the output, in no particular order
  int capacity;
};

// Each token has `per_token` rows of output. Without members, its row m is for matrix m.
struct PackedProduct {
  const Act* x;
  Packed weights;
  const Bf16* bias;
  Act* out;
  int tokens, per_token;
  int sharers;  // neighbouring rows of the output that have the same row of x
  Members members;

  HOST_DEVICE int size(int matrix) const {
    return members.counts ? members.counts[matrix] : tokens;
  }
  HOST_DEVICE int row(int matrix, int i) const {
    return members.counts ? members.rows[matrix * members.capacity + i] : i * per_token + matrix;
  }
  HOST_DEVICE const Act* input(int row) const {
    return x + int64_t{row / sharers} * weights.columns;
  }
};

HOST_DEVICE Bf16 nearest_bf16(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  return {static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

// One group of weights, of which `size` exist.
class Quantizer {
 public:
  // The largest weight lands at the longer, negative end of the integers. At 4 bits it often pays
  // to miss that end by a little, so the scale with the least squared error wins.
  HOST_DEVICE Quantizer(const Bf16* weights, int size, int bits)
      : weights_(weights), size_(size), end_(1 << (bits - 1)) {
    float extreme = 0, least_error = INFINITY;
    for (int i = 0; i < size; ++i) {
      if (fabsf(widen(weights[i])) > fabsf(extreme)) extreme = widen(weights[i]);
    }
    Bf16 best = scale = nearest_bf16(-extreme / end_);
    for (float end = 7; bits == 4 && end <= 10; end += 0.5f) {
      scale = nearest_bf16(-extreme / end);
      float error = 0;
      for (int i = 0; i < size; ++i) {
        const float gap = fmaf(-widen(scale), integer(i), widen(weights[i]));
        error = fmaf(gap, gap, error);
      }
      if (error < least_error) least_error = error, best = scale;
    }
    scale = best;
  }

  HOST_DEVICE float integer(int i) const {
    if (i >= size_ || widen(scale) == 0) return 0;
    const float nearest = rintf(widen(weights_[i]) / widen(scale));
    return nearest < -end_ ? -end_ : nearest < end_ ? nearest : end_ - 1;
  }

  Bf16 scale;

 private:
  const Bf16* weights_;
  int size_;
  float end_;
};

int64_t packed_bytes(int rows, int columns, int bits);
// `packed` holds zeros.
void pack_matrix(const Bf16* plain, int rows, int columns, int bits, char* packed);
void multiply_packed(const PackedProduct& p, Workspace workspace);

}  // namespace tandem
