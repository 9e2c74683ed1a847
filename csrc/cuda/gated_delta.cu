// The gated delta rule token by token: all of a decode step in one kernel, and under
// --deterministic of a prompt too.
//
// A block has one value head of one entry, and each of its eight warps keeps 16 rows of the matrix
// in registers. It loads them and replays the log while the kernel before it still runs. Then it
// takes the tokens in groups: the warps share out the convolutions, each runs its rows through all
// of the group, and each norms one token's output.
#include "gated_delta.cuh"

namespace tandem {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps, kGroup = kWarps;
constexpr int kInputSlots = 16, kInputVecs = 4 * kHeadVecs, kConvolvedVecs = 3 * kHeadVecs;
constexpr int kUpdateVecs = sizeof(Update) / sizeof(float4);
constexpr int kCopies = 1 + kSnapshots;
static_assert(kInputSlots >= 2 * kGroup && kGroup >= kTaps - 1);

struct alignas(8) Bf16x4 {
  Bf16 at[4];
};

// The matrix leaves few registers, so all else lies here.
struct Shared {
  Bf16x8 inputs[kInputSlots][kInputVecs];  // q, k, v and z as projected, by position
  Bf16x8 taps[kConvolvedVecs * kTaps];
  Update updates[kGroup];  // `delta` is v until the token has run
  float queries[kGroup][kHeadSize], outputs[kGroup][kHeadSize], norm[kHeadSize];
  StatePages copies[kCopies];
  const Bf16x8* parts[4];  // the head's q, k, v and z, of the span's first token
  float gates[kGroup][2];  // the 4 bytes that have b, and those that have a
  float a_log, dt_bias;
  int stops[kCopies];  // the position for which each copy is written, or -1
};

struct HeadRun {
  const GatedDeltaParams& p;
  Shared& shared;
  const RowSpan span;
  const int head = blockIdx.x, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int own_row = 16 * warp + lane / 4;
  MatrixRows matrix;

  __device__ auto lane_part(const float* vector) const {
    return [=, first = lane % 4](int i) {
      return reinterpret_cast<const float4*>(vector)[4 * i + first];
    };
  }

  __device__ const Bf16x8* projected(int position, int vec) const {
    const int64_t skipped = int64_t{position - span.begin} * (p.stride / 8);
    return shared.parts[vec / kHeadVecs] + skipped + vec % kHeadVecs;
  }

  __device__ const Bf16x8* input(int position, int vec) const {
    if (position >= span.begin) return projected(position, vec);
    return shared.copies[0].at<Bf16x8>(history_offset(p, max(position, 0), 0, vec));
  }

  // Each warp has a part of this: a copy's pages, or the weights of q, k, v or z.
  __device__ void set_up() const {
    if (warp < kCopies) {
      const int position = warp ? p.snapshot(span, warp - 1) : span.settled;
      if (position >= 0) shared.copies[warp].find(p, span.row, warp, head);
      if (lane == 0) shared.stops[warp] = position;
    } else if (const int part = warp - kCopies; part < 4) {
      if (lane == 0) shared.parts[part] = projected_vecs(p, span.first_token, head, part);
      if (part == 3) return copy_async(shared.norm + 4 * lane, p.norm + 4 * lane, true);
      const Bf16x8* taps = as_vecs(p.conv + p.column(head, part) * kTaps);
      for (int i = lane; i < kHeadVecs * kTaps; i += 32) {
        copy_async(&shared.taps[part * kHeadVecs * kTaps + i], taps + i, true);
      }
    } else if (lane == 0) {
      copy_async(&shared.a_log, p.a_log + head), copy_async(&shared.dt_bias, p.dt_bias + head);
    }
  }

  __device__ void fetch_history(int position) const {
    const int at = position - (kTaps - 1) + int(threadIdx.x / kInputVecs);
    const int vec = threadIdx.x % kInputVecs;
    if (at < position && vec < kConvolvedVecs) {
      copy_async(&shared.inputs[at & (kInputSlots - 1)][vec], input(at, vec), at >= 0);
    }
  }

  __device__ void fetch_group(int position) const {
    const int count = min(kGroup, span.end - position);
#pragma unroll 1
    for (int t = threadIdx.x / kInputVecs; t < count; t += kThreads / kInputVecs) {
      const int at = position + t, vec = threadIdx.x % kInputVecs;
      copy_async(&shared.inputs[at & (kInputSlots - 1)][vec], projected(at, vec), true);
    }
    if (warp == kWarps - 1 && lane < 2 * count) {
      const int64_t token = span.token(position + lane / 2);
      const int index = lane % 2 * p.value_heads + head;
      const Act* pair = p.projected + token * p.stride + p.column(0, 4) + index / 2 * 2;
      copy_async(&shared.gates[lane / 2][lane % 2],
                 p.gates ? p.gates + token * 2 * p.value_heads + index
                         : reinterpret_cast<const float*>(pair));
    }
  }

  // 0 for b, and 1 for a.
  __device__ float gate(int t, int which) const {
    const float& word = shared.gates[t][which];
    const int half = (which * p.value_heads + head) % 2;
    return p.gates ? word : to_float(reinterpret_cast<const Bf16*>(&word)[half]);
  }

  __device__ void replay(int count) {
    for (int first = 0; first < count; first += kGroup) {
      const int updates = min(kGroup, count - first);
      for (int i = threadIdx.x; i < updates * kUpdateVecs; i += kThreads) {
        copy_async(reinterpret_cast<float4*>(shared.updates) + i,
                   shared.copies[0].at<float4>(p.layout.update_at(first) + i * sizeof(float4)),
                   true);
      }
      wait_all_copies(), __syncthreads();
#pragma unroll 1
      for (int t = 0; t < updates; ++t) {
        const Update& u = shared.updates[t];
        matrix.apply(lane_part(u.key), {u.delta[own_row], u.delta[own_row + 8]}, u.decay);
      }
      if (first + kGroup < count) __syncthreads();
    }
  }

  // The rest of a state whose matrix is for `position`. The whole block calls it.
  __device__ void complete_state(int copy, int position) const {
    const int at = position - (kTaps - 1) + int(threadIdx.x) / kInputVecs;
    const int vec = threadIdx.x % kInputVecs;
    if (0 <= at && at < position && vec < kConvolvedVecs) {
      *shared.copies[copy].at<Bf16x8>(history_offset(p, at, 0, vec)) = *input(at, vec);
    }
    if (threadIdx.x == 0) *shared.copies[copy].at<int>(p.layout.header) = position;
    __syncthreads();
  }

  // By a warp, for a token's q, k or v. Each lane has four channels.
  __device__ void convolve(int position, int t, int part) const {
    const int quad = 32 * part + lane;
    const Bf16x8 taps[2] = {shared.taps[2 * quad], shared.taps[2 * quad + 1]};
    float x[4] = {}, squares = 0;
    Bf16x4 in;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      const int slot = (position - (kTaps - 1) + tap) & (kInputSlots - 1);
      in = reinterpret_cast<const Bf16x4*>(shared.inputs[slot])[quad];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        x[i] = fmaf(to_float(in.at[i]), to_float(taps[i / 2].at[i % 2 * kTaps + tap]), x[i]);
      }
    }
    if (position >= span.end - p.layout.history_slots) {
      *shared.copies[0].at<Bf16x4>(p.layout.input_at(position) + quad * sizeof in) = in;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] = swiglu_of(x[i], 1), squares = fmaf(x[i], x[i], squares);
    if (part == 2) {
      reinterpret_cast<float4*>(shared.updates[t].delta)[lane] = {x[0], x[1], x[2], x[3]};
      return;
    }
    const float scale = rsqrtf((warp_sum(squares) + kL2NormEps) * (part ? 1 : kHeadSize));
    float* out = part ? shared.updates[t].key : shared.queries[t];
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      *reinterpret_cast<float2*>(out + key_place(4 * lane + i)) = {x[i] * scale, x[i + 1] * scale};
    }
  }

  __device__ void advance(int t) {
    Update& u = shared.updates[t];
    const float2 v = {u.delta[own_row], u.delta[own_row + 8]};
    const float2 known = matrix.times(lane_part(u.key));
    const float2 delta = {u.beta * fmaf(-u.decay, known.x, v.x),
                          u.beta * fmaf(-u.decay, known.y, v.y)};
    __syncwarp();  // all have read v; it also makes them read k again, and not keep 32 registers
    matrix.apply(lane_part(u.key), delta, u.decay);
    const float2 out = matrix.times(lane_part(shared.queries[t]));
    if (lane % 4) return;
    u.delta[own_row] = delta.x, u.delta[own_row + 8] = delta.y;
    shared.outputs[t][own_row] = out.x, shared.outputs[t][own_row + 8] = out.y;
  }

  // By each warp for its own token: the gated norm, and the entry of the log.
  __device__ void finish(int position, int log_start) const {
    const Bf16x8* inputs = shared.inputs[position & (kInputSlots - 1)];
    Bf16x4 z = reinterpret_cast<const Bf16x4*>(inputs + kConvolvedVecs)[lane];
    const float4 o = reinterpret_cast<const float4*>(shared.outputs[warp])[lane];
    const float x[4] = {o.x, o.y, o.z, o.w};
    float squares = 0;
    for (const float value : x) squares = fmaf(value, value, squares);
    const float scale = rsqrtf(fmaf(warp_sum(squares), 1.0f / kHeadSize, p.eps));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      z.at[i] = to_act(swiglu_of(to_float(z.at[i]), x[i] * scale * shared.norm[4 * lane + i]));
    }
    reinterpret_cast<Bf16x4*>(p.out)[(span.token(position) * p.value_heads + head) * 32 + lane] = z;
    if (position < log_start) return;
    for (int i = lane; i < kUpdateVecs; i += 32) {
      *shared.copies[0].at<float4>(p.layout.update_at(position - log_start) + i * sizeof(float4)) =
          reinterpret_cast<const float4*>(&shared.updates[warp])[i];
    }
  }

  __device__ void run_group(int position, int count, int log_start) {
    wait_all_copies(), __syncthreads();
    if (warp == kWarps - 1 && lane < count) {
      shared.updates[lane].decay = expf(log_decay_of(gate(lane, 1), shared.a_log, shared.dt_bias));
      shared.updates[lane].beta = beta_of(gate(lane, 0));
    }
#pragma unroll 1
    for (int i = warp; i < 3 * count; i += kWarps) convolve(position + i / 3, i / 3, i % 3);
    __syncthreads();
    fetch_group(position + count);
#pragma unroll 1
    for (int t = 0; t < count; ++t) advance(t);
    __syncthreads();
    if (warp < count) finish(position + warp, log_start);
  }

  // Stores the matrix where it is due. Returns how many tokens may run before it is due again.
  __device__ int store_due(int position, int first_copy) const {
    int count = min(kGroup, span.end - position);
#pragma unroll 1
    for (int copy = first_copy; copy < kCopies; ++copy) {
      const int stop = shared.stops[copy];
      if (stop == position) matrix.store(shared.copies[copy], warp);
      if (stop > position) count = min(count, stop - position);
    }
    return count;
  }

  __device__ void run() {
    const bool follows_chunks = runs_in_chunks(p, blockIdx.y, span);
    const int first = follows_chunks ? span.settled : span.begin;
    set_up();
    __syncthreads();

    // Most blocks of a large batch start long after the kernel before, so they ask for all at once.
    const bool waits_first = follows_chunks || gridDim.x * gridDim.y > 256;
    if (waits_first) wait_for_prior_kernels();
    const int header = __ldcg(shared.copies[0].at<int>(p.layout.header));
    if (first > 0 && first < span.end) matrix.load(shared.copies[0], warp);
    fetch_history(first);
    if (waits_first) fetch_group(first);
    const int replayed = follows_chunks ? 0 : p.layout.updates_before(span.begin, header);
    replay(replayed);
    if (!waits_first) wait_for_prior_kernels(), fetch_group(first);

    const LogPlan plan(p.layout, span, replayed);
    const int log_start = follows_chunks ? first : plan.start;
    if (span.settled > span.begin) {
#pragma unroll 1
      for (int copy = kSnapshots; copy >= !follows_chunks; --copy) {  // they read copy 0's history
        if (shared.stops[copy] >= 0) complete_state(copy, shared.stops[copy]);
      }
    }
    const int first_copy = follows_chunks ? kCopies : plan.stores_matrix ? 0 : 1;
    for (int position = first;;) {
      const int count = store_due(position, first_copy);
      if (count == 0) break;
      run_group(position, count, log_start);
      position += count;
    }
    if (threadIdx.x == 0) *shared.copies[0].at<int>(p.layout.header) = log_start;
  }
};

__global__ void __launch_bounds__(kThreads, 2)
    gated_delta_kernel(const __grid_constant__ GatedDeltaParams p) {
  __shared__ Shared shared;
  invalidate_l1();
  const RowSpan span = p.span(blockIdx.y);
  if (span.is_empty()) return wait_for_prior_kernels();
  HeadRun{p, shared, span}.run();
}

}  // namespace

void gated_delta(const GatedDeltaParams& params, Workspace workspace) {
  GatedDeltaParams p = params;
  if (p.key_size != kHeadSize || p.value_size != kHeadSize || p.conv_size != kTaps) {
    throw std::invalid_argument("a GPU needs heads of 128 and a convolution of 4");
  }
  require_multiple_of_8(p.stride);
  if ((p.layout.bytes >> p.cache.page_shift) + 2 > kMaxStatePages) {
    throw std::invalid_argument("pages of " + std::to_string(1 << p.cache.page_shift) +
                                " bytes are too small for a recurrent state; raise --block-size");
  }
  if (workspace.deterministic || p.decodes == p.entries) p.scratch = nullptr;
  if (p.scratch) gated_delta_chunks(p);
  launch(gated_delta_kernel, dim3(p.value_heads, p.entries), kThreads, p);
}

}  // namespace tandem
