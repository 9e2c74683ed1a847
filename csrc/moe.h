// The two ends of a mixture of experts, written once for both back ends. One team handles one
// packed token. Between them, multiply_packed gives the token a row for each of its experts, best
// first.
#pragma once

#include <cmath>

#include "quant_gemm.h"

namespace tandem {

struct Route {
  const int* token_rows;
  float* logits;      // [tokens, 2, experts], two parts to add up; used as scratch
  const float* bias;  // [experts] or null
  int experts, chosen, groups, kept_groups;
  bool sigmoid;   // or softmax
  float* shares;  // [tokens, chosen], the chosen experts' scores
  Members members;

  // Nothing is sorted: each expert counts those that beat it, and the lower index wins a tie.
  template <class Team>
  HOST_DEVICE void operator()(const Team& team, int64_t t) const {
    if (token_rows[t] < 0) return;
    float *scores = logits + 2 * t * experts, *keys = scores + experts;
    score(team, scores, keys);
    team.sync();
    for (int e = team.rank; kept_groups < groups && e < experts; e += team.size) {
      if (!is_kept(keys, e / (experts / groups))) scores[e] = -1;
    }
    team.sync();
    for (int e = team.rank; e < experts; e += team.size) {
      const float key = keys[e];
      int place = 0;
      for (int i = 0; i < experts; ++i) place += (scores[i] >= 0) & beats(keys[i], i, key, e);
      if (scores[e] < 0 || place >= chosen) continue;
      shares[t * chosen + place] = scores[e];
      members.rows[e * members.capacity + team.take(members.counts + e)] = t * chosen + place;
    }
  }

  template <class Team>
  HOST_DEVICE void score(const Team& team, float* scores, float* keys) const {
    float top = -INFINITY, total = 0;
    for (int e = team.rank; e < experts; e += team.size) top = fmaxf(top, scores[e] += keys[e]);
    if (!sigmoid) {
      top = team.reduce(top, [](float a, float b) { return fmaxf(a, b); });
      for (int e = team.rank; e < experts; e += team.size) total += expf(scores[e] - top);
      total = team.sum(total);
    }
    for (int e = team.rank; e < experts; e += team.size) {
      const float share = sigmoid ? 1 / (1 + expf(-scores[e])) : expf(scores[e] - top) / total;
      scores[e] = share >= 0 ? share : 0;  // a NaN would win every place
      keys[e] = scores[e] + (bias ? bias[e] : 0);
    }
  }

  HOST_DEVICE bool is_kept(const float* keys, int group) const {
    const float own = rating(keys, group);
    int place = 0;
    for (int g = 0; g < groups; ++g) place += beats(rating(keys, g), g, own, group);
    return place < kept_groups;
  }

  HOST_DEVICE float rating(const float* keys, int group) const {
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

// Adds up a token's rows in order, and empties the members for the next layer.
struct Mix {
  const int* token_rows;
  const Act* results;   // [tokens, chosen, width]
  const float* shares;  // [tokens, chosen]
  int experts, chosen, width;
  float least_total, scale;  // no division by the total if the first is negative
  bool adds;                 // to what `out` holds
  Act* out;
  int* counts;

  template <class Team>
  HOST_DEVICE void operator()(const Team& team, int64_t t) const {
    for (int e = team.rank; t == 0 && e < experts; e += team.size) counts[e] = 0;
    if (token_rows[t] < 0) return;
    const float* own = shares + t * chosen;
    float total = 0;
    for (int j = 0; j < chosen; ++j) total += own[j];
    const float factor = least_total < 0 ? scale : scale / fmaxf(total, least_total);
    for (int i = team.rank; i < width; i += team.size) {
      float sum = 0;
      for (int j = 0; j < chosen; ++j) sum += own[j] * widen(results[(t * chosen + j) * width + i]);
      Act& target = out[t * width + i];
      assign(target, sum * factor + (adds ? widen(target) : 0));
    }
  }

  static HOST_DEVICE void assign(float& target, float value) { target = value; }
  static HOST_DEVICE void assign(Bf16& target, float value) { target = nearest_bf16(value); }
};

void route(const Route& op, int tokens);
void mix(const Mix& op, int tokens);

}  // namespace tandem
