"""The parts of the student, in a form that can be differentiated. Their inputs and outputs are
[passages * origins, width]."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from tandem.models.architecture import Architecture
from tandem.models.loader.mtp_weights import BLOCK
from tandem.models.specs.attention import AttentionSpec
from tandem.models.specs.latent_attention import MLASpec
from tandem.models.specs.mixer import MixerSpec
from tandem.ops.quant_gemm import GEGLU
from tandem.ops.tensor_library import Array
from tandem.training.autograd import Framework

Cache = list[tuple[Array, Array]]  # keys and values, at each depth of drafting so far

_ATTENTION = f"{BLOCK}.self_attn"


def rms_normalize(x: Array, eps: float) -> Array:
    return x * ((x * x).mean(-1, keepdim=True) + eps).rsqrt()


@dataclass(frozen=True)
class Parameters:
    framework: Framework
    weights: dict[str, Array]

    def linear(self, x: Array, name: str) -> Array:
        y = self.framework.matmul(x, self.weights[f"{name}.weight"], transposed=True)
        return y + self.weights[f"{name}.bias"] if f"{name}.bias" in self.weights else y

    def norm(self, x: Array, name: str, eps: float, offset: float) -> Array:
        return rms_normalize(x, eps) * (self.weights[f"{name}.weight"] + offset)


def student_mlp(parameters: Parameters, architecture: Architecture, x: Array) -> Array:
    gate, up = (parameters.linear(x, f"{BLOCK}.mlp.{part}_proj") for part in ("gate", "up"))
    if architecture.swiglu_clamp:
        alpha, limit = architecture.swiglu_clamp
        gate, up = gate.clip(max=limit), up.clip(-limit, limit) + 1
        gate = parameters.framework.silu(alpha * gate) / alpha
    elif architecture.activation == GEGLU:
        inner = math.sqrt(2 / math.pi) * (gate + 0.044715 * gate * gate * gate)
        gate = 0.5 * gate * (1 + inner.tanh())
    else:
        gate = parameters.framework.silu(gate)
    return parameters.linear(gate * up, f"{BLOCK}.mlp.down_proj")


class StudentAttention:
    """Inside it, arrays are [passages, KV heads, heads that share one, origins, head size]."""

    def __init__(self, parameters: Parameters, spec: AttentionSpec) -> None:
        self._parameters, self._spec, self._f = parameters, spec, parameters.framework
        size, pairs = spec.head_size, np.arange(spec.rope.rotary_dim(spec.head_size) // 2)
        first, second = (
            (2 * pairs, 2 * pairs + 1) if spec.interleaved else (pairs, pairs + len(pairs))
        )
        self._frequencies = np.zeros(size, np.float32)
        self._frequencies[first] = self._frequencies[second] = spec.rope.frequencies(size)
        self._rope_scales = np.ones(size, np.float32)
        self._rope_scales[: 2 * len(pairs)] = spec.rope.scale()
        rotate_half = np.zeros((size, size), np.float32)
        rotate_half[first, second], rotate_half[second, first] = 1, -1
        self._rotate_half = self._f.array(rotate_half)

    def __call__(self, x: Array, passages: int, cache: Cache) -> Array:
        queries, keys, values = self._project(x, passages, depth=len(cache))
        cache.append((keys, values))
        (keys, values), *later = cache
        origins, probabilities = keys.shape[-2], self._probabilities(queries, cache)
        out = self._grouped_matmul(probabilities[..., :origins], values, transposed=False)
        for index, (_, later_values) in enumerate(later, origins):
            out = out + probabilities[..., index : index + 1] * later_values
        out = out.permute(0, 3, 1, 2, 4).reshape([passages * origins, -1])
        return self._parameters.linear(out, f"{_ATTENTION}.o_proj")

    def _project(self, x: Array, passages: int, depth: int) -> tuple[Array, Array, Array]:
        """Queries, keys and values."""
        spec = self._spec
        flat = {n[0]: self._parameters.linear(x, f"{_ATTENTION}.{n}") for n in spec.projections}
        heads = partial(
            _split_heads, passages=passages, kv_heads=spec.kv_heads, size=spec.head_size
        )

        def rotated(name: str) -> Array:
            y = flat[name] if spec.qk_norm_spans_heads else heads(flat[name])
            if spec.qk_norm:
                y = self._parameters.norm(
                    y, f"{_ATTENTION}.{name}_norm", spec.eps, spec.norm_offset
                )
            return self._rotate(heads(y) if spec.qk_norm_spans_heads else y, depth)

        values = heads(flat["k" if spec.keys_as_values else "v"])
        values = rms_normalize(values, spec.eps) if spec.value_norm else values
        return rotated("q") * (spec.scale or spec.head_size**-0.5), rotated("k"), values

    def _rotate(self, y: Array, depth: int) -> Array:
        angles = np.outer(np.arange(y.shape[-2], dtype=np.float32) + 1 + depth, self._frequencies)
        cos, sin = (self._f.array(each(angles) * self._rope_scales) for each in (np.cos, np.sin))
        turned = self._f.matmul(y.reshape([-1, y.shape[-1]]), self._rotate_half)
        return y * cos + turned.reshape(y.shape) * sin

    def _probabilities(self, queries: Array, cache: Cache) -> Array:
        """Over the first depth's entries, then the origin's own later ones, then any sink."""
        f, spec, ((keys, _), *later) = self._f, self._spec, cache
        scores = [self._grouped_matmul(queries, keys, transposed=True)]
        scores += [(queries * own).sum(-1, keepdim=True) for own, _ in later]
        if spec.soft_cap:
            scores = [spec.soft_cap * (each / spec.soft_cap).tanh() for each in scores]
        origins = np.arange(keys.shape[-2])
        behind = origins[:, None] - origins
        is_hidden = (behind < 0) | (behind + len(later) >= (spec.window or math.inf))
        scores[0] = scores[0] + f.array(np.float32(-1e9) * is_hidden)
        if spec.sinks:
            sinks = self._parameters.weights[f"{_ATTENTION}.sinks"]
            shape = [*queries.shape[:-1], 1]
            scores.append(sinks.reshape([1, spec.kv_heads, -1, 1, 1]).expand(shape))
        return f.softmax(f.concat(scores) if len(scores) > 1 else scores[0])

    def _grouped_matmul(self, a: Array, b: Array, transposed: bool) -> Array:
        a2, b2 = (y.reshape([*y.shape[:2], -1, y.shape[-1]]) for y in (a, b))
        return self._f.matmul(a2, b2, transposed).reshape([*a.shape[:-1], -1])


class StudentLatentAttention(StudentAttention):
    """It expands the latent vectors to every head's keys and values. For whole texts that is less
    arithmetic than the served layer's way, and gives the same result."""

    def __init__(self, parameters: Parameters, latent: MLASpec) -> None:
        sizes = (latent.heads, latent.heads, latent.rope_dim)  # of the part that is rotated
        spec = AttentionSpec(*sizes, latent.rope, latent.eps, interleaved=latent.interleaved)
        super().__init__(parameters, spec)
        self._latent = latent

    def _project(self, x: Array, passages: int, depth: int) -> tuple[Array, Array, Array]:
        f, latent, size = self._f, self._latent, self._latent.key_size

        def linear(y: Array, name: str) -> Array:
            return self._parameters.linear(y, f"{_ATTENTION}.{name}")

        def expand(y: Array, name: str) -> Array:
            normed = self._parameters.norm(y, f"{_ATTENTION}.{name}_a_layernorm", latent.eps, 0)
            return linear(normed, f"{name}_b_proj")

        def rotate_from(y: Array, first: int) -> Array:
            return self._rotate(y[..., first:].contiguous(), depth)

        q = expand(linear(x, "q_a_proj"), "q") if latent.query_rank else linear(x, "q_proj")
        q = _split_heads(q, passages, latent.heads, size + latent.rope_dim)
        compressed = linear(x, "kv_a_proj_with_mqa")
        kv = expand(compressed[:, : latent.rank], "kv")
        kv = _split_heads(kv, passages, latent.heads, size + latent.value_size)
        shared = rotate_from(
            _split_heads(compressed, passages, 1, compressed.shape[1]), latent.rank
        )
        keys = f.concat([kv[..., :size], shared.expand([*kv.shape[:-1], latent.rope_dim])])
        queries = f.concat([q[..., :size], rotate_from(q, size)])
        scale = latent.rope.latent_score_scale() * (size + latent.rope_dim) ** -0.5
        return queries * scale, keys, kv[..., size:].contiguous()


def student_attention(parameters: Parameters, spec: MixerSpec) -> StudentAttention:
    if isinstance(spec, MLASpec):
        return StudentLatentAttention(parameters, spec)
    assert isinstance(spec, AttentionSpec)
    return StudentAttention(parameters, spec)


def _split_heads(y: Array, passages: int, kv_heads: int, size: int) -> Array:
    y = y.reshape([passages, y.shape[0] // passages, kv_heads, -1, size])
    return y.permute(0, 2, 3, 1, 4).contiguous()
