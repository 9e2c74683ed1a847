// The routing and combining ops of a mixture of experts, for both back ends. Between the two,
// `quant_gemm` gives each packed token a row for each of its experts, best first.
#pragma once

#include <cfloat>
#include <climits>
#include <cmath>

#include "quant_gemm.h"

namespace tandem {

// One thread group handles one token.
struct MoeRoute {
  const int* token_rows;
  float* logits;  // [tokens, stride]: two parts of `experts` to add up, which are used as scratch
  int stride;
  const float* logit_bias;  // [experts] or null
  const float* bias;        // [experts] or null: added to the scores, only to choose by
  // [experts] or null. With them the chosen scores are divided by their sum, and then scaled.
  const float* expert_scales;
  int experts, top_k, groups, kept_groups;
  bool sigmoid;         // or softmax
  float* topk_weights;  // [tokens, chosen], the chosen experts' scores
  ExpertRows expert_rows;
  // [tokens, chosen] or null. With expert parallelism the choices go here, and not into the lists.
  int* topk_ids;
  int* expert_tokens;  // [experts] or null: counts on, and may wrap around
  int tokens;          // those after them are padding

  // The lower index wins a tie.
  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int64_t t) const {
    const bool is_skipped = t >= tokens || token_rows[t] < 0;
    float *scores = threads.scratch_copy(logits + t * stride, 2 * experts),
          *keys = scores + experts;
    NO_UNROLL
    for (int e = threads.rank; t == 0 && !topk_ids && e < experts; e += threads.size)
      expert_rows.finished[e] = 0;
    NO_UNROLL
    for (int j = threads.rank; is_skipped && topk_ids && j < top_k; j += threads.size)
      topk_ids[t * top_k + j] = -1;
    if (is_skipped) return;
    score(threads, scores, keys);
    threads.sync();
    if (kept_groups < groups && threads.rank < threads.lanes) drop_groups(threads, scores, keys);
    threads.sync();
    if (experts <= threads.size && !expert_scales) return choose_at_once(threads, scores, keys, t);
    if (threads.rank < threads.lanes) choose_in_turn(threads, scores, keys, t);
  }

  // Top-k without sorting, where each expert has a thread: it counts those that beat it.
  template <class ThreadGroup>
  HOST_DEVICE void choose_at_once(const ThreadGroup& threads, const float* scores,
                                  const float* keys, int64_t t) const {
    const int e = threads.rank;
    if (e >= experts) return;
    const float key = keys[e];
    int place = 0;
    for (int i = 0; i < experts; ++i) place += (scores[i] >= 0) & beats(keys[i], i, key, e);
    if (scores[e] >= 0 && place < top_k) assign(threads, e, t * top_k + place, scores[e]);
  }

  // Counting takes too long for hundreds of experts, so the lanes find the best top_k times over.
  // A key of NaN is out of the running. Each lane keeps one of the chosen, so that they all wait
  // for memory at the same time.
  template <class ThreadGroup>
  HOST_DEVICE void choose_in_turn(const ThreadGroup& threads, const float* scores, float* keys,
                                  int64_t t) const {
    NO_UNROLL
    for (int e = threads.rank; kept_groups < groups && e < experts; e += threads.lanes) {
      if (scores[e] < 0) keys[e] = NAN;
    }
    float total = 0;
    NO_UNROLL
    for (int first = 0; first < top_k; first += threads.lanes) {
      int own = -1;
      NO_UNROLL
      for (int place = first; place < min_int(top_k, first + threads.lanes); ++place) {
        const int best = take_best(threads, keys);
        total += scores[best];
        if (place == first + threads.rank) own = best;
      }
      if (own < 0) continue;
      const float weight = scores[own] * (expert_scales ? expert_scales[own] : 1);
      assign(threads, own, t * top_k + first + threads.rank, weight);
    }
    NO_UNROLL
    for (int place = threads.rank; expert_scales && place < top_k; place += threads.lanes) {
      topk_weights[t * top_k + place] /= total;
    }
  }

  // Only one lane reads and writes each key, so they need no barrier.
  template <class ThreadGroup>
  HOST_DEVICE int take_best(const ThreadGroup& threads, float* keys) const {
    constexpr int kAtOnce = 8, kStride = ThreadGroup::lanes;
    float best_key = -INFINITY;
    int best = INT_MAX;
    NO_UNROLL
    for (int first = threads.rank; first < experts; first += kAtOnce * kStride) {
      for (int i = 0; i < kAtOnce; ++i) {
        const int e = first + i * kStride;
        const float key = e < experts ? keys[e] : NAN;
        if (key > best_key) best_key = key, best = e;
      }
    }
    best = threads.best_of_lanes(best_key, best);
    if (best % kStride == threads.rank) keys[best] = NAN;
    return best;
  }

  template <class ThreadGroup>
  HOST_DEVICE void assign(const ThreadGroup& threads, int expert, int row, float weight) const {
    topk_weights[row] = weight;
    if (expert_tokens) threads.fetch_increment(expert_tokens + expert);
    if (topk_ids) return void(topk_ids[row] = expert);
    const int place = threads.fetch_increment(expert_rows.counts + expert);
    expert_rows.rows[expert * expert_rows.capacity + place] = row;
  }

  template <class ThreadGroup>
  HOST_DEVICE void score(const ThreadGroup& threads, float* scores, float* keys) const {
    float top = -INFINITY, total = 0;
    NO_UNROLL
    for (int e = threads.rank; e < experts; e += threads.size) {
      scores[e] += keys[e];
      if (logit_bias) scores[e] += logit_bias[e];
      top = fmaxf(top, scores[e]);
    }
    if (!sigmoid) {
      top = threads.reduce(top, [](float a, float b) { return fmaxf(a, b); });
      NO_UNROLL
      for (int e = threads.rank; e < experts; e += threads.size) total += expf(scores[e] - top);
      total = threads.sum(total);
    }
    NO_UNROLL
    for (int e = threads.rank; e < experts; e += threads.size) {
      const float share = sigmoid ? 1 / (1 + expf(-scores[e])) : expf(scores[e] - top) / total;
      // A NaN would take every top-k position. An infinity has a rank, and shows in the result too.
      scores[e] = share >= 0 ? share : INFINITY;
      keys[e] = fmaxf(scores[e] + (bias ? bias[e] : 0), -FLT_MAX);  // whatever the bias
    }
  }

  // For the first `lanes` threads alone, which each rate a group. A dropped group's scores are -1.
  template <class ThreadGroup>
  HOST_DEVICE void drop_groups(const ThreadGroup& threads, float* scores, const float* keys) const {
    const int size = experts / groups;
    NO_UNROLL
    for (int first = 0; first < groups; first += threads.lanes) {
      const int group = first + threads.rank;
      const float own = group_score(keys, min_int(group, groups - 1));
      int place = 0;
      NO_UNROLL
      for (int g = 0; g < groups; ++g) {
        const bool is_rated = first <= g && g < first + threads.lanes;
        place +=
            beats(is_rated ? threads.of_lane(own, g - first) : group_score(keys, g), g, own, group);
      }
      for (int i = 0; group < groups && place >= kept_groups && i < size; ++i)
        scores[group * size + i] = -1;
    }
  }

  HOST_DEVICE float group_score(const float* keys, int group) const {
    const int size = experts / groups;
    float first = -INFINITY, second = -INFINITY;
    for (int i = group * size; i < (group + 1) * size; ++i) {
      second = fmaxf(second, fminf(first, keys[i]));
      first = fmaxf(first, keys[i]);
    }
    return first + second;
  }

  static HOST_DEVICE bool beats(float a, int i, float b, int j) {
    return (a > b) | ((a == b) & (i < j));
  }
};

// Activations that one thread loads at once. A GPU's widths are multiples of 8.
constexpr int kRun = sizeof(Act) == sizeof(Bf16) ? 8 : 1;
struct alignas(kRun * sizeof(Act)) ActRun {
  Act at[kRun];
};

HOST_DEVICE void store_act(float& target, float value) { target = value; }
HOST_DEVICE void store_act(Bf16& target, float value) {
#ifdef __CUDA_ARCH__
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(target.bits) : "f"(value));
#else
  target = round_to_bf16(value);
#endif
}

// What multiplies a token's weights, given their total.
struct Weighting {
  float min_total, scale;  // a negative min_total turns renormalization off

  HOST_DEVICE float factor(float total) const {
    return min_total < 0 ? scale : scale / fmaxf(total, min_total);
  }
};

// The sigmoid of a token's logit scales its shared expert's output.
struct SharedGate {
  const float* logits;  // [tokens, stride] or null: two parts to add up
  int stride;

  HOST_DEVICE float share(int64_t t) const {
    return logits ? 1 / (1 + expf(-logits[t * stride] - logits[t * stride + 1])) : 1;
  }
};

// Sums a token's weighted expert outputs in order, and resets the counts for the next layer. One
// thread group handles a span of a token's width.
struct MoeCombine {
  static constexpr int kSpan = 1024;

  const int* token_rows;
  const Act* results;         // [tokens, chosen, width]
  const float* topk_weights;  // [tokens, chosen]
  int experts, top_k, width;
  Weighting weighting;
  bool accumulate;  // adds to what `out` holds
  Act* out;
  int* counts;
  SharedGate gate;  // scales what `out` holds

  HOST_DEVICE int spans() const { return ceil_div(width, kSpan); }

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int index) const {
    for (int e = threads.rank; index == 0 && e < experts; e += threads.size) counts[e] = 0;
    const int first = index % spans() * kSpan, end = min_int(first + kSpan, width);
    for (int i = first + kRun * threads.rank; i < end; i += kRun * threads.size)
      combine(index / spans(), i);
  }

  // Whatever the token, it loads before it branches, so that a GPU waits for memory only once.
  HOST_DEVICE void combine(int64_t t, int i) const {
    constexpr int kAtOnce = kRun;
    const bool is_skipped = token_rows[t] < 0;
    ActRun& target = *reinterpret_cast<ActRun*>(out + t * width + i);
    ActRun run = target;
    const float* logit = gate.logits ? gate.logits + t * gate.stride : nullptr;
    const float gate_parts[] = {logit ? logit[0] : 0, logit ? logit[1] : 0};
    float total = 0, sums[kRun] = {};
    for (int first = 0; first < top_k; first += kAtOnce) {
      ActRun parts[kAtOnce];
      float weights[kAtOnce];
      for (int j = 0; j < kAtOnce; ++j) {
        const int64_t row = t * top_k + min_int(first + j, top_k - 1);
        parts[j] = *reinterpret_cast<const ActRun*>(results + row * width + i);
        weights[j] = topk_weights[row];
      }
      for (int j = 0; j < kAtOnce; ++j) {
        const bool exists = first + j < top_k;
        total += exists ? weights[j] : 0;
        for (int k = 0; k < kRun; ++k) {
          sums[k] = exists ? sums[k] + weights[j] * to_float(parts[j].at[k]) : sums[k];
        }
      }
    }
    const float factor = weighting.factor(total);
    const float share = logit ? 1 / (1 + expf(-gate_parts[0] - gate_parts[1])) : 1;
    for (int k = 0; k < kRun; ++k) {
      store_act(run.at[k], sums[k] * factor + (accumulate ? to_float(run.at[k]) * share : 0));
    }
    if (!is_skipped) target = run;
  }
};

void moe_route(const MoeRoute& op, int tokens);
void moe_combine(const MoeCombine& op, int tokens);

}  // namespace tandem
