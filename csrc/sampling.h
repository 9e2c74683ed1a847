// The op `sample`, for both back ends. One thread group handles one slot, and its threads divide
// the vocabulary.
#pragma once

#include <cmath>
#include <cstring>

#include "batch.h"
#include "penalties.h"
#include "random.h"
#include "reasoning_budget.h"

namespace tandem {

HOST_DEVICE uint64_t noise_key(uint64_t seed, int position) {
  return splitmix64(splitmix64(seed) + kGoldenRatio * (position + 1));
}

HOST_DEVICE float uniform(uint64_t key, int token) {
  const auto bits = static_cast<uint32_t>(splitmix64(key + kGoldenRatio * (token + 1)) >> 32);
  return fminf((static_cast<float>(bits) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
}

// Gumbel noise. Large values come from small uniforms, where a float is finest.
HOST_DEVICE float gumbel_noise(float uniform) { return -logf(-log1pf(-uniform)); }

// A cheap upper bound on the noise: that is below -ln(u), and a float's bits are nearly its log2.
HOST_DEVICE float gumbel_upper_bound(float uniform) {
  int bits;
  memcpy(&bits, &uniform, sizeof bits);
  return (0x3f800000 - bits) * (0.6932f * 0x1p-23f) + 0.01f;
}

// The noise lies between -2.9 and 22.9, so a token this far behind the best one cannot win.
constexpr float kNoiseSpan = 26;

struct Candidate {
  float value;
  int token;
};

struct ArgMax {
  HOST_DEVICE Candidate operator()(Candidate a, Candidate b) const {
    return b.value > a.value || (b.value == a.value && b.token < a.token) ? b : a;
  }
};

// Of equal values, the one that was offered first is the better.
struct BestTwo {
  Candidate first{-INFINITY, -1}, second{-INFINITY, -1};

  HOST_DEVICE void offer(Candidate next) {
    if (next.value > second.value) second = next.value > first.value ? first : next;
    if (next.value > first.value) first = next;
  }
};

// Passes over one slot's scores. Every filter keeps the tokens at or above some threshold, which is
// why nothing needs sorting. Tokens that tie at a threshold all stay. Results are indices into
// `vocabulary`.
template <class ThreadGroup>
struct Scores {
  const ThreadGroup& threads;
  const float* score;
  Vocabulary vocabulary;

  template <bool Unrolled = true, class Visit>
  HOST_DEVICE void for_each(Visit visit) const {
    threads.template for_each<Unrolled>(score, vocabulary.size, visit);
  }

  // Token 0 if no score is above minus infinity, so the result is a valid id even after NaNs.
  HOST_DEVICE Candidate best() const {
    Candidate best{-INFINITY, 0};
    for_each([&](int v, float x) {
      if (x > best.value) best = {x, v};
    });
    return threads.reduce(best, ArgMax{});
  }

  // The same for the model's own logits, in which nothing is masked. Its value is infinite if any
  // of them has overflowed.
  HOST_DEVICE Candidate best_logit() const {
    Candidate best{-INFINITY, 0};
    for_each([&](int v, float x) {
      if (has_overflowed(x)) x = INFINITY;
      if (x > best.value) best = {x, v};
    });
    return threads.reduce(best, ArgMax{});
  }

  HOST_DEVICE int count_from(float threshold) const {
    int count = 0;
    for_each([&](int, float x) { count += x >= threshold; });
    return threads.sum(count);
  }

  HOST_DEVICE double mass_from(float threshold, float top, float temperature) const {
    return threads.sum_exp(score, vocabulary.size, threshold, top, 1 / temperature);
  }

  // Standard deviation of the tokens that are not masked.
  HOST_DEVICE float deviation(float top) const {
    double count = 0, sum = 0, squares = 0;
    for_each([&](int, float value) {
      const double x = value - top;
      if (x > -INFINITY) count += 1, sum += x, squares += x * x;
    });
    count = threads.sum(count);
    const double mean = threads.sum(sum) / count;
    return sqrt(fmax(threads.sum(squares) / count - mean * mean, 0.0));
  }

  // Raises `threshold` until k tokens are left, by bisection.
  HOST_DEVICE float top_k_threshold(int k, float threshold, float top) const {
    if (count_from(threshold) <= k) return threshold;
    float upper = nextafterf(top, INFINITY);
    for (;;) {
      const float middle = threshold / 2 + upper / 2;
      if (!(threshold < middle && middle < upper)) return threshold;
      const int count = count_from(middle);
      if (count == k) return middle;
      (count > k ? threshold : upper) = middle;
    }
  }

  // The Gumbel-max draw among the tokens at or above `threshold`. The noise is slow to compute, so
  // each thread does that only for its token with the highest bound, unless a second could win.
  HOST_DEVICE int draw(float threshold, Candidate top, float temperature, uint64_t key) const {
    const float scale = 1 / temperature;
    const auto bound = [&](int v, float x) {
      return (x - top.value) * scale + gumbel_upper_bound(uniform(key, vocabulary.token(v)));
    };
    const auto exact = [&](int v, float x) {
      return Candidate{(x - top.value) * scale + gumbel_noise(uniform(key, vocabulary.token(v))),
                       v};
    };
    BestTwo own;
    for_each<false>([&](int v, float x) {
      if (x >= threshold) own.offer({bound(v, x), v});
    });
    const int first = own.first.token;
    Candidate winner{-INFINITY, top.token};
    winner = threads.reduce(first < 0 ? winner : exact(first, score[first]), ArgMax{});
    if (threads.sum(int{own.second.value >= winner.value}) == 0) return winner.token;
    for_each<false>([&](int v, float x) {
      if (x >= threshold && bound(v, x) >= winner.value) winner = ArgMax{}(winner, exact(v, x));
    });
    return threads.reduce(winner, ArgMax{}).token;
  }

  HOST_DEVICE int choose(const Settings& settings, Candidate top, int position) const {
    const float temperature = settings.temperature;
    if (temperature == 0 || !(fabsf(top.value) < INFINITY)) return top.token;
    float threshold = top.value - kNoiseSpan * temperature;
    if (settings.top_n_sigma > 0) {
      threshold = fmaxf(threshold, top.value - settings.top_n_sigma * deviation(top.value));
    }
    if (settings.top_k > 0) threshold = top_k_threshold(settings.top_k, threshold, top.value);
    const bool use_top_p = settings.top_p < 1;
    const double nucleus =
        use_top_p ? settings.top_p * mass_from(threshold, top.value, temperature) : 0;
    if (settings.min_p > 0) {
      threshold = fmaxf(threshold, top.value + temperature * logf(settings.min_p));
    }

    // A winner outside the nucleus rules out all tokens that are no likelier, and the draw repeats
    // with the same noise. That ends on the winner of the nucleus, mostly in the first round.
    for (;;) {
      const int token = draw(threshold, top, temperature, noise_key(settings.seed, position));
      if (!use_top_p || score[token] == top.value) return token;
      threshold = nextafterf(score[token], INFINITY);
      if (mass_from(threshold, top.value, temperature) < nucleus) return token;
    }
  }
};

// `top` is from `best_logit`, and `total` sums e^(x - top) over all the logits.
HOST_DEVICE float logprob(float logit, float top, double total) {
  return top < INFINITY ? logit - top - log(total) : NAN;
}

// A slot whose logits have overflowed gets some token of the vocabulary, and a logprob of NaN.
struct Sample {
  Batch batch;
  Step step;
  const float* logits;
  float* scores;
  int vocab;
  const uint32_t* masks;

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int slot) const {
    if (step.slot_tokens[slot] < 0) return;
    const int row = step.entries[slot / step.width].row;
    const Settings& settings = batch.settings[row];
    const Vocabulary whole{vocab};
    const Penalize penalize{batch, step, logits, scores, whole, masks};
    const Scores<ThreadGroup> raw{threads, logits + int64_t{slot} * vocab, whole};

    const Candidate top = raw.best_logit();
    const double total = raw.mass_from(-INFINITY, top.value, 1);
    const Scores<ThreadGroup> adjusted{threads, penalize(threads, row, slot), whole};
    const int position = batch.length[row] + slot % step.width;
    const int drawn =
        adjusted.choose(settings, settings.penalized ? adjusted.best() : top, position);
    const int token =
        apply_reasoning_budget(threads, settings, batch.tokens_of(row), position, drawn);
    if (threads.rank == 0) {
      step.sampled[slot] = token;
      step.logprobs[slot] = logprob(raw.score[token], top.value, total);
    }
  }
};

}  // namespace tandem
