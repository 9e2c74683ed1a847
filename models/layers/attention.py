"""Grouped-query attention: several query heads share each KV head."""

from dataclasses import dataclass, replace

from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.layers.norm import run_norm
from tandem.models.rope import RopeConfig
from tandem.models.specs.attention import AttentionSpec
from tandem.ops.attention import QKVLayout, RopeParams, SoftmaxParams
from tandem.ops.batch import BoundBatch, StepShape
from tandem.ops.device import Device
from tandem.ops.layer_cache import AttentionCache
from tandem.ops.matmul import NO_SCALES
from tandem.ops.quant_gemm import DeferredMatmul, DeferredNorm
from tandem.ops.tensor import Tensor


def make_rope_params(
    device: Device, rope: RopeConfig, size: int, interleaved: bool, eps: float
) -> RopeParams:
    rotated = rope.rotary_dim(size)
    frequencies = device.zeros([rotated // 2], "float32")
    device.write(frequencies, rope.frequencies(size))
    return RopeParams(frequencies, rope.scale(), interleaved, eps=eps, unrotated=size - rotated)


@dataclass(frozen=True)
class AttentionBuffers:
    """RoPE's parameters and the activation buffers, which all layers of one spec share."""

    spec: AttentionSpec
    rope_params: RopeParams
    qkv: Tensor  # [tokens, the outputs of spec.projections]
    attended: Tensor  # [tokens, heads * head_dim]
    mean_squares: Tensor | None  # [tokens, 2] float32: of this rank's queries and keys

    @classmethod
    def allocate(cls, device: Device, spec: AttentionSpec, tokens: int) -> "AttentionBuffers":
        own_squares = all_squares = None
        if spec.qk_norm_spans_heads:
            own_squares = all_squares = device.zeros([tokens, 2], "float32")
            if group := device.kernels.group:
                all_squares = device.zeros([tokens, 2 * group.size], "float32")
        _, height_pairs, width_pairs = spec.mrope_section or (0, 0, 0)
        rope = replace(
            make_rope_params(device, spec.rope, spec.head_size, spec.interleaved, spec.eps),
            spatial_pairs=spec.spatial_pairs,
            height_pairs=height_pairs,
            width_pairs=width_pairs,
            position_offset=spec.position_offset,
            norm_offset=spec.norm_offset,
            value_norm=spec.value_norm,
            mean_squares=all_squares,
        )
        return cls(
            spec,
            rope,
            qkv=device.zeros([tokens, sum(spec.projections.values())], device.activations),
            attended=device.zeros([tokens, spec.heads * spec.head_size], device.activations),
            mean_squares=own_squares,
        )

    def build_layer(self, loader: LayerLoader, first_key: int) -> "Attention":
        return Attention(loader, self, first_key)


class Attention:
    def __init__(self, loader: LayerLoader, buffers: AttentionBuffers, first_key: int) -> None:
        spec = buffers.spec
        self._kernels = loader.device.kernels
        self._buffers = buffers
        self._first_key = first_key  # earlier positions are never attended to
        self._qkv = loader.linear(*spec.projections)
        self._layout = QKVLayout(spec.gated, spec.keys_as_values, spec.shares_kv * spec.head_size)
        self._rope_params = replace(
            buffers.rope_params,
            q_norm=loader.optional_weight("q_norm.weight"),
            k_norm=loader.optional_weight("k_norm.weight"),
        )
        sinks = loader.optional_weight("sinks")
        self._softmax = SoftmaxParams(spec.scale or 0.0, spec.window, spec.soft_cap, sinks)
        self._output = loader.linear("o_proj")

    def fill_cache(
        self, norm: DeferredNorm, batch: BoundBatch, cache: AttentionCache, tokens: int
    ) -> None:
        """Writes the tokens' keys and values, and keeps their queries for `attend`."""
        kernels, qkv, scales, matmul = self._kernels, self._buffers.qkv, NO_SCALES, None
        if self._qkv.takes_folded_norm and self._buffers.mean_squares is None:
            if norm.is_foldable and not self._layout.gated:  # no op would scale the gates
                scales = kernels.fold_norm(norm, tokens)
            else:
                run_norm(kernels, norm, tokens)
            matmul = self._qkv.run_or_defer(norm.out, qkv, tokens)
        else:
            self._qkv.after_norm(norm, qkv, tokens)
            self._gather_mean_squares(tokens)
        kernels.rope_cache(
            batch, qkv, self._rope_params, cache, tokens, self._layout, scales, matmul
        )

    def attend(
        self, batch: BoundBatch, cache: AttentionCache, shape: StepShape, out: Tensor
    ) -> DeferredMatmul | None:
        buffers, softmax = self._buffers, self._softmax
        if buffers.spec.bidirectional_pictures and shape.multimodal_merge:
            softmax = softmax._replace(last_keys=shape.multimodal_merge.last_keys)
        self._kernels.attention(
            batch,
            buffers.qkv,
            cache,
            buffers.attended,
            shape,
            self._first_key,
            softmax,
            self._layout,
        )
        if not self._kernels.group:
            return self._output.run_or_defer(buffers.attended, out, shape.tokens)
        self._output(buffers.attended, out, shape.tokens)
        return None

    def _gather_mean_squares(self, tokens: int) -> None:
        """For norms that span all heads, those of other ranks too."""
        buffers, kernels, spec = self._buffers, self._kernels, self._buffers.spec
        own, gathered = buffers.mean_squares, self._rope_params.mean_squares
        if own is None or gathered is None:
            return
        kernels.qk_mean_squares(
            buffers.qkv, self._layout, spec.kv_heads, spec.head_size, own, tokens
        )
        if kernels.group:
            kernels.all_gather(own, gathered, tokens)
