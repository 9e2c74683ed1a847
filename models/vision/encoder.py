"""The transformer that the towers share: pre-norm blocks that attend within each frame."""

from dataclasses import dataclass
from typing import NamedTuple

from tandem.core.config import DeviceName
from tandem.core.errors import short_repr
from tandem.models.layers.linear import Linear
from tandem.models.vision.layers import LayerNorm, TowerLoader, biased
from tandem.models.vision.patches import Cut, Patches
from tandem.ops.tensor import Tensor
from tandem.ops.vision import ACTIVATIONS


class Names(NamedTuple):
    """What a family calls the parts."""

    blocks: str
    attention_norm: str
    qkv: tuple[str, ...]  # one matrix or three
    output: str
    mlp_norm: str
    final_norm: str


@dataclass(frozen=True)
class EncoderDesign:
    names: Names
    cut: Cut
    channels: int
    depth: int
    width: int
    heads: int
    inner: int
    activation: str
    eps: float

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def merged_width(self) -> int:
        return self.width * self.cut.merge**2

    def faults(self, device: DeviceName) -> dict[str, bool]:
        on_gpu, head = device == "cuda", f"a vision head size of {self.width / self.heads:g}"
        return {
            f"vision_config's hidden_act {short_repr(self.activation)}": (
                self.activation not in ACTIVATIONS
            ),
            f"a vision tower for {self.channels} colors": self.channels != 3,
            f"{head}, which is no multiple of 8,": self.width % (8 * self.heads) != 0,
            f"on a GPU, {head}, which is not 64 or 80,": on_gpu and self.head_size not in (64, 80),
            "on a GPU, a vision intermediate_size that is no multiple of 8": (
                on_gpu and self.inner % 8 != 0
            ),
        }

    def weight_shapes(self, prefix: str) -> dict[str, tuple[int, ...]]:
        names, width = self.names, self.width
        block = biased(names.attention_norm, width) | biased(names.mlp_norm, width)
        for name in names.qkv:
            block |= biased(name, 3 * width // len(names.qkv), width)
        block |= biased(names.output, width, width)
        block |= biased("mlp.fc1", self.inner, width) | biased("mlp.fc2", width, self.inner)
        return biased(f"{prefix}.{names.final_norm}", width) | {
            f"{prefix}.{names.blocks}.{index}.{name}": shape
            for index in range(self.depth)
            for name, shape in block.items()
        }


@dataclass(frozen=True)
class _Block:
    attention_norm: LayerNorm
    qkv: Linear
    output: Linear
    mlp_norm: LayerNorm
    up: Linear
    down: Linear

    @classmethod
    def load(cls, load: TowerLoader, design: EncoderDesign) -> "_Block":
        return cls(
            load.norm(design.names.attention_norm, design.eps),
            load.linear(*design.names.qkv),
            load.linear(design.names.output),
            load.norm(design.names.mlp_norm, design.eps),
            load.linear("mlp.fc1"),
            load.linear("mlp.fc2"),
        )


class Encoder:
    """Its tower fills `residual`, and may use the other buffers before and after the blocks."""

    def __init__(self, load: TowerLoader, design: EncoderDesign) -> None:
        device, names, most = load.load.device, design.names, load.rows
        self._kernels, self._design = device.kernels, design
        self._blocks = [
            _Block.load(load.under(f"{names.blocks}.{index}"), design)
            for index in range(design.depth)
        ]
        self._final_norm = load.norm(names.final_norm, design.eps)
        self.residual = device.zeros([most, design.width], "float32")
        self.hidden = device.zeros([most, design.width], device.activations)
        self.delta = device.zeros([most, design.width], device.activations)
        widths = (design.cut.padded_values, 3 * design.width, design.inner)
        self.wide = device.zeros([most, max(widths)], device.activations)  # each of these in turn
        self.pixels, self._qkv, self._inner = (self.view(self.wide, most, w) for w in widths)
        self.layers_run = 0

    def view(self, buffer: Tensor, rows: int, width: int) -> Tensor:
        assert rows * width <= buffer.numel()
        return self._kernels.view(buffer.data_ptr(), (rows, width))

    def __call__(self, patches: Patches, delta: Tensor | None, frequencies: Tensor | None) -> None:
        """From residual + delta to `hidden`. Without frequencies, nothing is rotated."""
        kernels, heads, count = self._kernels, self._design.heads, patches.count
        residual, hidden, qkv, inner = self.residual, self.hidden, self._qkv, self._inner
        for block in self._blocks:
            block.attention_norm(residual, delta, hidden, count)
            block.qkv(hidden, qkv, count)
            if frequencies is not None:
                kernels.vision_rope(qkv, heads, patches.places, frequencies, count)
            kernels.vision_attention(qkv, heads, patches.starts, patches.frames, hidden, count)
            block.output(hidden, delta := self.delta, count)
            block.mlp_norm(residual, delta, hidden, count)
            block.up(hidden, inner, count)
            kernels.activate(inner, self._design.activation, count)
            block.down(inner, delta, count)
            self.layers_run += 1
        self._final_norm(residual, delta, hidden, count)
