// Paged causal attention. One task is a few tokens, with a group of query heads that share a KV
// head. A "row" is one token with one of those heads.
//
// Prompt, decode and verify tokens all take this path, read only the cache, and sum over positions
// in order. A token's result therefore depends on nothing but its position and its context.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "../attention.h"
#include "attention_tiles.h"
#include "thread_pool.h"
#include "vec.h"

namespace tandem {
namespace {

constexpr int kTaskRows = 24;

// Turns scores into unnormalized weights and returns their sum, with that of any sink.
float exponentiate(float* scores, int size, float scale, const Bf16* sink) {
  Vec tops = splat(scores[0]);
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) tops = load(scores + i) > tops ? load(scores + i) : tops;
  float top = scores[0];
  for (int lane = 0; lane < kLanes; ++lane) top = std::max(top, tops[lane]);
  for (; i < size; ++i) top = std::max(top, scores[i]);

  Vec total{};
  for (i = 0; i + kLanes <= size; i += kLanes) {
    const Vec weights = exponential((load(scores + i) - top) * scale);
    store(scores + i, weights), total += weights;
  }
  if (i < size) {
    store(scores + i, exponential((load(scores + i, size - i) - top) * scale), size - i);
    total += load(scores + i, size - i);
  }
  return sum_lanes(total) + (sink ? std::exp(to_float(*sink) - top * scale) : 0);
}

// `fp8_to_float` of kLanes codes. No step makes a subnormal float, which would be slow.
Vec load_fp8_codes(const int8_t* codes) {
  Bits bits;
  for (int lane = 0; lane < kLanes; ++lane) bits[lane] = codes[lane];  // extends the sign
  const Vec normal = (Vec)(((bits & 0x7f) << 20) + (120 << 23));
  const Vec subnormal = normal + normal - 0x1p-6f;  // the lesser just where the exponent is 0
  return (Vec)((Bits)(subnormal < normal ? subnormal : normal) | (bits & 0x80000000));
}

// `count` vectors of a slab as floats, valid until this thread's next call.
const float* read(const KVCache& cache, int block, int slab, int slot, int count) {
  if (!cache.is_quantized()) return cache.vector(block, slab, slot);
  const int dim = cache.head_dim;
  thread_local std::vector<float> memory;
  memory.resize(std::max(memory.size(), size_t{1} * count * dim));
  float* __restrict out = memory.data();
  const int8_t* __restrict codes = cache.vector<int8_t>(block, slab, slot);
  const float* scales = cache.scale(block, slab, slot);
  for (int i = 0; i < count * dim; i += 16) {
    const float scale = scales[i / dim];
    if (cache.element == KVElement::kFp8) {
      for (int j = i; j < i + 16; j += kLanes) store(out + j, load_fp8_codes(codes + j) * scale);
    } else {
      for (int j = i; j < i + 16; ++j) out[j] = codes[j] * scale;
    }
  }
  return out;
}

void prefetch_slab(const KVCache& cache, int block, int slab) {
  const char* first = cache.vector<char>(block, slab, 0);
  for (int at = 0; at < std::min(cache.slab_bytes, 4096); at += 64) __builtin_prefetch(first + at);
}

// Turns one head's scores for the keys from `begin` on into weights, and returns their sum.
float softmax_weights(const AttentionParams& a, int head, float* scores, int begin, int size) {
  for (int i = 0; a.soft_cap && i < size; ++i) {
    scores[i] = std::tanh(scores[i] * (a.scale / a.soft_cap));
  }
  std::fill_n(scores, std::max(a.first_key - begin, 0), -INFINITY);
  const Bf16* sink = a.sinks ? a.sinks + head : nullptr;
  return exponentiate(scores, size, a.soft_cap ? a.soft_cap : a.scale, sink);
}

void apply_gate(float* out, const float* gate, int dim) {
  for (int d = 0; d < dim; d += kLanes) {
    store(out + d, load(out + d) / (1 + exponential(-load(gate + d))));
  }
}

struct Row {
  const float* query;
  int64_t index;  // among all tokens' heads
  int head;
  int begin, end;  // the positions that it sees
  float total;
};

// Rows of one request. Each has a score for every position that any of them sees. Dim is the head
// size where it is known when compiling, else 0.
template <int Dim>
class RowTile {
 public:
  RowTile(const AttentionParams& a, int first_token, int tokens, int first_head, int group)
      : a_(a),
        dim_(Dim ? Dim : a.cache.head_dim),
        key_slab_(first_head / (a.heads / a.cache.heads)),
        blocks_(a.state.batch.blocks_of(a.state.step.token_rows[first_token])) {
    thread_local std::vector<Row> rows;
    thread_local std::vector<float> scores;
    rows.clear();
    for (int64_t token = first_token; token < first_token + tokens; ++token) {
      const int position = a.state.step.positions[token];
      const int end = (a.last_keys ? a.last_keys[token] : position) + 1;
      for (int head = first_head; head < first_head + group; ++head) {
        const float* query = a.queries + (token * a.stride + (head << a.gated)) * dim_;
        rows.push_back({query, token * a.heads + head, head, a.window_start(position), end, 0});
      }
    }
    rows_ = rows.data(), count_ = rows.size(), begin_ = rows.front().begin, end_ = rows.back().end;
    scores.resize(std::max(scores.size(), rows.size() * (end_ - begin_)));
    scores_ = scores.data();
  }

  void attend() {
    const int value_slab = key_slab_ + a_.cache.slabs - a_.cache.heads;
    prefetch_slab(a_.cache, block_at(begin_), key_slab_);
    each_block(key_slab_, value_slab, [&](auto... block) { score(block...); });
    for (int r = 0; r < count_; ++r) {
      Row& row = rows_[r];
      row.total =
          softmax_weights(a_, row.head, scores(r, row.begin), row.begin, row.end - row.begin);
      std::fill_n(out(r), dim(), 0.0f);
    }
    each_block(value_slab, value_slab, [&](auto... block) { add_values(block...); });
    for (int r = 0; r < count_; ++r) {
      const float total = rows_[r].total;
      for (int d = 0; d < dim(); d += kLanes) store(out(r) + d, load(out(r) + d) / total);
      if (a_.gated) apply_gate(out(r), rows_[r].query + dim(), dim());
    }
  }

 private:
  int dim() const { return Dim ? Dim : dim_; }
  float* out(int r) const { return a_.out + rows_[r].index * dim(); }
  float* scores(int r, int position) const {
    return scores_ + int64_t{r} * (end_ - begin_) + (position - begin_);
  }

  int block_at(int position) const { return blocks_[position / a_.cache.block_size]; }

  // Calls visit(block, its vectors, the first one's position, how many, the floats to prefetch).
  // The processor cannot guess the next block, which after the last is the first of `next_slab`.
  template <class Visit>
  void each_block(int slab, int next_slab, Visit visit) const {
    const KVCache& cache = a_.cache;
    for (int first = begin_, count; first < end_; first += count) {
      const int block = block_at(first), slot = first % cache.block_size;
      count = std::min(cache.block_size - slot, end_ - first);
      const bool is_last = first + count == end_;
      const int ahead = block_at(is_last ? begin_ : first + count),
                its_slab = is_last ? next_slab : slab;
      if (cache.is_quantized()) prefetch_slab(cache, ahead, its_slab);
      const float* next = cache.is_quantized() ? nullptr : cache.vector(ahead, its_slab, 0);
      visit(block, read(cache, block, slab, slot, count), first, count, next);
    }
  }

  void score(int block, const float* keys, int first, int count, const float* next) const {
    const int rope_dim = a_.cache.rope_dim;
    for_row_tiles(count_, [&](int r, auto size) {
      const float *queries[size()], *rotated[size()];
      float* own[size()];
      for (int i = 0; i < size(); ++i)
        queries[i] = rows_[r + i].query, own[i] = scores(r + i, first);
      dot_keys<false>(queries, keys, count, dim(), own, r ? nullptr : next);
      if (!rope_dim) return;
      for (int i = 0; i < size(); ++i) rotated[i] = a_.rotated + rows_[r + i].index * rope_dim;
      dot_keys<true>(rotated, a_.cache.rotated(block, 0), count, rope_dim,
                     own);  // it has no window
    });
  }

  // A row must not touch a value that it does not see, which may have overflowed.
  void add_values(int, const float* values, int first, int count, const float* next) const {
    constexpr int kVectors = Dim ? 4 : 1;
    for_row_tiles(count_, [&](int r, auto size) {
      float* sums[size()];
      const float* weights[size()];
      for (int i = 0; i < size(); ++i) sums[i] = out(r + i), weights[i] = scores(r + i, first);
      if (rows_[r + size() - 1].begin <= first && first + count <= rows_[r].end) {
        return accumulate<kVectors>(weights, values, count, dim(), sums, r ? nullptr : next);
      }
      for (int i = 0; i < size(); ++i) {
        const int skipped = std::max(rows_[r + i].begin - first, 0);
        const int seen = std::min(rows_[r + i].end - first, count) - skipped;
        if (seen <= 0) continue;
        accumulate<kVectors, 1>({weights[i] + skipped}, values + skipped * dim(), seen, dim(),
                                {sums[i]});
      }
    });
  }

  const AttentionParams& a_;
  int dim_, key_slab_;
  const int* blocks_;
  Row* rows_;  // their spans of positions never fall
  int count_, begin_, end_;
  float* scores_;
};

template <int Dim>
void attend(const AttentionParams& a, int first_token, int end, int first_head, int group) {
  const int* rows = a.state.step.token_rows;
  for (int first = first_token, next; first < end; first = next) {
    for (next = first + 1; next < end && rows[next] == rows[first];) ++next;
    if (rows[first] >= 0) RowTile<Dim>(a, first, next - first, first_head, group).attend();
  }
}

}  // namespace

void attention(const AttentionParams& a, Workspace) {
  const auto run = a.cache.head_dim == 64    ? attend<64>
                   : a.cache.head_dim == 128 ? attend<128>
                   : a.cache.head_dim == 256 ? attend<256>
                   : a.cache.head_dim == 512 ? attend<512>
                                             : attend<0>;
  // All of MLA's heads share one KV head, and as one group they would keep a decoding token on one
  // thread.
  const int group = a.cache.rope_dim ? std::gcd(a.heads, 8) : a.heads / a.cache.heads;
  // A prompt's tokens share each key while it is in the L1 cache.
  const int each = a.entries > a.decodes ? std::max(kTaskRows / group, 1) : 1;
  const int tiles = ceil_div(a.tokens, each);
  // Group by group, so that neighbouring tasks read the same keys.
  parallel_for(tiles * (a.heads / group), [&](int i) {
    const int first = i % tiles * each;
    run(a, first, std::min(first + each, a.tokens), i / tiles * group, group);
  });
}

void latent_attention(const AttentionParams& a, const RotateQueriesParams& rotation,
                      Workspace workspace) {
  rotate_queries(a.state, rotation, a.tokens);
  attention(a, workspace);
}

}  // namespace tandem
