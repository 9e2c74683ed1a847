"""The ops of csrc/quant_gemm.h and csrc/round_weight.h: quantized weights, and matmul with them."""

import math
import struct
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Literal, NamedTuple, get_args

from tandem.ops.call_recorder import CallRecorder
from tandem.ops.tensor import Tensor

Element = Literal["bfloat16", "int8", "int4", "fp8", "fp4"]  # in the order of the C++ enum
SCALE_BLOCK_ROWS = 128


@dataclass(frozen=True)
class QuantFormat:
    """A weight is (its code's value - its group's zero point) * its group's scale * its row's.

    Integers are unsigned, in groups of a power of two from 32 on. `fp8` is E4M3, without groups or
    in groups of 128. `fp4` is E2M1, in groups of 16 or 32. A row's last group may be short.
    """

    element: Element
    group_size: int = 0  # inputs; 0 for no groups

    @property
    def is_integer(self) -> bool:
        return self.element in ("int8", "int4")

    @property
    def arguments(self) -> tuple[int, int]:
        return get_args(Element).index(self.element), self.group_size

    def groups(self, columns: int) -> int:
        return -(-columns // self.group_size) if self.group_size else 0


@dataclass(frozen=True)
class GatedActivation:
    """Of a gate g and its up projection u: g * sigmoid(slope * g + cubic * g**3) * (u + shift),
    with g and |u| cut off at `limit`."""

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    shift: float = 0.0

    @classmethod
    def clamped_swiglu(cls, alpha: float, limit: float) -> "GatedActivation":
        return cls(slope=alpha, limit=limit, shift=1.0)

    @cached_property
    def as_bytes(self) -> bytes:
        return struct.pack("4f", *astuple(self))


SWIGLU = GatedActivation()
# With GELU's tanh form, since (1 + tanh(x)) / 2 is sigmoid(2 * x).
GEGLU = GatedActivation(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))


@dataclass(frozen=True)
class MatrixShape:
    format: QuantFormat
    rows: int
    columns: int
    is_gated: bool = False  # the rows are gate, then up, and the GEMM writes their product

    @property
    def arguments(self) -> tuple[int, int, int, int, bool]:
        return (*self.format.arguments, self.rows, self.columns, self.is_gated)


class PlainWeight(NamedTuple):
    """One matrix on the device, before it is packed."""

    codes: Tensor  # [rows, columns] bfloat16, or uint8 with one code in each
    scales: Tensor | None = None  # [rows, groups] float32, if there are groups
    zeros: Tensor | None = None  # [rows, groups] float32, for integers; need not be whole numbers
    row_scales: Tensor | None = None  # [rows] float32; None for ones


@dataclass(frozen=True)
class QuantWeights:
    """One or more matrices of one shape, in the back end's own layout."""

    data: Tensor  # [count, bytes] uint8
    shape: MatrixShape
    # [count, columns] int32: the input that each column multiplies, or -1 for none
    input_order: Tensor | None = None
    activation: GatedActivation = SWIGLU  # if they are gated
    # For `fp8`: the groups' scales change only every SCALE_BLOCK_ROWS rows, in both halves if they
    # are gated. A kernel then need not read them all.
    has_scale_blocks: bool = False

    @property
    def arguments(self) -> tuple[object, ...]:
        options = (self.input_order, self.activation.as_bytes, self.has_scale_blocks)
        return (self.data, *self.shape.arguments, *options)


class Fp8Rows(NamedTuple):
    """Inputs that `round_to_fp8` has made ready for `fp8` weights."""

    codes: Tensor  # [rows, fp8_row_bytes(columns)] uint8, in the GEMM's own order
    scales: Tensor  # [rows] float32


def fp8_row_bytes(columns: int) -> int:
    return -(-columns // 128) * 128


class DeferredMatmul(NamedTuple):
    """A `matmul` with no bias that has not run yet, so that the next op can take it over."""

    x: Tensor
    weight: Tensor


class DeferredNorm(NamedTuple):
    """The arguments of an `rms_norm` that has not run yet, so that a GEMM can take it over."""

    residual: Tensor
    delta: Tensor | None
    weight: Tensor
    eps: float
    out: Tensor
    offset: float = 0.0  # added to the weights of both norms, in float32
    delta_weight: Tensor | None = None  # of an RMSNorm that delta passes first
    scalar: Tensor | None = None  # [1]: with a `delta_weight`, it multiplies the new residual
    matmul: DeferredMatmul | None = None  # which must write `delta` first
    squares: Tensor | None = None  # scratch for `fold_norm`

    @property
    def arguments(self) -> tuple[object, ...]:
        """For the compiled ops, which take no `matmul`."""
        return self[:8]

    @property
    def is_foldable(self) -> bool:
        return self.squares is not None and self.delta_weight is None


class QuantGemmKernels:
    """The quantized matmul of `Kernels`."""

    _c: CallRecorder
    _workspace: tuple[Tensor, bool]

    def quant_weight_bytes(self, shape: MatrixShape) -> int:
        return self._c.quant_weight_bytes(*shape.arguments)

    def quant_scratch_bytes(self, weights: QuantWeights, input_rows: int, output_rows: int) -> int:
        """The scratch that a GEMM needs for up to this many rows of x and of out; often none."""
        is_reordered = weights.input_order is not None
        return self._c.quant_scratch_bytes(
            *weights.shape.arguments, is_reordered, input_rows, output_rows
        )

    def has_fp8_inputs(self) -> bool:
        """Whether the inputs of `fp8` weights may be rounded to FP8 too, with a scale per token."""
        return self._c.has_fp8_inputs()

    def round_to_fp8(self, x: Tensor, out: Fp8Rows, rows: int) -> None:
        """Rounds inputs as a GEMM would. Only for kernels that `has_fp8_inputs`."""
        self._c.round_to_fp8(x, *out, rows)

    def round_weight(
        self,
        weight: Tensor,
        format: QuantFormat,
        out: PlainWeight,
        importance: Tensor | None = None,
    ) -> None:
        """Rounds [rows, columns] bfloat16 to integers, or to `fp8` with a scale for each row.

        `importance` is [columns] float32 and positive: what a squared error costs in each column.
        Without it an `fp8` scale is a power of two, with which a part of a row rounds as the whole.
        """
        self._c.round_weight(weight, *format.arguments, *out, importance)

    def measure_columns(self, weight: Tensor, out: Tensor) -> None:
        """Writes [2, columns] float32: each column's sum of squares, and its largest magnitude."""
        self._c.measure_columns(weight, out)

    def pack_weight(self, plain: PlainWeight, weights: QuantWeights, index: int) -> None:
        """Fills matrix `index`, which must hold zeros. Synchronize before a GEMM, which reads
        its weights while earlier ops still run."""
        self._c.pack_weight(*plain, *weights.shape.arguments, weights.data, index)

    def quant_gemm(
        self,
        x: Tensor,
        weights: QuantWeights,
        bias: Tensor | None,
        out: Tensor,
        tokens: int,
        scratch: Tensor | None = None,  # [bytes] uint8
    ) -> None:
        """Like `matmul`. With n matrices, a token has n rows of x and of out, one for each.
        With bfloat16 weights a row of x may be longer by a multiple of 8, which is not read."""
        rows = (None, None, None, 0, 0, 1, False)
        self._c.quant_gemm(
            x, None, *weights.arguments, bias, out, tokens, *rows, scratch, *self._workspace
        )

    def norm_quant_gemm(
        self,
        norm: DeferredNorm,
        weights: QuantWeights,
        bias: Tensor | None,
        out: Tensor,
        tokens: int,
        scratch: Tensor | None = None,
    ) -> None:
        """`rms_norm`, and then `quant_gemm` with one matrix. `norm.out` may stay unwritten."""
        assert not norm.matmul
        self._c.norm_quant_gemm(
            *norm.arguments, *weights.arguments, bias, out, tokens, scratch, *self._workspace
        )
