// The gated delta rule, token by token. One task is one value head of one entry: it gathers the
// head's state from its pages, and writes back the parts that change.
#include "../gated_delta.h"

#include <algorithm>
#include <vector>

#include "thread_pool.h"
#include "vec.h"

namespace tandem {
namespace {

class HeadTask {
 public:
  HeadTask(const GatedDeltaParams& p, const RowSpan& span, int head)
      : p_(p),
        span_(span),
        head_(head),
        channels_(2 * p.key_size + p.value_size),
        matrix_(p.value_size * p.key_size),
        taps_(p.conv_size * channels_),
        inputs_(p.conv_size * channels_),
        convolved_(channels_),
        update_(p.layout.update_bytes / sizeof(float)) {
    for (int part = 0; part < 3; ++part) {
      const Bf16* weights = p.conv + p.column(head, part) * p.conv_size;
      for (int i = 0; i < size_of(part); ++i) {
        for (int tap = 0; tap < p.conv_size; ++tap) {
          taps_[tap * channels_ + part * p.key_size + i] = to_float(*weights++);
        }
      }
    }
  }

  void run() {
    const DeltaStateLayout& layout = p_.layout;
    const LogPlan plan(layout, span_, span_.begin ? restore() : 0);
    for (int position = span_.begin;; ++position) {
      if (plan.stores_matrix && position == span_.settled) store_matrix(0, position);
      for (int i = 0; i < kSnapshots; ++i) {
        if (position == p_.snapshot(span_, i)) store_snapshot(1 + i, position);
      }
      if (position == span_.end) break;
      convolve(position);
      advance(span_.token(position));
      if (position >= span_.end - layout.history_slots) store_input(0, position);
      if (position >= plan.start) {
        write(0, layout.update_at(position - plan.start), update_.data(), layout.update_bytes);
      }
    }
  }

 private:
  int size_of(int part) const { return part < 2 ? p_.key_size : p_.value_size; }
  float* input(int position) {  // zeros before position 0
    return inputs_.data() + (position + p_.conv_size) % p_.conv_size * channels_;
  }
  float* deltas() { return update_.data() + p_.key_size; }
  float& decay() { return deltas()[p_.value_size]; }

  // Calls visit(address, bytes before it, bytes) for each page that has a part of this range.
  template <class Visit>
  void for_pages(int copy, int offset, int bytes, Visit visit) const {
    for (int done = 0; done < bytes;) {
      const int before = p_.cache.in_page(p_.state_start(head_) + offset + done);
      const int count = std::min(bytes - done, (1 << p_.cache.page_shift) - before);
      visit(p_.state_at(span_.row, copy, head_, offset + done), done, count);
      done += count;
    }
  }

  void read(int offset, void* to, int bytes) const {
    for_pages(0, offset, bytes, [&](const char* page, int done, int count) {
      std::memcpy(static_cast<char*>(to) + done, page, count);
    });
  }

  void write(int copy, int offset, const void* from, int bytes) const {
    for_pages(copy, offset, bytes, [&](char* page, int done, int count) {
      std::memcpy(page, static_cast<const char*>(from) + done, count);
    });
  }

  // Brings the matrix and the inputs to the span's start. Returns how many updates that took.
  int restore() {
    const DeltaStateLayout& layout = p_.layout;
    int header;
    read(0, matrix_.data(), layout.header);
    read(layout.header, &header, sizeof header);
    for (int at = std::max(span_.begin - p_.conv_size + 1, 0); at < span_.begin; ++at) {
      read(layout.input_at(at), input(at), layout.input_bytes);
    }
    const int count = layout.updates_before(span_.begin, header);
    for (int slot = 0; slot < count; ++slot) {
      read(layout.update_at(slot), update_.data(), layout.update_bytes);
      for (int v = 0; v < p_.value_size; ++v) apply_update(v);
    }
    return count;
  }

  void store_matrix(int copy, int position) const {
    write(copy, 0, matrix_.data(), p_.layout.header);
    write(copy, p_.layout.header, &position, sizeof position);
  }

  void store_input(int copy, int position) {
    write(copy, p_.layout.input_at(position), input(position), p_.layout.input_bytes);
  }

  void store_snapshot(int copy, int position) {
    store_matrix(copy, position);
    for (int at = std::max(position - p_.conv_size + 1, 0); at < position; ++at) {
      store_input(copy, at);
    }
  }

  void convolve(int position) {
    const float* projected = p_.projected + span_.token(position) * p_.stride;
    for (int part = 0; part < 3; ++part) {
      std::copy_n(projected + p_.column(head_, part), size_of(part),
                  input(position) + part * p_.key_size);
    }
    std::fill(convolved_.begin(), convolved_.end(), 0.0f);
    float* sums = convolved_.data();
    for (int tap = 0; tap < p_.conv_size; ++tap) {
      const float *x = input(position - p_.conv_size + 1 + tap), *w = &taps_[tap * channels_];
      for (int i = 0; i < channels_; i += kLanes) {
        store(sums + i, multiply_add(load(x + i), load(w + i), load(sums + i)));
      }
    }
    for (int i = 0; i < channels_; i += kLanes) {
      store(sums + i, swiglu_of(load(sums + i), splat(1)));
    }
  }

  // To one row of the matrix. New and replayed updates both come here, so they round alike.
  void apply_update(int v) {
    const int size = p_.key_size;
    const Vec delta = splat(deltas()[v]), kept = splat(decay());
    const float* key = update_.data();
    float* row = &matrix_[v * size];
    for (int i = 0; i < size; i += kLanes) {
      store(row + i, multiply_add(load(key + i), delta, load(row + i) * kept));
    }
  }

  void scale_to_length(float length, const float* x, float* out) const {
    const float scale = length / std::sqrt(dot(x, x, p_.key_size) + kL2NormEps);
    for (int i = 0; i < p_.key_size; ++i) out[i] = x[i] * scale;
  }

  void advance(int64_t token) {
    const int keys = p_.key_size, values = p_.value_size;
    float *query = convolved_.data(), *key = update_.data();
    float* out = p_.out + (token * p_.value_heads + head_) * values;
    scale_to_length(1 / std::sqrt(float(keys)), query, query);
    scale_to_length(1, query + keys, key);
    decay() = std::exp(log_decay_of(p_.a(token, head_), p_.a_log[head_], p_.dt_bias[head_]));
    const float beta = beta_of(p_.b(token, head_));
    for (int v = 0; v < values; ++v) {
      const float* row = &matrix_[v * keys];
      deltas()[v] = beta * (convolved_[2 * keys + v] - decay() * dot(row, key, keys));
      apply_update(v);
      out[v] = dot(row, query, keys);
    }
    const float* z = p_.projected + token * p_.stride + p_.column(head_, 3);
    const float scale = 1 / std::sqrt(dot(out, out, values) / values + p_.eps);
    for (int i = 0; i < values; i += kLanes) {
      store(out + i, swiglu_of(load(z + i), load(out + i) * scale * load(p_.norm + i)));
    }
  }

  const GatedDeltaParams& p_;
  const RowSpan span_;
  const int head_, channels_;
  std::vector<float> matrix_;     // [value_size, key_size]
  std::vector<float> taps_;       // [conv_size, channels]
  std::vector<float> inputs_;     // [conv_size, channels], by position
  std::vector<float> convolved_;  // q, k and v
  std::vector<float> update_;     // as in the log
};

}  // namespace

void gated_delta(const GatedDeltaParams& p, Workspace) {
  parallel_for(p.entries * p.value_heads, [&](int task) {
    const RowSpan span = p.span(task / p.value_heads);
    if (!span.is_empty()) HeadTask(p, span, task % p.value_heads).run();
  });
}

}  // namespace tandem
