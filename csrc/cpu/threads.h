#pragma once

#include <functional>

namespace tandem {

// Calls task(i) for each i below count, on the caller's thread and the pool's. Which thread runs a
// task varies, so a task's result must not depend on the others.
void parallel_for(int count, const std::function<void(int)>& task);

}  // namespace tandem
