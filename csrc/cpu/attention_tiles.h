// Attention's two products, for a few rows at a time in registers. A row gets the bits that it
// would get alone.
#pragma once

#include <type_traits>

#include "vec.h"

namespace tandem {

// Calls work(first row, the number of rows as a type). Three rows of four sums leave four
// registers.
template <class Work>
void for_row_tiles(int rows, Work work) {
  int first = 0;
  for (; rows - first >= 3 && rows - first != 4; first += 3)
    work(first, std::integral_constant<int, 3>{});
  for (; rows - first >= 2; first += 2) work(first, std::integral_constant<int, 2>{});
  if (first < rows) work(first, std::integral_constant<int, 1>{});
}

// `sum_lanes` of each.
inline Quad sum_lanes_of_four(Vec first, Vec second, Vec third, Vec fourth) {
  const auto halve = [](Quad a, Quad b) {
    return Quad{a[0], a[1], b[0], b[1]} + Quad{a[2], a[3], b[2], b[3]};
  };
  const Quad a = halve(sum_quads(first), sum_quads(second)),
             b = halve(sum_quads(third), sum_quads(fourth));
  return Quad{a[0], a[2], b[0], b[2]} + Quad{a[1], a[3], b[1], b[3]};
}

// Both products prefetch as many floats from `next` as they read, unless it is null. In one burst
// those loads would hold up the arithmetic.
inline void prefetch(const float* next, int first, int count) {
  for (int i = 0; next && i < count; i += 16) __builtin_prefetch(next + first + i);
}

// scores[r][i] = the `dot` of query r and key i, which `IsAdded` to what is there.
template <bool IsAdded, int Rows>
inline void dot_keys(const float* const (&queries)[Rows], const float* keys, int count, int dim,
                     float* const (&scores)[Rows], const float* next = nullptr) {
  int first = 0;
  for (; first + 4 <= count; first += 4) {
    prefetch(next, first * dim, 4 * dim);
    Vec sums[Rows][4] = {};
#pragma GCC unroll 8
    for (int d = 0; d < dim; d += kLanes) {
      Vec own[Rows];
#pragma GCC unroll 3
      for (int r = 0; r < Rows; ++r) own[r] = load_once(queries[r] + d);
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        const Vec key = load_once(keys + (first + i) * dim + d);
#pragma GCC unroll 3
        for (int r = 0; r < Rows; ++r) sums[r][i] = multiply_add(own[r], key, sums[r][i]);
      }
    }
#pragma GCC unroll 3
    for (int r = 0; r < Rows; ++r) {
      Quad four = sum_lanes_of_four(sums[r][0], sums[r][1], sums[r][2], sums[r][3]), before;
      if (IsAdded) std::memcpy(&before, scores[r] + first, sizeof before), four += before;
      std::memcpy(scores[r] + first, &four, sizeof four);
    }
  }
  prefetch(next, first * dim, (count - first) * dim);
  for (; first < count; ++first) {
    for (int r = 0; r < Rows; ++r) {
      const float product = dot(queries[r], keys + first * dim, dim);
      scores[r][first] = IsAdded ? scores[r][first] + product : product;
    }
  }
}

// out[r] += the sum of weights[r][i] * values[i], in order. `dim` is a multiple of `Vectors`
// vectors.
template <int Vectors, int Rows>
inline void accumulate(const float* const (&weights)[Rows], const float* values, int count, int dim,
                       float* const (&out)[Rows], const float* next = nullptr) {
  for (int d = 0; d < dim; d += Vectors * kLanes) {
    Vec sums[Rows][Vectors];
#pragma GCC unroll 12
    for (int j = 0; j < Rows * Vectors; ++j) {
      sums[j / Vectors][j % Vectors] = load(out[j / Vectors] + d + j % Vectors * kLanes);
    }
    for (int i = 0; i < count; ++i) {
      prefetch(next, d * count + i * Vectors * kLanes, Vectors * kLanes);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        const Vec value = load_once(values + i * dim + d + v * kLanes);
#pragma GCC unroll 3
        for (int r = 0; r < Rows; ++r)
          sums[r][v] = multiply_add(splat(weights[r][i]), value, sums[r][v]);
      }
    }
#pragma GCC unroll 12
    for (int j = 0; j < Rows * Vectors; ++j) {
      store(out[j / Vectors] + d + j % Vectors * kLanes, sums[j / Vectors][j % Vectors]);
    }
  }
}

}  // namespace tandem
