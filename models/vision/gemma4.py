"""Gemma 4: a transformer for any resolution, with blocks like the decoder's. The mean of each
token's patches is standardized, normed and projected."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from tandem.core.config import DeviceName
from tandem.core.errors import TandemError, short_repr
from tandem.core.model_config import ModelFile
from tandem.core.pictures import GEMMA4_TOKEN_BUDGETS, MAX_PATCHES, Picture
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.layers.linear import Linear
from tandem.models.layers.norm import Branch, RMSNorm
from tandem.models.specs.shapes import Shapes, prefix_shapes
from tandem.models.specs.tower import TowerSpec
from tandem.models.vision.encoder import unsupported_sizes
from tandem.models.vision.layers import TowerLoader
from tandem.models.vision.patches import Normalization, PatchBuffers, PatchSpec, in_token_order
from tandem.models.vision.positions import PositionEmbedding, Taps, VisionRope, rope_frequencies
from tandem.models.vision.tower import VisionTower
from tandem.ops.device import Device
from tandem.ops.quant_gemm import GEGLU
from tandem.ops.tensor import Tensor

_VISION, _PROJECTION = "model.vision_tower", "model.embed_vision.embedding_projection"
_PATCHES, _POSITIONS = "patch_embedder.input_proj", "patch_embedder.position_embedding_table"
_NORMS = ("input", "post_attention", "pre_feedforward", "post_feedforward")

# Of a clipped linear layer: the least and the most of its inputs, and of its outputs.
BOUNDS = (".input_min", ".input_max", ".output_min", ".output_max")


class _Config(ModelFile):
    vision_config: dict[str, Any] | None = None
    text_config: dict[str, Any] = {}


class _TextConfig(ModelFile):
    hidden_size: PositiveInt = 2304
    use_bidirectional_attention: str | None = None


class _VisionConfig(ModelFile):
    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 16
    num_attention_heads: PositiveInt = 12
    num_key_value_heads: PositiveInt = 12
    head_dim: PositiveInt = 64
    hidden_activation: str = "gelu_pytorch_tanh"
    rms_norm_eps: PositiveFloat = 1e-6
    attention_bias: bool = False
    rope_parameters: dict[str, Any] = {}
    pooling_kernel_size: PositiveInt = 3
    patch_size: PositiveInt = 16
    position_embedding_size: PositiveInt = 10240
    use_clipped_linears: bool = False
    standardize: bool = False


class _Rope(VisionRope):
    rope_theta: PositiveFloat = 100.0


@dataclass(frozen=True)
class Gemma4TowerSpec(TowerSpec):
    patch: PatchSpec
    depth: int
    width: int
    heads: int
    intermediate_size: int
    eps: float
    theta: float
    positions: int  # the rows, and the columns, that have an embedding
    standardizes: bool
    hidden: int  # the decoder's
    bidirectional: bool
    clips: bool = False

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def patch_size(self) -> int:
        return self.patch.side

    @property
    def patches_per_token(self) -> int:
        return self.patch.merge**2

    @property
    def max_picture_patches(self) -> int:
        return max(GEMMA4_TOKEN_BUDGETS) * self.patches_per_token

    @property
    def is_bidirectional(self) -> bool:
        return self.bidirectional

    def unsupported_features(self, device: DeviceName) -> dict[str, bool]:
        return unsupported_sizes(device, self.width, self.heads, self.intermediate_size) | {
            f"a pooling_kernel_size of {self.patch.merge}": self.max_picture_patches > MAX_PATCHES
        }

    def weight_shapes(self) -> Shapes:
        width, inner = self.width, self.intermediate_size
        block: Shapes = {f"{name}_layernorm.weight": (width,) for name in _NORMS}
        block |= {f"self_attn.{name}_proj.linear.weight": (width, width) for name in "qkvo"}
        block |= {f"self_attn.{name}_norm.weight": (self.head_size,) for name in "qk"}
        block |= {f"mlp.{name}_proj.linear.weight": (inner, width) for name in ("gate", "up")}
        block["mlp.down_proj.linear.weight"] = (width, inner)
        linears = [name.partition(".linear.")[0] for name in block if ".linear." in name]
        block |= {name + bound: (1,) for name in linears for bound in BOUNDS if self.clips}
        shapes: Shapes = {
            f"{_PATCHES}.weight": (width, self.patch.num_values),
            _POSITIONS: (2, self.positions, width),
        }
        for index in range(self.depth):
            shapes |= prefix_shapes(f"encoder.layers.{index}", block)
        if self.standardizes:
            shapes |= {"std_bias": (width,), "std_scale": (width,)}
        return prefix_shapes(_VISION, shapes) | {f"{_PROJECTION}.weight": (self.hidden, width)}


def describe(settings: dict[str, Any], image_config: dict[str, Any]) -> Gemma4TowerSpec | None:
    """None if the model has no vision_config."""
    config, source = _Config.parse(settings, "config.json"), "config.json's vision_config"
    if config.vision_config is None:
        return None
    vision = _VisionConfig.parse(config.vision_config, source)
    rope = _Rope.parse(vision.rope_parameters, source)
    text = _TextConfig.parse(config.text_config, "config.json's text_config")
    _refuse_other_arithmetic(vision, rope, source)
    given = Normalization(0.0, 1.0).with_settings({"do_normalize": False} | image_config)
    return Gemma4TowerSpec(
        PatchSpec(vision.patch_size, vision.pooling_kernel_size, given.then(0.5, 0.5)),
        depth=vision.num_hidden_layers,
        width=vision.hidden_size,
        heads=vision.num_attention_heads,
        intermediate_size=vision.intermediate_size,
        eps=vision.rms_norm_eps,
        theta=rope.rope_theta,
        positions=vision.position_embedding_size,
        standardizes=vision.standardize,
        hidden=text.hidden_size,
        bidirectional=text.use_bidirectional_attention == "vision",
        clips=vision.use_clipped_linears,
    )


def _refuse_other_arithmetic(vision: _VisionConfig, rope: VisionRope, source: str) -> None:
    heads, activation = vision.num_attention_heads, vision.hidden_activation
    unsupported = {
        "attention_bias": vision.attention_bias,
        f"hidden_activation {short_repr(activation)}": activation != "gelu_pytorch_tanh",
        f"rope_type {short_repr(rope.kind)}": rope.kind != "axial",
        f"num_key_value_heads {vision.num_key_value_heads} for {heads} heads": (
            vision.num_key_value_heads != heads
        ),
        f"head_dim {vision.head_dim} for {heads} heads in a hidden_size of {vision.hidden_size}": (
            vision.head_dim * heads != vision.hidden_size
        ),
    }
    for feature, is_used in unsupported.items():
        if is_used:
            raise TandemError(f"{source}: {feature} is not supported")


class _Buffers:
    def __init__(self, device: Device, spec: Gemma4TowerSpec, rows: int) -> None:
        self.residual = device.zeros([rows, spec.width], "float32")
        self.hidden = device.zeros([rows, spec.width], device.activations)
        self.delta = device.zeros([rows, spec.width], device.activations)
        self.gated = device.zeros([rows, spec.intermediate_size], device.activations)
        widths = (spec.patch.inputs, 3 * spec.width, 2 * spec.intermediate_size)
        self._scratch = device.zeros([rows, max(widths)], device.activations)  # for each in turn
        self.pixels, self.qkv, self.gate_up = (
            device.kernels.view(self._scratch.data_ptr(), (rows, width)) for width in widths
        )
        self.frequencies = rope_frequencies(device, spec.head_size, spec.theta)
        shape = [rows, max(spec.width, spec.intermediate_size)]
        self.clipping = [device.zeros(shape, device.activations) for _ in range(2 * spec.clips)]


class _ClippedLinear:
    """Projections of one input, side by side. Each clamps its inputs and its outputs to bounds of
    its own, so they are not fused."""

    def __init__(self, loader: TowerLoader, scratch: list[Tensor], *names: str) -> None:
        self._kernels = loader.base.device.kernels
        self._linears = [loader.linear(f"{name}.linear") for name in names]
        self._bounds = [
            [loader.weight(*(name + bound for bound in pair)) for pair in (BOUNDS[:2], BOUNDS[2:])]
            for name in names
        ]
        self._scratch = scratch

    def __call__(self, x: Tensor, out: Tensor, rows: int) -> None:
        widths = x.shape[1], out.shape[1] // len(self._linears)
        inputs, outputs = (
            self._kernels.view(each.data_ptr(), (rows, width))
            for each, width in zip(self._scratch, widths, strict=True)
        )
        for index, linear in enumerate(self._linears):
            input_bounds, output_bounds = self._bounds[index]
            self._kernels.clamp(x, input_bounds, inputs, rows)
            linear(inputs, outputs, rows)
            self._kernels.clamp(outputs, output_bounds, out, rows, index * widths[1])


class _Block:
    def __init__(self, loader: TowerLoader, spec: Gemma4TowerSpec, buffers: _Buffers) -> None:
        def linear(*names: str) -> Linear | _ClippedLinear:
            if spec.clips:
                return _ClippedLinear(loader, buffers.clipping, *names)
            return loader.linear(*(f"{name}.linear" for name in names))

        self._kernels, self._spec = loader.base.device.kernels, spec
        self._norms = [loader.base.norm(f"{name}_layernorm", spec.eps) for name in _NORMS]
        self._qkv = linear(*(f"self_attn.{name}_proj" for name in "qkv"))
        self._head_norms = loader.weight("self_attn.q_norm.weight", "self_attn.k_norm.weight")
        self._output = linear("self_attn.o_proj")
        self._gate_up = linear("mlp.gate_proj", "mlp.up_proj")
        self._down = linear("mlp.down_proj")

    def __call__(self, buffers: _Buffers, patches: PatchBuffers, branch: Branch) -> Branch:
        """Takes and returns what is still to be added to the residual."""
        kernels, spec, count = self._kernels, self._spec, patches.count
        residual, hidden, delta, qkv = buffers.residual, buffers.hidden, buffers.delta, buffers.qkv
        before_attention, after_attention, before_mlp, after_mlp = self._norms
        before_attention(residual, branch, hidden, count)
        self._qkv(hidden, qkv, count)
        rope = (patches.places, buffers.frequencies)
        unscale = spec.head_size**0.5  # the attention op divides by this, and Gemma 4 does not
        kernels.vision_norm_rope(qkv, spec.heads, *rope, self._head_norms, spec.eps, unscale, count)
        kernels.vision_attention(qkv, spec.heads, patches.starts, patches.frames, hidden, count)
        self._output(hidden, delta, count)
        before_mlp(residual, Branch(delta, after_attention.weight), hidden, count)
        self._gate_up(hidden, buffers.gate_up, count)
        kernels.swiglu(buffers.gate_up, buffers.gated, count, GEGLU)
        self._down(buffers.gated, delta, count)
        return Branch(delta, after_mlp.weight)


class Gemma4Tower(VisionTower):
    def __init__(self, loader: LayerLoader, spec: Gemma4TowerSpec, max_patches: int) -> None:
        device, patch, tokens = loader.device, spec.patch, max_patches // spec.patches_per_token
        vision = TowerLoader(loader.scoped(_VISION), max_patches)
        self._kernels, self._spec, self._layers_run = device.kernels, spec, 0
        self._patches = PatchBuffers(device, patch, max_patches, max_patches * patch.num_values)
        self._buffers = _Buffers(device, spec, max_patches)
        self._embedding = vision.patch_embedding(_PATCHES, patch, device.activations, True)
        table = vision.table(_POSITIONS, 2 * spec.positions, spec.width)
        self._positions = PositionEmbedding(device, table, 2, max_patches)
        self._blocks = [
            _Block(vision.scoped(f"encoder.layers.{index}"), spec, self._buffers)
            for index in range(spec.depth)
        ]
        self._standardization = (
            (vision.weight("std_bias"), vision.weight("std_scale")) if spec.standardizes else None
        )
        self._norm = RMSNorm(device.kernels, vision.ones(spec.width), spec.eps)
        self._projection = TowerLoader(loader, tokens).linear(_PROJECTION)
        self._pooled = device.zeros([tokens, spec.width], "float32")
        self._out = device.zeros([tokens, spec.hidden], device.activations)

    @property
    def layers_run(self) -> int:
        return self._layers_run

    def __call__(self, pictures: Sequence[Picture]) -> Tensor:
        buffers, patches, spec = self._buffers, self._patches, self._spec
        tokens = sum(picture.tokens for picture in pictures)
        patches.patchify(pictures, buffers.pixels)
        self._positions([*map(self._taps, pictures)], buffers.residual)
        self._embedding(buffers.pixels, buffers.delta, patches.count)
        branch = Branch(buffers.delta)
        for block in self._blocks:
            branch = block(buffers, patches, branch)
            self._layers_run += 1
        assert branch.norm_weight is not None
        self._kernels.norm_in_place(buffers.delta, branch.norm_weight, spec.eps, patches.count)
        self._kernels.pool_patches(
            buffers.residual,
            buffers.delta,
            spec.patches_per_token,
            self._pooled,
            tokens,
            scale=spec.width**0.5,
            standardization=self._standardization,
        )
        self._norm(self._pooled, None, buffers.hidden, tokens)
        self._projection(buffers.hidden, self._out, tokens)
        return self._out

    def _taps(self, picture: Picture) -> Taps:
        """A patch adds the first table's embedding of its column and the second's of its row."""
        merge, positions = self._spec.patch.merge, self._spec.positions
        if picture.size.frames != 1 or max(picture.rows, picture.columns) * merge > positions:
            raise ValueError(
                f"{picture.size} is not one frame of at most {positions} patches a side"
            )
        row, column = in_token_order(picture.rows, picture.columns, merge)
        return np.stack([column, positions + row], axis=1), np.ones((len(row), 2), np.float32)
