// The soft cap on a model's logits, for both back ends. One thread group handles a span of them.
#pragma once

#include <cmath>

#include "kernels.h"

namespace tandem {

struct SoftCap {
  static constexpr int kSpan = 8192;

  float* logits;  // [rows, vocab]
  float cap;
  int vocab;

  HOST_DEVICE int spans() const { return ceil_div(vocab, kSpan); }

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int index) const {
    const int first = index % spans() * kSpan;
    float* own = logits + int64_t{index / spans()} * vocab + first;
    // A logit that has overflowed stays as it is, so that sampling reports it.
    threads.for_each(own, min_int(kSpan, vocab - first), [&](int i, float x) {
      own[i] = fabsf(x) < INFINITY ? cap * tanhf(x / cap) : x;
    });
  }
};

}  // namespace tandem
