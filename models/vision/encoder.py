"""The vision transformer that the towers share: pre-norm blocks that attend within a frame."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tandem.core.config import DeviceName
from tandem.core.errors import short_repr
from tandem.models.layers.linear import Linear
from tandem.models.specs.tower import TowerSpec
from tandem.models.vision.layers import LayerNorm, TowerLoader, weight_and_bias_shapes
from tandem.models.vision.patches import PatchBuffers, PatchSpec
from tandem.ops.tensor import Tensor
from tandem.ops.vision import ACTIVATIONS


class EncoderNames(NamedTuple):
    """What a family's checkpoint calls the encoder's weights."""

    blocks: str
    attention_norm: str
    qkv: tuple[str, ...]  # one matrix or three
    output: str
    mlp_norm: str
    final_norm: str


@dataclass(frozen=True)
class EncoderSpec:
    names: EncoderNames
    patch: PatchSpec
    channels: int
    depth: int
    width: int
    heads: int
    intermediate_size: int  # of a block's MLP
    activation: str
    eps: float
    mlp_names: tuple[str, str] = ("mlp.fc1", "mlp.fc2")

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def merged_width(self) -> int:
        return self.width * self.patch.merge**2

    def unsupported_features(self, device: DeviceName) -> dict[str, bool]:
        return unsupported_sizes(device, self.width, self.heads, self.intermediate_size) | {
            f"vision_config's hidden_act {short_repr(self.activation)}": (
                self.activation not in ACTIVATIONS
            ),
            f"a vision tower for {self.channels} colors": self.channels != 3,
        }

    def weight_shapes(self, prefix: str) -> dict[str, tuple[int, ...]]:
        names, width = self.names, self.width
        block = weight_and_bias_shapes(names.attention_norm, width) | weight_and_bias_shapes(
            names.mlp_norm, width
        )
        for name in names.qkv:
            block |= weight_and_bias_shapes(name, 3 * width // len(names.qkv), width)
        block |= weight_and_bias_shapes(names.output, width, width)
        block |= weight_and_bias_shapes(self.mlp_names[0], self.intermediate_size, width)
        block |= weight_and_bias_shapes(self.mlp_names[1], width, self.intermediate_size)
        return weight_and_bias_shapes(f"{prefix}.{names.final_norm}", width) | {
            f"{prefix}.{names.blocks}.{index}.{name}": shape
            for index in range(self.depth)
            for name, shape in block.items()
        }


def unsupported_sizes(
    device: DeviceName, width: int, heads: int, intermediate_size: int
) -> dict[str, bool]:
    on_gpu, head = device == "cuda", f"a vision head size of {width / heads:g}"
    return {
        f"{head}, which is no multiple of 8,": width % (8 * heads) != 0,
        f"on a GPU, {head}, which is not 64, 72 or 80,": (
            on_gpu and width // heads not in (64, 72, 80)
        ),
        "on a GPU, a vision intermediate_size that is no multiple of 8": (
            on_gpu and intermediate_size % 8 != 0
        ),
    }


@dataclass(frozen=True)
class EncoderTowerSpec(TowerSpec):
    """Of a tower that is built around a `VisionEncoder`."""

    encoder: EncoderSpec

    @property
    def patch_size(self) -> int:
        return self.encoder.patch.side

    @property
    def patches_per_token(self) -> int:
        return self.encoder.patch.merge**2


@dataclass(frozen=True)
class _Block:
    attention_norm: LayerNorm
    qkv: Linear
    output: Linear
    mlp_norm: LayerNorm
    up: Linear
    down: Linear

    @classmethod
    def load(cls, loader: TowerLoader, spec: EncoderSpec) -> "_Block":
        return cls(
            loader.norm(spec.names.attention_norm, spec.eps),
            loader.linear(*spec.names.qkv),
            loader.linear(spec.names.output),
            loader.norm(spec.names.mlp_norm, spec.eps),
            *map(loader.linear, spec.mlp_names),
        )


class VisionEncoder:
    """Its tower fills `residual`, and may use the other buffers before and after the blocks."""

    def __init__(self, loader: TowerLoader, spec: EncoderSpec) -> None:
        device, names, max_rows = loader.base.device, spec.names, loader.max_rows
        self._kernels, self._spec = device.kernels, spec
        self._blocks = [
            _Block.load(loader.scoped(f"{names.blocks}.{index}"), spec)
            for index in range(spec.depth)
        ]
        self._final_norm = loader.norm(names.final_norm, spec.eps)
        self.residual = device.zeros([max_rows, spec.width], "float32")
        self.hidden = device.zeros([max_rows, spec.width], device.activations)
        self.delta = device.zeros([max_rows, spec.width], device.activations)
        widths = (spec.patch.inputs, 3 * spec.width, spec.intermediate_size)
        # One buffer holds the pixels, the QKV and the MLP's activations, each in turn.
        self.scratch = device.zeros([max_rows, max(widths)], device.activations)
        self.pixels, self._qkv, self._intermediate = (
            self.view(self.scratch, max_rows, w) for w in widths
        )
        self.layers_run = 0

    def view(self, buffer: Tensor, rows: int, width: int) -> Tensor:
        assert rows * width <= buffer.numel()
        return self._kernels.view(buffer.data_ptr(), (rows, width))

    def __call__(
        self,
        patches: PatchBuffers,
        delta: Tensor | None,
        frequencies: Tensor | None,
        after_blocks: Mapping[int, Callable[[], None]] | None = None,
    ) -> None:
        """Runs the blocks from residual + delta into `hidden`. No frequencies means no RoPE.

        A function in `after_blocks` must add `self.delta` to the residual, and may then use the
        other buffers.
        """
        kernels, heads, count = self._kernels, self._spec.heads, patches.count
        residual, hidden, qkv, intermediate = (
            self.residual,
            self.hidden,
            self._qkv,
            self._intermediate,
        )
        for index, block in enumerate(self._blocks):
            block.attention_norm(residual, delta, hidden, count)
            block.qkv(hidden, qkv, count)
            if frequencies is not None:
                kernels.vision_rope(qkv, heads, patches.places, frequencies, count)
            kernels.vision_attention(qkv, heads, patches.starts, patches.frames, hidden, count)
            block.output(hidden, delta := self.delta, count)
            block.mlp_norm(residual, delta, hidden, count)
            block.up(hidden, intermediate, count)
            kernels.activate(intermediate, self._spec.activation, count)
            block.down(intermediate, delta, count)
            if after_blocks and index in after_blocks:
                after_blocks[index]()
                delta = None
            self.layers_run += 1
        self._final_norm(residual, delta, hidden, count)
