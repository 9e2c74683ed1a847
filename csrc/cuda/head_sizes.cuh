// The head sizes of grouped attention that a GPU runs. models/specs/attention.py mirrors them.
#pragma once

#include <stdexcept>
#include <type_traits>

namespace tandem {

// Calls `run` with the size as an integral_constant.
template <class Run>
void with_head_size(int size, Run run) {
  switch (size) {
    case 64: return run(std::integral_constant<int, 64>{});
    case 96: return run(std::integral_constant<int, 96>{});
    case 128: return run(std::integral_constant<int, 128>{});
    case 256: return run(std::integral_constant<int, 256>{});
    case 512: return run(std::integral_constant<int, 512>{});
  }
  throw std::invalid_argument("the head size must be 64, 96, 128, 256 or 512");
}

}  // namespace tandem
