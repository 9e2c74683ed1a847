// Counter-based random numbers. A random weight depends only on the seed and on its index in the
// whole tensor, and has the same bits on every device. So ranks that each generate a shard agree
// with one that generates all.
#pragma once

#include <cmath>

#include "kernels.h"

namespace tandem {

// SplitMix64's output function.
HOST_DEVICE uint64_t splitmix64(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebull;
  return x ^ (x >> 31);
}

constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15ull;

// A thread group fills one piece of one row. out[row][column] is the whole tensor's value number
// first + row * stride + column. Each is a sum of four uniform numbers, which is close to normal.
struct RandomWeights {
  static constexpr int64_t kPiece = 1 << 15;

  Bf16* out;
  int64_t columns, first, stride;
  uint64_t seed;
  float mean, deviation;

  HOST_DEVICE int64_t pieces() const { return (columns + kPiece - 1) / kPiece; }

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int64_t index) const {
    const int64_t row = index / pieces(), begin = index % pieces() * kPiece;
    const int64_t end = begin + kPiece < columns ? begin + kPiece : columns;
    const uint64_t key = splitmix64(seed);
    const float scale = deviation * (1.7320508f / 65536);  // the sum's variance is 65536^2 / 3
    for (int64_t column = begin + threads.rank; column < end; column += threads.size) {
      const uint64_t bits = splitmix64(key + kGoldenRatio * (first + row * stride + column + 1));
      int sum = -2 * 0xffff;
      for (int shift = 0; shift < 64; shift += 16) sum += (bits >> shift) & 0xffff;
      const float value = fmaf(static_cast<float>(sum), scale, mean);
      uint32_t word;
      memcpy(&word, &value, sizeof word);
      out[row * columns + column] = {static_cast<uint16_t>((word + 0x8000) >> 16)};
    }
  }
};

void random_weights(const RandomWeights& op, int rows);

}  // namespace tandem
