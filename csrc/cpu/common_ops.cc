// Compiles the ops of common_ops.h for the CPU, where a thread group is one thread.
// cuda/common_ops.cu documents the group's methods.
#include <cmath>

#include "thread_pool.h"
#include "vec.h"

namespace tandem {

const char* instruction_set() { return kLanes == 16 ? "avx512" : kLanes == 8 ? "avx2" : "generic"; }

void enter_side_stream(int) {}
void leave_side_stream() {}
void join_side_stream() {}

inline Act to_act(float x) { return x; }

struct ThreadGroup {
  static constexpr int rank = 0, size = 1, lanes = 1;

  void sync() const {}
  void atomic_store(float* target, float value) const { *target = value; }
  void atomic_add(float* target, float value) const { *target += value; }
  int fetch_increment(int* counter) const {
    return __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED);
  }

  float* scratch_copy(float* values, int) const { return values; }

  template <bool = true, class Visit>
  void for_each(const float* values, int count, Visit visit) const {
    for (int i = 0; i < count; ++i) visit(i, values[i]);
  }

  template <class Map>
  void transform(const float* in, float* out, int count, Map map) const {
    for (int i = 0; i < count; ++i) out[i] = map(i, in[i]);
  }

  double sum_exp(const float* values, int count, float threshold, float top, float scale) const {
    constexpr int kRun = 32 * kLanes;  // summed in floats
    double total = 0;
    for (int first = 0; first < count; first += kRun) {
      Vec sums{};
      for (int i = first; i < min_int(first + kRun, count); i += kLanes) {
        Vec x = load(values + i, count - i);
        for (int lane = count - i; lane < kLanes; ++lane) x[lane] = NAN;  // fails every threshold
        sums += x >= splat(threshold) ? exponential((x - top) * scale) : Vec{};
      }
      total += sum_lanes(sums);
    }
    return total;
  }

  template <class T, class Op>
  T reduce(T value, Op) const {
    return value;
  }

  template <class T>
  T sum(T value) const {
    return value;
  }

  float of_lane(float value, int) const { return value; }
  int best_of_lanes(float, int index) const { return index; }

  int exclusive_scan(int value, int& total) const { return (total += value) - value; }
};

template <int = 1, class Op>
void launch_groups(int count, const Op& op) {
  parallel_for(count, [&](int i) { op(ThreadGroup{}, i); });
}

template <class Op>
void launch_over_logits(int count, const Op& op) {
  launch_groups(count, op);
}

}  // namespace tandem

#include "../common_ops.h"
