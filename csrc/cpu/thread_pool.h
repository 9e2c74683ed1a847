// The CPU back end's parallel_for, and the short spin that precedes its sleeps.
#pragma once

#include <chrono>
#include <functional>
#include <thread>

namespace tandem {

// Long enough to bridge the Python between two ops. A longer wait most likely means that the other
// thread has lost its core, and the kernel will move it to ours only if ours is idle.
constexpr std::chrono::microseconds kSpinTime{80};

// False if the condition still does not hold after kSpinTime.
template <class Condition>
bool spin_until(Condition holds) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (!holds()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::yield();
  }
  return true;
}

// Calls task(i) for each i below count, on the caller's thread and the pool's. Which thread runs a
// task varies, so a task's result must not depend on the others.
void parallel_for(int count, const std::function<void(int)>& task);

}  // namespace tandem
