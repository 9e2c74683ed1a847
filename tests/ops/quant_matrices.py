"""Random quantized matrices, what their codes stand for, and a check of a GEMM against them."""

from dataclasses import dataclass

import numpy as np

from tandem.ops.quant_gemm import MatrixShape, PlainWeight, QuantFormat, QuantWeights
from tests.ops.harness import bfloat16_bits, from_bits, normal

BF16 = QuantFormat("bfloat16")
# One for each element and kind of scale.
MAIN_FORMATS = [
    BF16,
    QuantFormat("int8", 128),
    QuantFormat("int4", 32),
    QuantFormat("int4", 128),
    QuantFormat("fp8"),
    QuantFormat("fp8", 128),
    QuantFormat("fp4", 16),
]
FORMATS = [
    *MAIN_FORMATS,
    *(QuantFormat("int8", size) for size in (32, 64, 8192)),
    *(QuantFormat("int4", size) for size in (64, 256, 8192)),
    QuantFormat("fp4", 32),
]
GUARD_ROWS = 2
UNWRITTEN = -1024.0


def name_of(format):
    return f"{format.element}-{format.group_size}"


def float_values(exponent_bits, mantissa_bits):
    """What each code of a small float without infinities stands for."""
    exponent, mantissa = np.divmod(
        np.arange(2 ** (exponent_bits + mantissa_bits)), 2**mantissa_bits
    )
    bias = 2 ** (exponent_bits - 1) - 1
    sizes = ((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0 ** (np.maximum(exponent, 1) - bias)
    return np.concatenate([sizes, -sizes])


VALUES = {
    "int8": np.arange(256.0),
    "int4": np.arange(16.0),
    "fp8": float_values(4, 3),
    "fp4": float_values(2, 1),
}
CODES = {element: np.arange(len(values), dtype=np.uint8) for element, values in VALUES.items()}
CODES["fp8"] = np.delete(CODES["fp8"], [0x7F, 0xFF])  # NaN


def as_bfloat16(values):
    return from_bits(bfloat16_bits(values))


def round_inputs_to_fp8(x):
    """Each row over the scale that csrc/quant_gemm.h describes, to the nearest E4M3."""

    def rounded(x, scale):
        x = (x.astype(np.float32) * (1 / scale.astype(np.float32))).astype(np.float64)
        step = 2.0 ** (np.floor(np.log2(np.maximum(np.abs(x), 2.0**-6))) - 3)
        return np.rint(x / step) * step * scale

    padded = np.pad(np.abs(x), ((0, 0), (0, -x.shape[1] % 512)))
    largest = padded.reshape(len(x), -1, 32, 16).max((1, 3))[:, None, :]
    least = 2.0 ** np.ceil(np.log2(largest.max(-1, keepdims=True) / 448))
    scales = least * (1 + np.arange(32)[:, None] / 32)
    best = np.square(rounded(largest, scales) - largest).sum(-1).argmin(-1)
    return rounded(x, scales[np.arange(len(x)), best])


def random_matrix(harness, rng, shape, scale_type, whole_zeros, has_row_scales):
    """A PlainWeight and its values. They keep the sum over a row of normal inputs near 1."""
    format, size = shape.format, (shape.rows, shape.columns)
    if format == BF16:
        values = normal(rng, *size, scale=shape.columns**-0.5)
        return PlainWeight(harness.put(values, "bfloat16")), values
    codes = rng.choice(CODES[format.element], size)
    values = VALUES[format.element][codes]
    factor = 1 / (VALUES[format.element].std() * shape.columns**0.5)
    scales = zeros = row_scales = None
    groups = (shape.rows, format.groups(shape.columns))
    group_of = np.arange(shape.columns) // (format.group_size or 1)
    if format.is_integer:
        top = VALUES[format.element][-1]
        zeros = rng.uniform(0, top, groups).astype(np.float32)
        zeros = np.rint(zeros) if whole_zeros else zeros
        values -= zeros[:, group_of]
    if has_row_scales or not format.group_size:
        row_scales = rng.uniform(0.5, 1.5, shape.rows) * (0.01 if format.group_size else factor)
        row_scales, factor = row_scales.astype(np.float32), factor * 100
        values *= row_scales[:, None]
    if format.group_size:
        scales = factor * 2 ** rng.uniform(-2, 1, groups) * rng.choice([-1, 1], groups)
        is_bfloat16 = scale_type == "bfloat16" or format.element == "fp4"
        scales = as_bfloat16(scales) if is_bfloat16 else scales.astype(scale_type)
        is_rounded = harness.device.name == "cuda" and format.is_integer
        values *= (as_bfloat16(scales) if is_rounded else scales)[:, group_of]
    floats = (None if a is None else harness.put(a, "float32") for a in (scales, zeros, row_scales))
    return PlainWeight(harness.put(codes, "uint8"), *floats), values


@dataclass
class Matrices:
    """Packed matrices on the harness's device, and the same in NumPy."""

    harness: object
    weights: QuantWeights
    values: np.ndarray  # [count, rows, columns]
    order: np.ndarray | None = None  # [count, columns]

    @classmethod
    def pack(cls, harness, shape, matrices, order=None):
        """From pairs of a PlainWeight and its values."""
        size = harness.kernels.quant_weight_bytes(shape)
        data = harness.device.allocate_weights(len(matrices), size)
        weights = QuantWeights(data, shape, None if order is None else harness.put(order, "int32"))
        harness.device.synchronize()
        for index, (plain, _) in enumerate(matrices):
            harness.kernels.pack_weight(plain, weights, index)
        harness.device.synchronize()
        return cls(harness, weights, np.stack([values for _, values in matrices]), order)

    @classmethod
    def random(
        cls,
        harness,
        rng,
        format,
        rows,
        columns,
        *,
        count=1,
        is_gated=False,
        width=None,
        scale_type="bfloat16",
        whole_zeros=True,
        has_row_scales=False,
    ):
        """With a `width`, each matrix has an order of its own over that many inputs."""
        shape, order = MatrixShape(format, rows, columns, is_gated), None
        if width:
            order = np.stack([rng.permutation(max(width, columns))[:columns] for _ in range(count)])
            order[(order >= width) | (rng.random(order.shape) < 0.1)] = -1
        options = (scale_type, whole_zeros, has_row_scales)
        matrices = [random_matrix(harness, rng, shape, *options) for _ in range(count)]
        return cls.pack(harness, shape, matrices, order)

    def run(self, launch, input_rows, output_rows):
        """The result of launch(out, scratch), which must write nothing around either."""
        harness, outputs = self.harness, self.values.shape[1] // (1 + self.weights.shape.is_gated)
        size = harness.kernels.quant_scratch_bytes(self.weights, input_rows, output_rows)
        scratch = harness.put(np.full(size + 256, 0xFF, np.uint8), "uint8")  # NaNs in any type
        out = harness.put(np.full((output_rows + GUARD_ROWS, outputs), UNWRITTEN))
        launch(out, scratch if size else None)
        got = harness.get(out)
        assert (got[output_rows:] == UNWRITTEN).all()
        assert (harness.get(scratch)[size:] == 0xFF).all()
        return got[:output_rows]

    def multiply(self, x, bias=None):
        """x has a row for each token and matrix. Past them, the kernel finds NaNs."""
        harness, tokens = self.harness, len(x) // len(self.values)
        inputs = harness.put(np.vstack([x, np.full((GUARD_ROWS, x.shape[1]), np.nan)]))
        biases = None if bias is None else harness.put(bias, "bfloat16")

        def launch(out, scratch):
            harness.kernels.quant_gemm(inputs, self.weights, biases, out, tokens, scratch)

        return self.run(launch, len(x), len(x))

    def reference(self, x, choices, bias, fp8_inputs):
        """Row i is x[i] times matrix choices[i]."""
        out = np.zeros((len(x), self.values.shape[1]))
        for matrix in np.unique(choices):
            own = x[choices == matrix]
            if self.order is not None:
                own = np.where(self.order[matrix] < 0, 0, own[:, self.order[matrix]])
            own = round_inputs_to_fp8(own) if fp8_inputs else own
            out[choices == matrix] = own @ self.values[matrix].T
        out += 0 if bias is None else bias
        if not self.weights.shape.is_gated:
            return out
        gate, up = np.split(out, 2, axis=1)
        return gate / (1 + np.exp(-gate)) * up

    def check(self, got, x, choices, tokens, bias=None):
        """Row by row and column by column, so that no wrong one hides among many right ones."""
        harness, shape = self.harness, self.weights.shape
        roundings = [False]
        if shape.format.element == "fp8" and harness.kernels.has_fp8_inputs():
            roundings = [True] if tokens > 8 or is_deterministic(harness) else [False, True]
        error = min(worst_error(got, self.reference(x, choices, bias, r)) for r in roundings)
        # A GPU rounds weights and results to bfloat16, and a gated result has two factors.
        tolerance = 1e-5 if harness.device.name == "cpu" else 1e-2 * (1 + shape.is_gated)
        assert error < tolerance, f"an error of {error:.1e} at {tokens} tokens"

    def check_gemm(self, x, bias=None):
        count = len(self.values)
        self.check(self.multiply(x, bias), x, np.arange(len(x)) % count, len(x) // count, bias)


def is_deterministic(harness):
    return harness.device.name == "cpu" or harness.device.variant.endswith("-deterministic")


def worst_error(got, expected):
    """Of any row or column, over its length or, if that is small by chance, the usual one."""
    errors = []
    for axis in (0, 1):
        lengths = np.linalg.norm(expected, axis=axis)
        usual = np.sqrt(np.mean(lengths**2)) * (1 if expected.shape[axis] >= 32 else 4)
        errors.append(
            np.max(np.linalg.norm(got - expected, axis=axis) / np.maximum(lengths, usual))
        )
    return np.nan_to_num(np.max(errors), nan=np.inf)
