"""The ops of csrc/vision.h. A tower's rows are patches, and a frame's patches lie end to end."""

from tandem.ops.call_recorder import CallRecorder
from tandem.ops.tensor import Tensor

ACTIVATIONS = ("gelu", "gelu_pytorch_tanh", "quick_gelu")  # by transformers' names


class VisionKernels:
    """The vision tower's ops of `Kernels`.

    `positions` is [patches, 4] int32: the offset of a patch's first pixel and its frame's line
    pitch, both in bytes, and then its row and column among the frame's patches.
    """

    _c: CallRecorder

    def patchify(
        self,
        pixels: Tensor,  # [bytes] uint8, RGB
        positions: Tensor,
        palette: Tensor,  # [3, 256] float32, what each level of each color stands for
        side: int,
        out: Tensor,
        patches: int,
    ) -> None:
        """A row of out is a patch's red, green and blue squares, and then zeros."""
        self._c.patchify(pixels, positions, palette, side, out, patches)

    def layer_norm(
        self,
        residual: Tensor | None,
        delta: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        out: Tensor,
        rows: int,
    ) -> None:
        """residual += delta; out = norm(residual, or else delta) * weight + bias."""
        self._c.layer_norm(residual, delta, weight, bias, eps, out, rows)

    def activate(self, x: Tensor, activation: str, rows: int) -> None:
        """Applies one of ACTIVATIONS in place."""
        self._c.activate(x, ACTIVATIONS.index(activation), rows)

    def vision_rope(
        self,
        qkv: Tensor,  # [patches, 3 * heads * head_dim]
        heads: int,
        positions: Tensor,
        frequencies: Tensor,  # [head_dim / 4] float32
        patches: int,
    ) -> None:
        """2D RoPE: rotates half of each query's and key's pairs by the row, half by the column."""
        self._c.vision_rope(qkv, heads, positions, frequencies, patches)

    def vision_attention(
        self,
        qkv: Tensor,
        heads: int,
        starts: Tensor,  # [frames + 1] int32, from 0 to `patches`
        frames: int,
        out: Tensor,
        patches: int,
    ) -> None:
        """Each patch attends to all of its frame."""
        self._c.vision_attention(qkv, heads, starts, frames, out, patches)
