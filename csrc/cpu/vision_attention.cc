// Attention within frames, as two matmuls with an online softmax between them.
//
// Each lane of a vector is one query, and keys and values are broadcast. So the softmax never looks
// across lanes, and a query's result depends on nothing but its frame.
#include <cmath>
#include <vector>

#include "../vision.h"
#include "thread_pool.h"
#include "vec.h"

namespace tandem {
namespace {

constexpr int kVectors = 3, kRows = kRegisters / 4;  // the sums fill 3/4 of the registers
constexpr int kBand = kVectors * kLanes;             // queries
constexpr int kTaskQueries = 384;                    // they share each copy of some keys
constexpr int kKeys = 64;

// One number for each query of a band, which is the kBand queries that are computed together.
struct QueryVec {
  Vec at[kVectors];
};

// sums[r] += the sum over i of scalars[i * kRows + r] * lines[i]
__attribute__((always_inline)) inline void add_products(QueryVec (&sums)[kRows],
                                                        const float* scalars,
                                                        const QueryVec* vectors, int count) {
#pragma GCC unroll 2
  for (int i = 0; i < count; ++i) {
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const Vec scalar = splat(scalars[i * kRows + r]);
#pragma GCC unroll 3
      for (int v = 0; v < kVectors; ++v) {
        sums[r].at[v] = multiply_add(scalar, vectors[i].at[v], sums[r].at[v]);
      }
    }
  }
}

// Up to kKeys keys and their values, in the order in which `add_products` reads them.
struct Keys {
  int dim, count = 0;
  std::vector<float> keys, values;  // [kKeys / kRows, dim, kRows] and [dim / kRows, kKeys, kRows]

  explicit Keys(int dim) : dim(dim), keys(kKeys * dim), values(kKeys * dim) {}

  void read(const VisionAttentionParams& a, const FrameTile& tile, int first) {
    count = min_int(kKeys, tile.keys - first);
    for (int k = 0; k < ceil_div(count, kRows) * kRows; ++k) {
      const int patch = tile.first_key + first + min_int(k, count - 1);  // repeats keep the maximum
      const float *key = a.vector(patch, 1, tile.head), *value = a.vector(patch, 2, tile.head);
      float* own = &keys[k / kRows * kRows * dim + k % kRows];
      for (int d = 0; d < dim; ++d) own[d * kRows] = key[d];
      for (int d = 0; d < dim; d += kRows) {
        std::memcpy(&values[d * kKeys + k * kRows], value + d, sizeof(float) * kRows);
      }
    }
  }
};

class Band {
 public:
  Band(const VisionAttentionParams& a, int head, int first, int count)
      : head_(head), first_(first), count_(count), queries_(a.head_dim), out_(a.head_dim) {
    const float scale = 1 / std::sqrt(static_cast<float>(a.head_dim));
    for (int q = 0; q < count; ++q) {
      const float* query = a.vector(first + q, 0, head);
      for (int d = 0; d < a.head_dim; ++d) {
        queries_[d].at[q / kLanes][q % kLanes] = query[d] * scale;
      }
    }
    for (Vec& row_max : row_max_.at) row_max = splat(-INFINITY);
  }

  void add(const Keys& keys) {
    QueryVec weights[kKeys];
    const QueryVec correction = online_softmax(weights, keys.count, score(keys, weights));
    for (int d = 0; d < keys.dim; d += kRows) {
      QueryVec sums[kRows];
      each_sum([&](int r, int v) { sums[r].at[v] = out_[d + r].at[v] * correction.at[v]; });
      add_products(sums, &keys.values[d * kKeys], weights, keys.count);
      each_sum([&](int r, int v) { out_[d + r].at[v] = sums[r].at[v]; });
    }
  }

  void finish(const VisionAttentionParams& a) {
    for (QueryVec& values : out_) {
      for (int v = 0; v < kVectors; ++v) values.at[v] /= total_.at[v];
    }
    for (int q = 0; q < count_; ++q) {
      float* result = a.result(first_ + q, head_);
      for (int d = 0; d < a.head_dim; ++d) result[d] = out_[d].at[q / kLanes][q % kLanes];
    }
  }

 private:
  template <class Visit>
  __attribute__((always_inline)) static void each_sum(Visit visit) {
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i) visit(i / kVectors, i % kVectors);
  }

  // Returns the highest scores so far.
  QueryVec score(const Keys& keys, QueryVec* scores) const {
    QueryVec row_max = row_max_;
    for (int k = 0; k < keys.count; k += kRows) {
      QueryVec sums[kRows];
      each_sum([&](int r, int v) { sums[r].at[v] = Vec{}; });
      add_products(sums, &keys.keys[k * keys.dim], queries_.data(), keys.dim);
      each_sum([&](int r, int v) {
        scores[k + r].at[v] = sums[r].at[v];
        row_max.at[v] = sums[r].at[v] > row_max.at[v] ? sums[r].at[v] : row_max.at[v];
      });
    }
    return row_max;
  }

  // Turns scores into weights, and returns the factor for the sums so far.
  QueryVec online_softmax(QueryVec* scores, int count, const QueryVec& row_max) {
    QueryVec correction, total{};
    for (int k = 0; k < count; ++k) {
#pragma GCC unroll 3
      for (int v = 0; v < kVectors; ++v) {
        total.at[v] += scores[k].at[v] = weight(scores[k].at[v] - row_max.at[v]);
      }
    }
    for (int v = 0; v < kVectors; ++v) {
      correction.at[v] = weight(row_max_.at[v] - row_max.at[v]);
      total_.at[v] = multiply_add(total_.at[v], correction.at[v], total.at[v]);
    }
    row_max_ = row_max;
    return correction;
  }

  // The clamp is far below rounding error, and avoids denormal products, which are slow.
  static Vec weight(Vec gap) { return bounded_exponential(gap > splat(-50) ? gap : splat(-50)); }

  int head_, first_, count_;
  std::vector<QueryVec> queries_, out_;  // [head_dim]
  QueryVec row_max_, total_{};
};

void attend(const VisionAttentionParams& a, const FrameTile& tile) {
  std::vector<Band> bands;
  for (int q = 0; q < tile.queries; q += kBand) {
    bands.emplace_back(a, tile.head, tile.first_query + q, min_int(kBand, tile.queries - q));
  }
  Keys keys(a.head_dim);
  for (int first = 0; first < tile.keys; first += kKeys) {
    keys.read(a, tile, first);
    for (Band& band : bands) band.add(keys);
  }
  for (Band& band : bands) band.finish(a);
}

}  // namespace

void vision_attention(const VisionAttentionParams& a) {
  parallel_for(a.tiles(kTaskQueries), [&](int number) {
    const FrameTile tile = a.tile(number, kTaskQueries);
    if (tile.queries > 0) attend(a, tile);
  });
}

}  // namespace tandem
