// The ops `penalize` and `sample`, for both back ends. One thread group handles one slot, and its
// threads divide the vocabulary by rank.
#pragma once

#include <cmath>
#include <cstring>

#include "batch.h"
#include "random.h"
#include "reasoning_budget.h"

namespace tandem {

// Writes adjusted logits to `scores`, for the rows that ask for it. `logits` stays as the model
// made it, because logprobs are reported from there.
struct Penalize {
  Batch batch;
  Step step;
  const float* logits;
  float* scores;
  Vocabulary vocabulary;
  const uint32_t* masks;  // [slots, vocabulary / 32], a bit for each token that a grammar allows

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int slot) const {
    if (step.slot_tokens[slot] < 0) return;
    const int row = step.entries[slot / step.width].row;
    const Settings& settings = batch.settings[row];
    if (!settings.penalized) return;
    const int* history = batch.tokens_of(row);
    const int position = batch.length[row] + slot % step.width;
    const float* in = logits + int64_t{slot} * vocabulary.size;
    float* out = scores + int64_t{slot} * vocabulary.size;

    // `out` first counts occurrences: 1 for each in the output, plus 0.5 if the token is in the
    // prompt.
    for (int v = threads.rank; v < vocabulary.size; v += threads.size) out[v] = 0;
    threads.sync();
    for (int i = threads.rank; i < settings.prompt_length; i += threads.size) {
      if (const int v = vocabulary.index_of(history[i]); v >= 0) {
        threads.atomic_store(out + v, 0.5f);
      }
    }
    threads.sync();
    for (int i = settings.prompt_length + threads.rank; i < position; i += threads.size) {
      if (const int v = vocabulary.index_of(history[i]); v >= 0) threads.atomic_add(out + v, 1.0f);
    }
    threads.sync();
    threads.for_each(in, vocabulary.size,
                     [&](int v, float x) { out[v] = penalized(settings, x, out[v]); });
    threads.sync();
    for (int i = threads.rank; i < settings.num_biases; i += threads.size) {
      const int v = vocabulary.index_of(settings.bias_tokens[i]);
      if (v >= 0) out[v] += settings.bias_values[i];
    }
    threads.sync();
    if (threads.rank == 0) mask_banned_tokens(settings, history, position, out);
    if (settings.guided && masks) {
      threads.sync();
      apply_mask(threads, masks + int64_t{slot} * ceil_div(vocabulary.size, 32), in, out);
    }
  }

  // If the grammar allows only what `mask_banned_tokens` has masked, the grammar wins.
  template <class ThreadGroup>
  HOST_DEVICE void apply_mask(const ThreadGroup& threads, const uint32_t* mask, const float* in,
                              float* out) const {
    const auto allows = [&](int v) { return mask[v / 32] >> v % 32 & 1; };
    int left = 0;
    threads.for_each(out, vocabulary.size, [&](int v, float x) {
      if (allows(v)) {
        left += x > -INFINITY;
      } else {
        out[v] = -INFINITY;
      }
    });
    if (threads.sum(left) > 0) return;
    threads.for_each(in, vocabulary.size, [&](int v, float x) {
      if (allows(v)) out[v] = x;
    });
  }

  static HOST_DEVICE float penalized(const Settings& settings, float logit, float occurrences) {
    if (occurrences == 0) return logit;
    logit = logit > 0 ? logit / settings.repetition_penalty : logit * settings.repetition_penalty;
    const float uses = floorf(occurrences);
    return logit - uses * settings.frequency_penalty - (uses > 0 ? settings.presence_penalty : 0);
  }

  HOST_DEVICE void mask_banned_tokens(const Settings& settings, const int* history, int position,
                                      float* out) const {
    const auto mask = [&](int token) {
      if (const int v = vocabulary.index_of(token); v >= 0) out[v] = -INFINITY;
    };
    if (position - settings.prompt_length < settings.min_tokens) {
      for (int i = 0; i < settings.num_end_tokens; ++i) mask(settings.end_tokens[i]);
    }
    const TokenSequences& words = settings.bad_words;
    for (const int* p = words.data; p < words.data + words.size; p += *p + 1) {
      if (ends_with(history, settings.prompt_length, position, p + 1, *p - 1)) mask(p[*p]);
    }
  }
};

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

// Passes over one slot's scores. Every filter keeps the tokens at or above some threshold, which is
// why nothing needs sorting. Tokens that tie at a threshold all stay. Results are indices into
// `vocabulary`.
template <class ThreadGroup>
struct Scores {
  const ThreadGroup& threads;
  const float* score;
  Vocabulary vocabulary;

  template <class Visit>
  HOST_DEVICE void for_each(Visit visit) const {
    threads.for_each(score, vocabulary.size, visit);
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

  // The Gumbel-max draw among the tokens at or above `threshold`.
  HOST_DEVICE int draw(float threshold, Candidate top, float temperature, uint64_t key) const {
    const float scale = 1 / temperature;
    Candidate winner{gumbel_noise(uniform(key, vocabulary.token(top.token))), top.token};
    for_each([&](int v, float x) {
      if (!(x >= threshold)) return;
      const float behind = (x - top.value) * scale, u = uniform(key, vocabulary.token(v));
      if (behind + gumbel_upper_bound(u) >= winner.value) {
        winner = ArgMax{}(winner, {behind + gumbel_noise(u), v});
      }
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
  const float *logits, *scores;
  Vocabulary vocabulary;

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int slot) const {
    if (step.slot_tokens[slot] < 0) return;
    const int row = step.entries[slot / step.width].row;
    const Settings& settings = batch.settings[row];
    const int64_t start = int64_t{slot} * vocabulary.size;
    const Scores<ThreadGroup> raw{threads, logits + start, vocabulary};
    const Scores<ThreadGroup> adjusted{threads, (settings.penalized ? scores : logits) + start,
                                       vocabulary};

    const Candidate top = raw.best_logit();
    const double total = raw.mass_from(-INFINITY, top.value, 1);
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
