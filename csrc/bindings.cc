// The functions that Python calls, for either back end: check the tensors, then launch.
//
// The bind_*.h files are headers of this one translation unit, because tvm-ffi's own headers take
// most of the time to compile.
#include "bind.h"
#include "bind_attention.h"
#include "bind_collectives.h"
#include "bind_eagle3.h"
#include "bind_expert_parallel.h"
#include "bind_gated_delta.h"
#include "bind_lora.h"
#include "bind_matmul.h"
#include "bind_mla_expanded.h"
#include "bind_moe.h"
#include "bind_multimodal_merge.h"
#include "bind_per_layer_input.h"
#include "bind_quant_gemm.h"
#include "bind_vision.h"
#include "cast_weight.h"
#include "random.h"

namespace tandem::binding {

// Checks the buffers of an InputBatch and a StepBuffers once, and returns their addresses in a form
// that the ops below take in place of twenty tensors.
Bytes bind(Fields fields, int block_size, int width) {
  const auto ints = [&](const char* name, std::initializer_list<int64_t> shape) {
    return data<int>(name, fields.at(name), shape);
  };
  State s{};
  Batch& b = s.batch;
  const int rows = b.max_rows = size(fields.at("tokens"), 0);
  b.max_length = size(fields.at("tokens"), 1);
  b.max_blocks = size(fields.at("block_table"), 1);
  b.free_capacity = size(fields.at("free_blocks"), 0);
  b.block_size = block_size;
  b.max_width = size(fields.at("sampled"), 0) / rows;
  REQUIRE(0 < width && width <= b.max_width) << "width " << width;
  REQUIRE(block_size > 0 && (block_size & (block_size - 1)) == 0) << "block size " << block_size;
  b.settings = reinterpret_cast<Settings*>(
      data<char>("settings", fields.at("settings"), {rows, sizeof(Settings)}));
  b.tokens = ints("tokens", {rows, b.max_length});
  b.length = ints("length", {rows});
  b.computed = ints("computed", {rows});
  b.num_drafts = ints("num_drafts", {rows});
  b.status = ints("status", {rows});
  b.block_table = ints("block_table", {rows, b.max_blocks});
  b.num_blocks = ints("num_blocks", {rows});
  b.tables = size(fields.at("table_parts"), 0);
  b.table_parts = ints("table_parts", {b.tables});
  b.state_width = size(fields.at("state_blocks"), 2);
  b.state_blocks = ints("state_blocks", {rows, 1 + kSnapshots, b.state_width});
  b.snapshot_positions = ints("snapshot_positions", {rows, kSnapshots});
  b.free_blocks = ints("free_blocks", {b.free_capacity});
  b.free_head = ints("free_head", {1});
  b.free_tail = ints("free_tail", {1});

  Step& t = s.step;
  t.max_tokens = size(fields.at("token_ids"), 0);
  t.width = width;
  t.entries = reinterpret_cast<Entry*>(ints("entries", {rows, 2}));
  t.offsets = ints("offsets", {rows + 1});
  t.token_ids = ints("token_ids", {t.max_tokens});
  t.token_rows = ints("token_rows", {t.max_tokens});
  t.positions = ints("positions", {t.max_tokens});
  t.coordinates = reinterpret_cast<Coordinates*>(ints("coordinates", {t.max_tokens, 3}));
  t.slot_tokens = ints("slot_tokens", {rows * width});
  t.sampled = ints("sampled", {rows * width});
  t.logprobs = data<float>("logprobs", fields.at("logprobs"), {rows * width});
  t.reports = reinterpret_cast<Report*>(ints("reports", {rows, 4}));
  return Bytes(reinterpret_cast<const char*>(&s), sizeof s);
}

void pack(Bytes bound, int entries, int tokens) {
  tandem::pack(unbind(bound, entries, tokens), entries, tokens);
}

Vocabulary vocabulary(const Tensor& logits, const Optional<Tensor>& ids,
                      const Optional<Tensor>& indices) {
  const int vocab = size(logits, 1);
  REQUIRE(ids.has_value() == indices.has_value()) << "ids and places go together";
  return {vocab, data<int>("ids", ids, {vocab}), data<int>("indices", indices, {vocab})};
}

void sample(Bytes bound, Tensor logits, Tensor scores, int entries, Optional<Tensor> masks) {
  const State s = unbind(bound, entries);
  const int vocab = size(logits, 1), slots = entries * s.step.width;
  const int* bits = data<int>("masks", masks, {slots, ceil_div(vocab, 32)});
  tandem::sample(s, data<float>("logits", logits, {slots, vocab}),
                 data<float>("scores", scores, {slots, vocab}), vocab,
                 reinterpret_cast<const uint32_t*>(bits), slots);
}

void gather_prompt_targets(Bytes bound, int entry, int first, Tensor packed, Tensor targets,
                           int count) {
  tandem::gather_prompt_targets(unbind(bound, entry + 1, first + count), entry, first,
                                data<int>("packed", packed, {count}),
                                data<int>("targets", targets, {count}), count);
}

void top_logprobs(Tensor logits, Tensor targets, Tensor counts, Tensor tokens, Tensor logprobs,
                  int first, int rows) {
  const int vocab = size(logits, 1), skipped = first * kLogprobsPerToken;
  tandem::top_logprobs(
      {data<float>("logits", logits, {rows, vocab}), vocab, data<int>("targets", targets, {rows}),
       data<int>("counts", counts, {rows}),
       data<int>("tokens", tokens, {first + rows, kLogprobsPerToken}) + skipped,
       data<float>("logprobs", logprobs, {first + rows, kLogprobsPerToken}) + skipped},
      rows);
}

template <auto Op>
void on_entries(Bytes bound, int entries) {
  Op(unbind(bound, entries), entries);
}

void begin_drafts(Bytes target, Bytes proposer, int entries, int lag) {
  REQUIRE(lag == 0 || lag == 1) << "a lag of " << lag;
  tandem::begin_drafts(unbind(target, entries), unbind(proposer, entries), entries, lag);
}

void keep_clusters(Tensor scores, int kept, Tensor cluster_of, Tensor logits, int rows) {
  const int clusters = size(scores, 1), vocab = size(logits, 1);
  REQUIRE(0 < kept && kept <= clusters) << kept << " of " << clusters << " clusters";
  tandem::keep_clusters({data<float>("scores", scores, {rows, clusters}),
                         data<int>("cluster_of", cluster_of, {vocab}),
                         data<float>("logits", logits, {rows, vocab}), clusters, vocab, kept},
                        rows);
}

void draft(Bytes target, Bytes proposer, Tensor logits, Tensor scores, int entries,
           Optional<Tensor> ids, Optional<Tensor> indices) {
  const State own = unbind(proposer, entries);
  const int vocab = size(logits, 1);
  REQUIRE(own.step.width == 1) << "a proposer samples one token at a time";
  tandem::draft(unbind(target, entries), own, data<float>("logits", logits, {entries, vocab}),
                data<float>("scores", scores, {entries, vocab}), vocabulary(logits, ids, indices),
                entries);
}

void load_hidden_states(Bytes bound, Tensor hidden, Tensor states, Tensor out, int tokens) {
  const int width = size(out, 1);
  tandem::load_hidden_states(unbind(bound, 1, tokens), data<Act>("hidden", hidden, {tokens, width}),
                             data<Act>("states", states, {1, width}),
                             data<Act>("out", out, {tokens, width}), width, tokens);
}

void save_hidden_states(Bytes bound, Tensor hidden, Tensor states, int tokens) {
  const int width = size(hidden, 1);
  tandem::save_hidden_states(unbind(bound, 1, tokens), data<Act>("hidden", hidden, {tokens, width}),
                             data<Act>("states", states, {1, width}), width, tokens);
}

void concat_rms_norm(Tensor left, Tensor right, Optional<Tensor> left_weight,
                     Optional<Tensor> right_weight, float eps, float offset, Tensor out,
                     int tokens) {
  REQUIRE(left_weight.has_value() == right_weight.has_value()) << "the weights go together";
  const int width = size(left, 1);
  tandem::concat_rms_norm(
      {data<float>("left", left, {tokens, width}), data<Act>("right", right, {tokens, width}),
       data<Bf16>("left_weight", left_weight, {width}),
       data<Bf16>("right_weight", right_weight, {width}), eps, offset,
       data<Act>("out", out, {tokens, 2 * width}), width},
      tokens);
}

void embed(Tensor ids, Tensor table, float scale, Tensor out, int tokens) {
  const int width = size(out, 1);
  tandem::embed(data<int>("ids", ids, {tokens}), matrix(table, size(table, 0), width), scale,
                data<float>("out", out, {tokens, width}), tokens);
}

void gather(Tensor indices, Tensor x, Tensor out, int count) {
  const int width = size(out, 1), *ids = data<int>("indices", indices, {count});
  const auto run = [&](auto value) {
    using T = decltype(value);
    tandem::gather(ids, reinterpret_cast<Act*>(data<T>("x", x, {1, width})),
                   reinterpret_cast<Act*>(data<T>("out", out, {count, width})),
                   width * sizeof(T) / sizeof(Act), count);
  };
  out.dtype() == dtype_of<float>() ? run(float{}) : run(Act{});
}

void rms_norm(Tensor residual, Optional<Tensor> delta, Tensor weight, float eps, Tensor out,
              float offset, Optional<Tensor> delta_weight, Optional<Tensor> scalar, int tokens) {
  const int width = size(out, 1);
  tandem::rms_norm(
      unpack_norm(residual, delta, weight, eps, offset, delta_weight, scalar, width, tokens),
      data<Act>("out", out, {tokens, width}), width, tokens);
}

void norm_in_place(Tensor x, Tensor weight, float eps, float offset, int tokens) {
  const int width = size(x, 1);
  tandem::norm_in_place(data<Act>("x", x, {tokens, width}), data<Bf16>("weight", weight, {width}),
                        eps, offset, width, tokens);
}

void sum_rms_norms(Tensor x, Tensor y, Tensor x_weight, Tensor y_weight, float eps, float offset,
                   int tokens) {
  const int width = size(x, 1);
  tandem::sum_rms_norms({data<Act>("x", x, {tokens, width}), data<Act>("y", y, {tokens, width}),
                         data<Bf16>("x_weight", x_weight, {width}),
                         data<Bf16>("y_weight", y_weight, {width}), eps, offset, width},
                        tokens);
}

void clamp(Tensor x, Tensor bounds, Tensor out, int first, int rows) {
  const int width = size(x, 1), out_width = size(out, 1);
  REQUIRE(0 <= first && first + width <= out_width) << width << " columns from " << first;
  tandem::clamp({data<Act>("x", x, {rows, width}), data<Bf16>("bounds", bounds, {2}),
                 data<Act>("out", out, {rows, out_width}) + first, width, out_width},
                rows);
}

void soft_cap(Tensor logits, float cap, int rows) {
  const int vocab = size(logits, 1);
  REQUIRE(cap > 0) << "a cap of " << cap;
  tandem::soft_cap(data<float>("logits", logits, {rows, vocab}), cap, vocab, rows);
}

const int* block_ids(const Tensor& ids, int count, int64_t limit) {
  const int* blocks = data<int>("ids", ids, {count}, kDLCPU);
  for (int i = 0; i < count; ++i) {
    REQUIRE(0 <= blocks[i] && blocks[i] < limit) << "no block " << blocks[i];
  }
  return blocks;
}

void copy_blocks(Tensor from, Tensor from_ids, int64_t from_first, Tensor to, Tensor to_ids,
                 int64_t to_first, int64_t values) {
  const int count = size(from_ids, 0), layers = size(from, 0), planes = size(from, 2);
  // Whole planes are contiguous, so they are copied as one.
  const int joined = values == from.size(3) && values == to.size(3) ? planes : 1;
  const auto list = [&](const Tensor& pool, const Tensor& ids, int64_t first) {
    Act* start = data<Act>("pool", pool, {layers, pool.size(1), planes, pool.size(3)});
    REQUIRE(0 <= first && 0 < values && first + values <= pool.size(3))
        << "no " << values << " values from " << first;
    const int* blocks = block_ids(ids, count, pool.size(1));
    const int64_t plane_bytes = joined * pool.size(3) * sizeof(Act);
    return BlockList{reinterpret_cast<char*>(start + first), pool.size(1), plane_bytes, blocks};
  };
  tandem::copy_blocks(list(from, from_ids, from_first), list(to, to_ids, to_first), count, layers,
                      planes / joined, joined * values * sizeof(Act));
}

void copy_host_blocks(Tensor pool, Tensor ids, Tensor host, Tensor slots, int64_t offset,
                      bool to_host) {
  const int count = size(ids, 0), layers = size(pool, 0);
  Act* blocks = data<Act>("pool", pool, {layers, pool.size(1), pool.size(2), pool.size(3)});
  char* rows = data<char>("host", host, {host.size(0), host.size(1)});
  const int64_t bytes = pool.size(2) * pool.size(3) * sizeof(Act);
  REQUIRE(0 <= offset && offset + layers * bytes <= host.size(1)) << "no block fits at " << offset;
  const BlockList list{reinterpret_cast<char*>(blocks), pool.size(1), bytes,
                       block_ids(ids, count, pool.size(1))};
  tandem::copy_host_blocks({list, rows + offset, host.size(1),
                            block_ids(slots, count, host.size(0)), count, layers, to_host});
}

void cast_weight(int64_t source, int type, int64_t row_stride, int64_t column_stride, Tensor out,
                 Tensor has_non_finite) {
  const int rows = size(out, 0), columns = size(out, 1);
  REQUIRE(0 <= type && type <= static_cast<int>(FloatType::kFloat32)) << "type " << type;
  tandem::cast_weight({reinterpret_cast<const void*>(source), static_cast<FloatType>(type),
                       row_stride, column_stride, data<Bf16>("out", out, {rows, columns}), columns,
                       data<float>("has_non_finite", has_non_finite, {1})},
                      rows);
}

void random_weights(Tensor out, int64_t first, int64_t stride, int64_t seed, float mean,
                    float deviation) {
  Bf16* values = data<Bf16>("out", out, {out.size(0), out.size(1)});
  tandem::random_weights({values, out.size(1), first, stride, uint64_t(seed), mean, deviation},
                         size(out, 0));
}

ffi::String instruction_set() { return tandem::instruction_set(); }

struct Borrow {
  void* address;
  ffi::Any owner;
  void AllocData(DLTensor* tensor) { tensor->data = address; }
  void FreeData(DLTensor*) {}
};

// A tensor over memory that `owner` keeps alive, or else the caller.
Tensor tensor_at(int64_t address, ffi::Shape shape, DLDataType dtype, ffi::Any owner) {
  return Tensor::FromNDAlloc(Borrow{reinterpret_cast<void*>(address), owner}, shape, dtype,
                             DLDevice{kDevice, 0});
}

int64_t address_of(Tensor tensor) {
  return reinterpret_cast<int64_t>(tensor.data_ptr()) + tensor.byte_offset();
}

template <class T>
Tensor view(int64_t address, ffi::Shape shape) {
  return tensor_at(address, shape, dtype_of<T>(), nullptr);
}

#ifndef TANDEM_CUDA
void repack(Tensor plain, Tensor repacked) {
  const int rows = size(plain, 0), columns = size(plain, 1);
  tandem::repack(data<Bf16>("plain", plain, {rows, columns}), rows, columns,
                 data<Bf16>("repacked", repacked, {padded(rows), columns}));
}

// Runs recorded calls without the GIL. Each call is a function and then its arguments.
void replay(ffi::Array<ffi::Array<ffi::Any>> calls) {
  for (const ffi::Array<ffi::Any>& call : calls) {
    const std::vector<ffi::Any> items(call.begin(), call.end());
    const std::vector<ffi::AnyView> arguments(items.begin() + 1, items.end());
    ffi::Any result;
    items[0].cast<ffi::Function>().CallPacked(arguments.data(), arguments.size(), &result);
  }
}
#endif

}  // namespace tandem::binding

EXPORT(bind, binding::bind)
EXPORT(pack, binding::pack)
EXPORT(sample, binding::sample)
EXPORT(advance, binding::on_entries<tandem::advance>)
EXPORT(gather_prompt_targets, binding::gather_prompt_targets)
EXPORT(top_logprobs, binding::top_logprobs)
EXPORT(draft_ngram, binding::on_entries<tandem::draft_ngram>)
EXPORT(begin_drafts, binding::begin_drafts)
EXPORT(keep_clusters, binding::keep_clusters)
EXPORT(draft, binding::draft)
EXPORT(load_hidden_states, binding::load_hidden_states)
EXPORT(save_hidden_states, binding::save_hidden_states)
EXPORT(concat_rms_norm, binding::concat_rms_norm)
EXPORT(embed, binding::embed)
EXPORT(gather, binding::gather)
EXPORT(rms_norm, binding::rms_norm)
EXPORT(norm_in_place, binding::norm_in_place)
EXPORT(sum_rms_norms, binding::sum_rms_norms)
EXPORT(clamp, binding::clamp)
EXPORT(soft_cap, binding::soft_cap)
EXPORT(copy_blocks, binding::copy_blocks)
EXPORT(copy_host_blocks, binding::copy_host_blocks)
EXPORT(random_weights, binding::random_weights)
EXPORT(enter_side_stream, tandem::enter_side_stream)
EXPORT(leave_side_stream, tandem::leave_side_stream)
EXPORT(join_side_stream, tandem::join_side_stream)
EXPORT(instruction_set, binding::instruction_set)
EXPORT(cast_weight, binding::cast_weight)
EXPORT(tensor_at, binding::tensor_at)
EXPORT(address_of, binding::address_of)
EXPORT(view, binding::view<tandem::Act>)
EXPORT(view_fp8, binding::view<binding::Fp8>)
EXPORT(view_bytes, binding::view<char>)
#ifndef TANDEM_CUDA
EXPORT(replay, binding::replay)
EXPORT(padded_rows, binding::padded)
EXPORT(repack, binding::repack)
EXPORT(set_threads, tandem::set_threads)
#endif
