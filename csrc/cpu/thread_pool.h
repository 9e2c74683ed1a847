// The CPU back end's parallel_for, and the short spin that precedes its sleeps.
#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <thread>

namespace tandem {

// Long enough to bridge the Python between two ops. A longer wait most likely means that the other
// thread has lost its core, and the kernel will move it to ours only if ours is idle.
constexpr std::chrono::microseconds kSpinTime{80};

constexpr int kQuickPolls = 300;  // a few microseconds of them come first, with no system call

// False if the condition still does not hold after kSpinTime.
template <class Condition>
bool spin_until(Condition holds) {
  for (int i = 0; i < kQuickPolls; ++i) {
    if (holds()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (!holds()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::yield();
  }
  return true;
}

int thread_count();  // the caller's and the pool's

// Calls task(i) for each i below count, on the caller's thread and the pool's. Which thread runs a
// task varies, so a task's result must not depend on the others.
void parallel_for(int count, const std::function<void(int)>& task);

// The same for short tasks, such as a token's norm. A thread takes several neighbours at a time.
template <class Task>
void parallel_for_tokens(int count, Task task) {
  const int each = std::clamp(count / (4 * thread_count()), 1, 32);
  parallel_for((count + each - 1) / each, [&](int i) {
    for (int token = i * each; token < std::min((i + 1) * each, count); ++token) task(token);
  });
}

}  // namespace tandem
