"""NEEDS A DOCSTRING."""

from dataclasses import dataclass

from tandem.ops.tensor import Tensor


@dataclass(frozen=True)
class QuantWeights:
    """One or more weights of one shape, in the back end's own layout."""

    data: Tensor  # [count, bytes] uint8
    bits: int  # 16 for bfloat16; with 8 or 4, every 64 inputs of an output share a scale
