"""--quantization: rounds a bfloat16 checkpoint's matrices on the device as they load."""

from dataclasses import dataclass

from tandem.models.quantization.importance import InputSizes, column_importance
from tandem.models.quantization.method import bits_per_weight
from tandem.ops.device import Device
from tandem.ops.quant_gemm import PlainWeight, QuantFormat
from tandem.ops.tensor import Tensor

BFLOAT16 = QuantFormat("bfloat16")
# By the flag's value. Tensor-parallel ranks hold whole groups, so wider ones allow fewer sizes.
ROUNDED_FORMATS = {
    "wint8": QuantFormat("int8", 64),
    "wint4": QuantFormat("int4", 64),
    "fp8": QuantFormat("fp8"),
}


@dataclass(frozen=True)
class Precision:
    """The formats that --quantization gives the layers' matrices."""

    dense: QuantFormat = BFLOAT16
    experts: QuantFormat = BFLOAT16

    @classmethod
    def of(cls, quantization: str | None, has_experts: bool) -> "Precision":
        """An MoE model's dense matrices keep 8 bits: they are small, and every token uses them."""
        format = ROUNDED_FORMATS[quantization] if quantization else BFLOAT16
        is_too_coarse = has_experts and bits_per_weight(format.element) < 8
        return cls(ROUNDED_FORMATS["wint8"] if is_too_coarse else format, format)

    @property
    def dense_bits(self) -> int:
        return bits_per_weight(self.dense.element)

    @property
    def expert_bits(self) -> int:
        return bits_per_weight(self.experts.element)


def format_for(format: QuantFormat, inputs: InputSizes | None) -> QuantFormat:
    """4-bit groups are twice as wide where no rank splits them and an estimate guards them."""
    is_wider = format.element == "int4" and inputs is not None and inputs.are_whole
    return QuantFormat("int4", 2 * format.group_size) if is_wider else format


def round_matrix(
    device: Device, matrix: Tensor, format: QuantFormat, inputs: InputSizes | None = None
) -> PlainWeight:
    """Keep the bfloat16 `matrix` until the device has finished."""
    if format == BFLOAT16:
        return PlainWeight(matrix)
    rows, columns = matrix.shape
    codes, groups = device.empty([rows, columns], "uint8"), [rows, format.groups(columns)]
    if format.is_integer:
        plain = PlainWeight(codes, device.empty(groups, "float32"), device.empty(groups, "float32"))
    else:
        plain = PlainWeight(codes, row_scales=device.empty([rows], "float32"))
    importance = None
    # An FP8 row has one scale, and ranks that share the row would each find another.
    if inputs and (format.element == "int4" or (format.element == "fp8" and inputs.are_whole)):
        costs = column_importance(inputs.estimate(device, matrix), format.group_size or columns)
        device.copy_array(costs, importance := device.empty([columns], "float32"))
    device.kernels.round_weight(matrix, format, plain, importance)
    if importance is not None:
        device.synchronize()  # before it is freed
    return plain
