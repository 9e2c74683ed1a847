// Penalties, biases and grammar masks, for both back ends. `sample` and `draft` begin with this, so
// it needs no launch of its own.
#pragma once

#include <cmath>

#include "batch.h"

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

  // Returns what to draw the slot's token from: its scores, or else its logits.
  template <class ThreadGroup>
  HOST_DEVICE const float* operator()(const ThreadGroup& threads, int row, int slot) const {
    const Settings& settings = batch.settings[row];
    const float* in = logits + int64_t{slot} * vocabulary.size;
    if (!settings.penalized) return in;
    float* out = scores + int64_t{slot} * vocabulary.size;
    const int* history = batch.tokens_of(row);
    const int position = batch.length[row] + slot % step.width;
    const Mask mask{settings.guided && masks ? masks + int64_t{slot} * ceil_div(vocabulary.size, 32)
                                             : nullptr};

    if (mask.bits && !has_penalties(settings) && !has_biases_or_bans(settings, position)) {
      keep_allowed(threads, mask, in, out);
    } else {
      apply_penalties(threads, settings, history, position, in, out);
      threads.sync();
      for (int i = threads.rank; i < settings.num_biases; i += threads.size) {
        const int v = vocabulary.index_of(settings.bias_tokens[i]);
        if (v >= 0) out[v] += settings.bias_values[i];
      }
      threads.sync();
      if (threads.rank == 0) mask_banned_tokens(settings, history, position, out);
      if (mask.bits) apply_mask(threads, mask, in, out);
    }
    threads.sync();
    return out;
  }

  struct Mask {
    const uint32_t* bits;

    HOST_DEVICE bool allows(unsigned v) const { return bits[v / 32] >> v % 32 & 1; }
  };

  static HOST_DEVICE bool has_penalties(const Settings& settings) {
    return settings.repetition_penalty != 1 || settings.frequency_penalty != 0 ||
           settings.presence_penalty != 0;
  }

  static HOST_DEVICE bool has_biases_or_bans(const Settings& settings, int position) {
    return settings.num_biases || settings.bad_words.size ||
           position - settings.prompt_length < settings.min_tokens;
  }

  template <class ThreadGroup>
  HOST_DEVICE void apply_penalties(const ThreadGroup& threads, const Settings& settings,
                                   const int* history, int position, const float* in,
                                   float* out) const {
    if (!has_penalties(settings)) {
      return threads.transform(in, out, vocabulary.size, [](int, float x) { return x; });
    }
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
    threads.transform(in, out, vocabulary.size,
                      [&](int v, float x) { return penalized(settings, x, out[v]); });
  }

  // If the grammar allows only what `mask_banned_tokens` has masked, the grammar wins.
  template <class ThreadGroup>
  HOST_DEVICE void apply_mask(const ThreadGroup& threads, Mask mask, const float* in,
                              float* out) const {
    int left = 0;
    threads.sync();
    threads.transform(out, out, vocabulary.size, [&](int v, float x) {
      if (!mask.allows(v)) x = -INFINITY;
      left += x > -INFINITY;
      return x;
    });
    if (threads.sum(left) == 0) keep_allowed(threads, mask, in, out);
  }

  template <class ThreadGroup>
  HOST_DEVICE void keep_allowed(const ThreadGroup& threads, Mask mask, const float* in,
                                float* out) const {
    threads.transform(in, out, vocabulary.size,
                      [&](int v, float x) { return mask.allows(v) ? x : -INFINITY; });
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

}  // namespace tandem
