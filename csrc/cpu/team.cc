// The shared ops on the CPU, where a team is one thread.
#include "../kernels.h"
#include "threads.h"

namespace tandem {

inline Act narrow(float x) { return x; }

struct Team {
  static constexpr int rank = 0, size = 1;

  void sync() const {}
  void store(float* target, float value) const { *target = value; }
  void add(float* target, float value) const { *target += value; }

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

#include "../team_ops.h"
