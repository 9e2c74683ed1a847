"""The ops of csrc/vision.h. A tower's rows are patches, and a frame's patches lie end to end."""

from tandem.ops.batch import BoundBatch, MultimodalMerge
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

    def embed_positions(
        self,
        table: Tensor,  # [rows, width] bfloat16, not laid out by Device.matrix
        indices: Tensor,  # [patches, taps] int32
        weights: Tensor,  # [patches, taps] float32
        out: Tensor,
        patches: int,
    ) -> None:
        """Starts the residual stream with a weighted sum of the table's rows."""
        self._c.embed_positions(table, indices, weights, out, patches)

    def pool_patches(
        self,
        residual: Tensor | None,
        delta: Tensor,
        count: int,  # patches a token
        out: Tensor,  # [tokens, width] float32
        tokens: int,
        scale: float = 1.0,
        standardization: tuple[Tensor, Tensor] | None = None,  # a bias and a weight
    ) -> None:
        """out = (scale * the mean of residual + delta over a token's patches - bias) * weight."""
        bias, weight = standardization or (None, None)
        self._c.pool_patches(residual, delta, count, scale, bias, weight, out, tokens)

    def clamp(self, x: Tensor, bounds: Tensor, out: Tensor, rows: int, first: int = 0) -> None:
        """Writes x within the two bfloat16 `bounds` to the columns of `out` from `first` on."""
        self._c.clamp(x, bounds, out, first, rows)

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

    def vision_norm_rope(
        self,
        qkv: Tensor,
        heads: int,
        positions: Tensor,
        frequencies: Tensor,
        weights: Tensor,  # [2 * head_dim]: the norm's weight for queries, then for keys
        eps: float,
        query_scale: float,
        patches: int,
    ) -> None:
        """An RMSNorm of each query, key and value. Then 2D RoPE, in which a head's first half
        rotates by the column and its second by the row, each as if it were a head."""
        self._c.vision_norm_rope(
            qkv, heads, positions, frequencies, weights, eps, query_scale, patches
        )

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

    def add_deepstack(
        self,
        bound: BoundBatch,
        merge: MultimodalMerge,
        layer: int,
        residual: Tensor,
        entries: int,
        tokens: int,
    ) -> None:
        """Adds to pictures' tokens their deep-stack features for that decoder layer's output."""
        self._c.add_deepstack(
            bound.addresses,
            merge.cache,
            merge.marks,
            merge.firsts,
            layer,
            residual,
            entries,
            tokens,
        )
