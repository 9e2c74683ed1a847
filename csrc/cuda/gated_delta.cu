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
constexpr int kInputSlots = 16, kInputVecs = 3 * kHeadVecs;
constexpr int kUpdateVecs = sizeof(Update) / sizeof(float4);
constexpr int kCopies = 1 + kSnapshots;
static_assert(kInputSlots >= kGroup + kTaps - 1 && kMaxStatePages <= kThreads);

struct alignas(8) Bf16x4 {
  Bf16 at[4];
};

struct Shared {
  Bf16x8 inputs[kInputSlots][kInputVecs];  // q, k and v before the convolution, by position
  Bf16x8 taps[kInputVecs * kTaps];
  Update updates[kGroup];  // `delta` is v until the token has run
  alignas(16) float queries[kGroup][kHeadSize], outputs[kGroup][kHeadSize], norm[kHeadSize];
  StatePages copies[kCopies];
  int stops[kCopies];  // the position for which each copy is written, or -1
};

struct HeadRun {
  const GatedDeltaParams& p;
  Shared& shared;
  const RowSpan span;
  const int head = blockIdx.x, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int own_row = 16 * warp + lane / 4;
  MatrixRows matrix;
  float a = 0, b = 0;  // in the last warp, of a token of the next group

  __device__ bool has_gates() const { return warp == kWarps - 1 && lane < kGroup; }

  __device__ auto lane_part(const float* vector) const {
    return [=, first = lane % 4](int i) {
      return reinterpret_cast<const float4*>(vector)[4 * i + first];
    };
  }

  __device__ const Bf16x8* input(int position, int vec) const {
    const int part = vec / kHeadVecs;
    return position < span.begin
               ? shared.copies[0].at<Bf16x8>(history_offset(p, max(position, 0), 0, vec))
               : projected_vecs(p, span.token(position), head, part) + vec % kHeadVecs;
  }

  __device__ void fetch_weights() const {
    constexpr int kPartVecs = kHeadVecs * kTaps;
    const int i = threadIdx.x, norm_vec = i - 3 * kPartVecs;
    if (norm_vec < 0) {
      const Bf16x8* part = as_vecs(p.conv + p.column(head, i / kPartVecs) * kTaps);
      copy_async(&shared.taps[i], part + i % kPartVecs, true);
    } else if (norm_vec < kHeadSize / 4) {
      copy_async(shared.norm + 4 * norm_vec, p.norm + 4 * norm_vec, true);
    }
  }

  __device__ void fetch_inputs(int first, int count) const {
    for (int i = threadIdx.x; i < count * kInputVecs; i += kThreads) {
      const int position = first + i / kInputVecs, vec = i % kInputVecs;
      copy_async(&shared.inputs[position & (kInputSlots - 1)][vec], input(position, vec),
                 position >= 0);
    }
  }

  __device__ void fetch_group(int position) {
    const int count = min(kGroup, span.end - position);
    fetch_inputs(position, count);
    if (has_gates() && lane < count) {
      a = p.a(span.token(position + lane), head), b = p.b(span.token(position + lane), head);
    }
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
    if (0 <= at && at < position) {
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
    matrix.apply(lane_part(u.key), delta, u.decay);
    const float2 out = matrix.times(lane_part(shared.queries[t]));
    __syncwarp();
    if (lane % 4) return;
    u.delta[own_row] = delta.x, u.delta[own_row + 8] = delta.y;
    shared.outputs[t][own_row] = out.x, shared.outputs[t][own_row + 8] = out.y;
  }

  // By each warp for its own token: the gated norm, and the entry of the log.
  __device__ void finish(int position, Bf16x4 z, int log_start) const {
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

  __device__ void run_group(int position, int count, int log_start, float2 decay_weights) {
    Bf16x4 z;
    if (warp < count) {
      const Bf16x8* gate = projected_vecs(p, span.token(position + warp), head, 3);
      z = reinterpret_cast<const Bf16x4*>(gate)[lane];
    }
    wait_all_copies(), __syncthreads();
    if (has_gates() && lane < count) {
      shared.updates[lane].decay = expf(log_decay_of(a, decay_weights.x, decay_weights.y));
      shared.updates[lane].beta = beta_of(b);
    }
#pragma unroll 1
    for (int i = warp; i < 3 * count; i += kWarps) convolve(position + i / 3, i / 3, i % 3);
    __syncthreads();
    fetch_group(position + count);
#pragma unroll 1
    for (int t = 0; t < count; ++t) advance(t);
    __syncthreads();
    if (warp < count) finish(position + warp, z, log_start);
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
    const float2 decay_weights = {p.a_log[head], p.dt_bias[head]};
    fetch_weights();
#pragma unroll 1
    for (int copy = 0; copy < kCopies; ++copy) {
      const int position = copy ? p.snapshot(span, copy - 1) : span.settled;
      if (position >= 0) shared.copies[copy].find(p, span.row, copy, head);
      if (threadIdx.x == 0) shared.stops[copy] = position;
    }
    __syncthreads();

    // Most blocks of a large batch start long after the kernel before, so they ask for all at once.
    const bool waits_first = follows_chunks || gridDim.x * gridDim.y > 256;
    if (waits_first) wait_for_prior_kernels();
    const int header = __ldcg(shared.copies[0].at<int>(p.layout.header));
    if (first > 0 && first < span.end) matrix.load(shared.copies[0], warp);
    fetch_inputs(first - (kTaps - 1), kTaps - 1);
    if (waits_first) fetch_group(first);
    const int replayed = follows_chunks ? 0 : p.layout.updates_before(span.begin, header);
    replay(replayed);
    if (!waits_first) wait_for_prior_kernels(), fetch_group(first);

    const LogPlan plan(p.layout, span, replayed);
    const int log_start = follows_chunks ? first : plan.start;
#pragma unroll 1
    for (int copy = kSnapshots; copy >= 0; --copy) {  // the running history last, which they read
      if (copy ? shared.stops[copy] >= 0 : follows_chunks) complete_state(copy, shared.stops[copy]);
    }
    const int first_copy = follows_chunks ? kCopies : plan.stores_matrix ? 0 : 1;
    for (int position = first;;) {
      const int count = store_due(position, first_copy);
      if (count == 0) break;
      run_group(position, count, log_start, decay_weights);
      position += count;
    }
    if (threadIdx.x == 0) *shared.copies[0].at<int>(p.layout.header) = log_start;
  }
};

__global__ void __launch_bounds__(kThreads, 2)
    gated_delta_kernel(const __grid_constant__ GatedDeltaParams p) {
  __shared__ Shared shared;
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
