// The shared ops on the CPU, where a team is one thread.
#include <cmath>

#include "thread_pool.h"
#include "vec.h"

namespace tandem {

inline Act narrow(float x) { return x; }

struct Team {
  static constexpr int rank = 0, size = 1;

  void sync() const {}
  void store(float* target, float value) const { *target = value; }
  void add(float* target, float value) const { *target += value; }
  int take(int* counter) const { return __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED); }

  template <class Visit>
  void each(const float* values, int count, Visit visit) const {
    for (int i = 0; i < count; ++i) visit(i, values[i]);
  }

  double sum_exponentials(const float* values, int count, float floor, float top,
                          float scale) const {
    constexpr int kRun = 32 * kLanes;  // summed in floats
    double total = 0;
    for (int first = 0; first < count; first += kRun) {
      Vec sums{};
      for (int i = first; i < least(first + kRun, count); i += kLanes) {
        Vec x = load(values + i, count - i);
        for (int lane = count - i; lane < kLanes; ++lane) x[lane] = NAN;  // below every floor
        sums += x >= splat(floor) ? exponential((x - top) * scale) : Vec{};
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

  int running_sum(int value, int& total) const { return (total += value) - value; }
};

template <class Op>
void run_teams(int count, const Op& op) {
  parallel_for(count, [&](int i) { op(Team{}, i); });
}

}  // namespace tandem

#include "../common_ops.h"
