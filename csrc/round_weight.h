// Rounds a bfloat16 matrix to codes and scales, for --quantization. Written once for both back
// ends, which give the same bits.
#pragma once

#include "fp8.h"
#include "quant_gemm.h"

namespace tandem {

// A product that is rounded before anything is added to it. nvcc would fuse the two.
HOST_DEVICE float unfused_product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

// Unlike fminf, fmaxf and rintf, these two are vectorized for every CPU. A NaN becomes `low`.
HOST_DEVICE float clamp_float(float x, float low, float high) {
  x = x > low ? x : low;
  return x < high ? x : high;
}
HOST_DEVICE float round_to_whole(float x) { return x + 0x1.8p23f - 0x1.8p23f; }  // below 2^22

// What rounding to E4M3's four significant bits takes from x, by Veltkamp's splitting.
HOST_DEVICE float error_in_four_bits(float x) {
  const float large = unfused_product(x, 0x1p20f + 1);
  return x - (large - (large - x));
}

// Chooses one group's scale and zero point, for the least sum of importance * error^2.
//
// The plain choice spans the group's range, from its least value to its greatest. For 4 bits, the
// search also moves each end in and out. It rounds the group with each such range, fits a scale and
// a zero point to those codes by weighted least squares, and repeats that with the fit.
class GroupRounder {
 public:
  struct Grid {
    float scale, zero;
  };

  HOST_DEVICE GroupRounder(const Bf16* values, const float* importance, int size, int levels)
      : values_(values), importance_(importance), size_(size), top_(levels - 1) {}

  HOST_DEVICE Grid choose() const {
    float low = 0, high = 0;
    for (int i = 0; i < size_; ++i) {
      low = value(i) < low ? value(i) : low;
      high = value(i) > high ? value(i) : high;
    }
    const float step = fmaxf(high / top_ - low / top_, kMinScale);
    const Grid plain = storable({step, -low / step});
    if (top_ > 15) return plain;  // whose error is already close to bfloat16's
    const Grid found = storable(search(plain));
    return error(found, plain.scale) < error(plain, plain.scale) ? found : plain;
  }

  HOST_DEVICE float code(int i, Grid grid) const {
    return nearest_code(value(i) / grid.scale + grid.zero);
  }

 private:
  static constexpr float kMinScale = 0x1p-100f;
  static constexpr int kEnds = 4;  // places for each end of the range, a third of a step apart
  static constexpr int kFits = 2;
  static constexpr int kAtOnce = 8;  // ranges: a CPU's vector, and few enough for a GPU's registers

  // Weighted sums of the values x and the codes q. Here x is in steps of the plain scale, and q is
  // counted from the middle code, so that the sums are of moderate size whatever the weights'.
  struct ValueSums {
    float weight, x, xx;
  };
  struct CodeSums {
    float q[kAtOnce], qq[kAtOnce], qx[kAtOnce];
  };
  // x is about q * slope + offset
  struct Lines {
    float slope[kAtOnce], offset[kAtOnce];
  };

  HOST_DEVICE float value(int i) const { return to_float(values_[i]); }
  HOST_DEVICE float importance(int i) const { return importance_ ? importance_[i] : 1; }
  HOST_DEVICE float nearest_code(float x) const { return round_to_whole(clamp_float(x, 0, top_)); }

  // A GPU holds the scale in bfloat16. A CPU has a compact layout for zero points of 12 bits.
  HOST_DEVICE Grid storable(Grid grid) const {
    const float unit = (top_ + 1) / 4096;
    return {to_float(round_to_bf16(fmaxf(grid.scale, kMinScale))),
            round_to_whole(clamp_float(grid.zero, 0, top_) / unit) * unit};
  }

  // In units of `step` squared, since the square of a weight may not fit a float.
  HOST_DEVICE float error(Grid grid, float step) const {
    const float ratio = grid.scale / step;
    float total = 0;
    for (int i = 0; i < size_; ++i) {
      const float exact = value(i) / grid.scale + grid.zero, miss = exact - nearest_code(exact);
      total += unfused_product(importance(i), miss * miss);
    }
    return total * ratio * ratio;
  }

  HOST_DEVICE Grid search(Grid plain) const {
    const float per_step = 1 / plain.scale, middle = top_ / 2;
    ValueSums all{};
    for (int i = 0; i < size_; ++i) {
      const float x = value(i) * per_step, weighted = unfused_product(importance(i), x);
      all = {all.weight + importance(i), all.x + weighted, all.xx + unfused_product(weighted, x)};
    }
    Grid best = plain;
    float least = INFINITY;
    for (int first = 0; first < kEnds * kEnds; first += kAtOnce) {
      Lines lines;
      for (int k = 0; k < kAtOnce; ++k) {  // from a third of a step out to two thirds in
        const int low = (first + k) / kEnds - 1, high = (first + k) % kEnds - 1;
        lines.slope[k] = 1 - (low + high) / (3 * top_);
        lines.offset[k] = (middle - plain.zero) + (low - high) / 6.0f;
      }
      float errors[kAtOnce];
      for (int i = 0; i < kFits; ++i) fit(all, sum_codes(lines, per_step), lines, errors);
      for (int k = 0; k < kAtOnce; ++k) {
        if (!(errors[k] < least && lines.slope[k] > 0)) continue;  // NaN if all codes are equal
        least = errors[k];
        best = {lines.slope[k] * plain.scale, middle - lines.offset[k] / lines.slope[k]};
      }
    }
    return best;
  }

  HOST_DEVICE CodeSums sum_codes(const Lines& lines, float per_step) const {
    const float middle = top_ / 2;
    float gain[kAtOnce], zero[kAtOnce];
    for (int k = 0; k < kAtOnce; ++k) {
      gain[k] = 1 / lines.slope[k];
      zero[k] = middle - lines.offset[k] / lines.slope[k];
    }
    CodeSums sums{};
    for (int i = 0; i < size_; ++i) {
      const float x = value(i) * per_step, weight = importance(i);
#ifndef __CUDACC__
#pragma GCC unroll 1  // or it is unrolled before it can be vectorized
#endif
      for (int k = 0; k < kAtOnce; ++k) {
        const float q = nearest_code(unfused_product(x, gain[k]) + zero[k]) - middle;
        const float weighted = unfused_product(weight, q);
        sums.q[k] += weighted;
        sums.qq[k] += unfused_product(weighted, q);
        sums.qx[k] += unfused_product(weighted, x);
      }
    }
    return sums;
  }

  HOST_DEVICE static void fit(const ValueSums& all, const CodeSums& sums, Lines& lines,
                              float* errors) {
    const float mean_x = all.x / all.weight, xx = all.xx - unfused_product(mean_x, all.x);
    for (int k = 0; k < kAtOnce; ++k) {
      const float mean_q = sums.q[k] / all.weight;
      const float qq = sums.qq[k] - unfused_product(mean_q, sums.q[k]);
      const float qx = sums.qx[k] - unfused_product(mean_q, all.x);
      lines.slope[k] = qx / qq;
      lines.offset[k] = mean_x - unfused_product(lines.slope[k], mean_q);
      errors[k] = xx - unfused_product(lines.slope[k], qx);
    }
  }

  const Bf16* values_;
  const float* importance_;
  int size_;
  float top_;  // the largest code
};

// A thread group takes one row, and for integers a thread takes one group.
//
// Without `importance`, an FP8 row's scale is a power of two, so that a part of the row rounds as
// it does in the whole. With it, the scale is searched for.
struct RoundWeight {
  const Bf16* weight;       // [rows, columns]
  const float* importance;  // [columns], positive: what a squared error costs; null for ones
  int columns;
  QuantFormat format;  // integers, or kFp8 without groups
  PlainWeight out;     // integers have no row scales

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int64_t row) const {
    if (!format.is_integer()) return round_fp8(threads, row);
    for (int group = threads.rank; group < format.groups(columns); group += threads.size) {
      round_integers(row, group);
    }
  }

  template <class ThreadGroup>
  HOST_DEVICE void round_fp8(const ThreadGroup& threads, int64_t row) const {
    const Bf16* own = weight + row * columns;
    float largest = 0;
    for (int i = threads.rank; i < columns; i += threads.size) {
      largest = fmaxf(largest, fabsf(to_float(own[i])));
    }
    float scale = fp8_scale(threads.reduce(largest, [](float a, float b) { return fmaxf(a, b); }));
    if (importance) scale *= best_fp8_factor(threads, own, scale);
    if (threads.rank == 0) out.row_scales[row] = scale;
    for (int i = threads.rank; i < columns; i += threads.size) {
      static_cast<uint8_t*>(out.codes)[row * columns + i] = round_to_fp8(to_float(own[i]) / scale);
    }
  }

  // E4M3's values repeat in every octave, so factors from 1 to 2 give all the ways to round a row.
  // Runs of columns are summed as floats and then as integers, whose order does not matter.
  template <class ThreadGroup>
  HOST_DEVICE float best_fp8_factor(const ThreadGroup& threads, const Bf16* own,
                                    float scale) const {
    constexpr int kFactors = 16, kRun = 32;
    float best = 1;
    int64_t least = INT64_MAX, totals[kFactors] = {};
    float inverses[kFactors];
    for (int k = 0; k < kFactors; ++k) inverses[k] = kFactors / static_cast<float>(kFactors + k);
    for (int first = threads.rank * kRun; first < columns; first += threads.size * kRun) {
      float errors[kFactors] = {};
      for (int i = first; i < first + kRun && i < columns; ++i) {
        const float x = to_float(own[i]) / scale, cost = importance[i];
#ifndef __CUDACC__
#pragma GCC unroll 1
#endif
        for (int k = 0; k < kFactors; ++k) {
          const float miss = error_in_four_bits(unfused_product(x, inverses[k]));
          errors[k] += unfused_product(cost, miss * miss);
        }
      }
      for (int k = 0; k < kFactors; ++k) {
        totals[k] += static_cast<int64_t>(fminf(errors[k], 0x1p26f) * 0x1p14f);
      }
    }
    for (int k = 0; k < kFactors; ++k) {
      const int64_t total = threads.sum(totals[k]) * (kFactors + k) * (kFactors + k);
      if (total >= least) continue;
      least = total;
      best = static_cast<float>(kFactors + k) / kFactors;
    }
    return best;
  }

  HOST_DEVICE void round_integers(int64_t row, int group) const {
    const int first = group * format.group_size;
    const int size = columns - first < format.group_size ? columns - first : format.group_size;
    const GroupRounder rounder(weight + row * columns + first,
                               importance ? importance + first : nullptr, size,
                               format.element == Element::kInt4 ? 16 : 256);
    const GroupRounder::Grid grid = rounder.choose();
    out.scales[row * format.groups(columns) + group] = grid.scale;
    out.zeros[row * format.groups(columns) + group] = grid.zero;
    uint8_t* codes = static_cast<uint8_t*>(out.codes) + row * columns + first;
    for (int i = 0; i < size; ++i) codes[i] = rounder.code(i, grid);
  }
};

// The size of each column's weights. A thread sums a column from top to bottom, so the sum does not
// depend on the back end or on the other columns.
struct MeasureColumns {
  static constexpr int kColumns = 128;  // of a thread group

  const Bf16* weight;  // [rows, columns]
  int rows, columns;
  float* squares;  // [columns]: their sum
  float* peaks;    // [columns]: the largest magnitude

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int index) const {
    constexpr int kOwn = ThreadGroup::size < kColumns ? kColumns / ThreadGroup::size : 1;
    const int first = index * kColumns + threads.rank * kOwn;
    if (threads.rank * kOwn >= kColumns || first >= columns) return;
    const int count = columns - first < kOwn ? columns - first : kOwn;
    float sums[kOwn] = {}, largest[kOwn] = {};
    for (int64_t row = 0; row < rows; ++row) {
      for (int i = 0; i < count; ++i) {
        const float size = fabsf(to_float(weight[row * columns + first + i]));
        sums[i] += unfused_product(size, size);
        largest[i] = size > largest[i] ? size : largest[i];
      }
    }
    for (int i = 0; i < count; ++i) {
      squares[first + i] = sums[i];
      peaks[first + i] = largest[i];
    }
  }
};

void round_weight(const RoundWeight& op, int rows);
void measure_columns(const MeasureColumns& op);

}  // namespace tandem
