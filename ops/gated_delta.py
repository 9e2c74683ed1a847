"""The ops of csrc/gated_delta.h."""

from typing import NamedTuple

from tandem.ops.batch import BoundBatch, StepShape
from tandem.ops.call_recorder import CallRecorder
from tandem.ops.layer_cache import StateCache
from tandem.ops.tensor import Tensor

_HEADER_BYTES = 32
_LINE_BYTES = 128  # matrices start on a GPU's cache lines
# Room in the log besides a step's own tokens. The longer it is, the fewer steps write the matrix.
# A GPU gains more, since its convolution's inputs take half of their room.
_SPARE_UPDATES = 2


class GatedDeltaWeights(NamedTuple):
    conv: Tensor  # [the channels of q, k and v, 1, conv_size] bfloat16
    a_log: Tensor  # [value_heads] float32
    dt_bias: Tensor  # [value_heads] float32
    norm: Tensor  # [value_size] float32
    eps: float


def state_bytes(key_size: int, value_size: int, conv_size: int) -> tuple[int, int]:
    """Of one value head's state, and more for each token that a step may reject."""
    inputs, update = 4 * (2 * key_size + value_size), 4 * (key_size + value_size + 4)
    fixed = 4 * key_size * value_size + _HEADER_BYTES
    fixed += (conv_size - 1) * inputs + _SPARE_UPDATES * update
    return _whole_lines(fixed), _whole_lines(inputs + update)


def scratch_bytes(key_heads: int, value_heads: int, key_size: int, tokens: int) -> int:
    """What a GPU needs to run prompts in chunks. Mirrors csrc/gated_delta.h."""
    return tokens * (4 * key_heads * key_size + 264 * value_heads)


def _whole_lines(size: int) -> int:
    return -(-size // _LINE_BYTES) * _LINE_BYTES


class GatedDeltaKernels:
    """The gated delta rule's ops of `Kernels`."""

    _c: CallRecorder
    _workspace: tuple[Tensor, bool]

    def gated_delta(
        self,
        bound: BoundBatch,
        projected: Tensor,  # [tokens, q + k + v + z], and then b and a unless there are `gates`
        gates: Tensor | None,  # [tokens, b + a] float32
        weights: GatedDeltaWeights,
        cache: StateCache,
        out: Tensor,  # [tokens, value_heads * value_size]
        shape: StepShape,
        scratch: Tensor | None = None,  # [scratch_bytes] uint8; without it, token by token
    ) -> None:
        """The convolution, the recurrence and the gated norm. Advances each row's state, and writes
        the snapshots whose positions it passes.

        A GPU reads the packed step and the states while the ops before this one still run, so none
        since `pack` may write them.
        """
        inputs = (bound.addresses, projected, gates, *weights)
        sizes = (shape.entries, shape.decodes, shape.tokens)
        self._c.gated_delta(*inputs, *cache, out, scratch, *sizes, *self._workspace)
